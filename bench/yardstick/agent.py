"""Benchmarks the shipped agent config on eight fake GPUs (the NVML test library) and a fake
kubelet.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc  # type: ignore[import-untyped]

from fleet import GPUS, SERIES_PER_NODE, field
from load import ROOT, admin_page, edited, start_harness
from measure import DURABILITY, Row, cpu_seconds, memory
from sink import Sink

AGENT_MIB = 20

# Invented readings for each fake GPU, in NVML's units.
READINGS = """gpu_percent=70 memory_percent=7 encoder_percent=0 decoder_percent=0 celsius=61
memory_celsius=70 memory_used_bytes=8589934592 memory_total_bytes=85520809984
memory_reserved_bytes=481296384 milliwatts=451000 instant_milliwatts=451500
requested_limit_milliwatts=700000 enforced_limit_milliwatts=700000 millijoules=5000000000123
sm_megahertz=1980 memory_megahertz=2619 performance_state=0 clock_events=0 pcie_replays=0
engine_percent=91 sm_percent=82 occupancy_percent=43 tensor_percent=54 dram_percent=65
fp64_percent=0 fp32_percent=2 fp16_percent=3 pcie_tx_mib=14 pcie_rx_mib=15 link_tx_mib=16
link_rx_mib=17 power_violation_ns=0 thermal_violation_ns=0 ecc_corrected=0 ecc_uncorrected=0
ecc_corrected_lifetime=0 ecc_uncorrected_lifetime=0 remapped_correctable=0
remapped_uncorrectable=0 remap_pending=0 remap_failure=0 name='H100' gpm=true mig_mode=0"""


def scenario() -> str:
    """Returns the scenario file that tells the NVML test library what to report."""
    readings = "\n".join(READINGS.split())
    gpus = (
        f"[[gpus]]\nuuid='GPU-{n}'\npci_bus_id='00000000:1{n}:00.0'\n{readings}\n"
        for n in range(GPUS)
    )
    return "driver_version = '580.105.08'\n" + "".join(gpus)


def pods(generation: int) -> bytes:
    """Encodes a kubelet pod-resources response with one pod on each GPU."""

    def pod(n: int) -> bytes:
        device = field(1, b"nvidia.com/gpu") + field(2, f"GPU-{n}".encode())
        container = field(1, b"main") + field(2, device)
        return field(1, f"job-{generation}-{n}".encode()) + field(2, b"ml") + field(3, container)

    return b"".join(field(1, pod(n)) for n in range(GPUS))


@contextmanager
def running_agent(args: argparse.Namespace, churns: bool) -> Iterator[tuple[int, Sink]]:
    """Starts an agent with a fake kubelet and a sink, and yields the agent's pid and the sink.

    With `churns`, every pod is replaced each second. The agent uses ports `args.port + 4` to
    `args.port + 7`, so that it can run beside a `Harness`.
    """
    port = args.port + 4
    kubelet = grpc.server(ThreadPoolExecutor(1))
    listing = grpc.unary_unary_rpc_method_handler(lambda *_: pods(churns * int(time.time())))
    service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", {"List": listing})
    kubelet.add_generic_rpc_handlers([service])
    with tempfile.TemporaryDirectory() as folder, Sink(port, port + 1, 0) as sink:
        kubelet.add_insecure_port(f"unix:{folder}/kubelet.sock")
        kubelet.start()
        library = json.dumps(str((args.bin / "libgpupipe_test_nvidia.so").resolve()))
        config = (ROOT / "configs/agent.toml").read_text()
        config = edited(
            config, 'interval = "10s"', f'interval = "1s"\nkernel_log = ""\nlibrary = {library}'
        )
        config = edited(
            config,
            "[receivers.kubelet]",
            '[receivers.kubelet]\ninterval = "1s"\nsocket = "kubelet.sock"\napi_server = false',
        )
        keys = DURABILITY[args.durability]
        config = edited(config, '"${GPUPIPE_STATE_DIR:-}"', keys["state_dir"])
        config = edited(config, 'type = "otlp"', f'type = "otlp"\nfsync = {keys["fsync"]}')
        Path(folder, "agent.toml").write_text(config)
        Path(folder, "scenario.toml").write_text(scenario())
        variables = {
            "GPU_SCENARIO": "scenario.toml",
            "GPUPIPE_KUBELET": "true",
            "GPUPIPE_GATEWAY": f"http://127.0.0.1:{port + 1}",
            "GPUPIPE_ADMIN": f"127.0.0.1:{port + 2}",
            "GPUPIPE_LISTEN": f"127.0.0.1:{port + 3}",
        }
        command = [(args.bin / "gpupipe").resolve(), "run", "-c", "agent.toml"]
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stderr=subprocess.DEVNULL
        )
        try:
            yield process.pid, sink
        finally:
            process.kill()
            process.wait()
            kubelet.stop(None).wait()


def has_every_pod(args: argparse.Namespace) -> bool:
    return (
        sum(line.startswith("gpu_allocation_ratio{") for line in admin_page(args.port + 7)) == GPUS
    )


def agent(args: argparse.Namespace) -> Iterator[Row]:
    """Measures the agent's CPU and memory over 20 seconds."""
    with running_agent(args, False) as (pid, sink):
        time.sleep(5)
        cpu, samples = cpu_seconds(pid), sink.samples
        time.sleep(20)
        cpu, samples = cpu_seconds(pid) - cpu, sink.samples - samples
        ok = has_every_pod(args) and samples > 0 and not sink.errors
        row = {"millicores": round(cpu * 50, 1), "series": samples // 20, **memory(pid), "ok": ok}
        yield row | {"met": row["peak_rss_mib"] < AGENT_MIB}


def soak(args: argparse.Namespace) -> Iterator[Row]:
    """Checks that the memory of an agent and a gateway levels off while pods are replaced.

    The gateway config receives 800 GPUs, of which a fifth get new pods every 5 s.
    """
    with (
        running_agent(args, True) as (agent_pid, sink),
        start_harness("gpupipe:gateway", args, {"nodes": 100, "churn": 0.2}) as gateway,
    ):
        minutes: dict[str, list[float]] = {"agent": [], "gateway": []}
        for _ in range(args.minutes):
            gateway.send(12, 100 * SERIES_PER_NODE / 5)
            for name, pid in ("agent", agent_pid), ("gateway", gateway.pid):
                minutes[name].append(memory(pid)["end_anon_mib"])
        ok = has_every_pod(args) and not sink.errors and gateway.verify_output()
        for name, pid in ("agent", agent_pid), ("gateway", gateway.pid):
            # Judge only the second half of the run, since ended series are remembered for up to ten
            # minutes.
            second_half = minutes[name][args.minutes // 2 :]
            row = {"case": name, "anon_mib_by_minute": minutes[name], **memory(pid), "ok": ok}
            is_small = name != "agent" or row["peak_rss_mib"] < 2 * AGENT_MIB
            yield row | {"met": max(second_half) <= 1.05 * second_half[0] and is_small}
