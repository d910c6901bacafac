"""Runs a program under test between the load generator and the backend of bench/load."""

import argparse
import http.client
import json
import math
import os
import subprocess
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fleet import METRICS
from measure import Row, cpu_seconds, memory, running, wait_until
from workloads import DROPPED, GROUP_BY, WINDOW_S

ROOT = Path(__file__).parents[2]
# The count, sum and maximum of the samples of each metric, by metric name.
Tallies = dict[str, dict[str, float]]
# The distinct sets of label names among the series that the backend received.
Schemas = list[set[str]]


def same_tally(sent: dict[str, float], received: dict[str, float] | None) -> bool:
    return (
        received is not None
        and sent["count"] == received["count"]
        and math.isclose(sent["sum"], received["sum"], rel_tol=1e-9)
    )


def relabelled(sent: Tallies, received: Tallies, schemas: Schemas) -> bool:
    """Checks the output of the relabelling workload, w1.

    Exactly the kept metrics must arrive, with the count and sum that were sent, and with rewritten
    labels.
    """
    kept = {name for name in sent if not DROPPED.fullmatch(name)}
    return (
        kept == received.keys()
        and all(same_tally(sent[name], received[name]) for name in kept)
        and all(
            "workload" in labels and not labels & {"device", "pci_bus_id"} for labels in schemas
        )
    )


def rolled_up(sent: Tallies, received: Tallies, schemas: Schemas) -> bool:
    """Checks the output of the aggregation workloads.

    Each metric's largest maximum must equal the largest value sent, every maximum must have a
    matching average, and no raw series may arrive.
    """
    peaks, means = (
        {name.split(":")[0]: tally for name, tally in received.items() if name.endswith(output)}
        for output in ("max", "avg")
    )
    return (
        peaks.keys() == means.keys() == sent.keys()
        and all(peaks[name]["max"] == tally["max"] for name, tally in sent.items())
        and all(means[name]["count"] == tally["count"] for name, tally in peaks.items())
        and all(means[name]["sum"] <= tally["sum"] * (1 + 1e-9) for name, tally in peaks.items())
        and [labels for labels in schemas if "rule" not in labels] == [{"__name__", *GROUP_BY}]
    )


def normalized(sent: Tallies, received: Tallies, schemas: Schemas) -> bool:
    """Checks the output of the gateway config.

    Each reading must arrive once under its portable name, usage must be counted, and no raw
    dcgm-exporter series may arrive.
    """
    names = {"POWER_USAGE": "gpu_power_watts", "GPU_TEMP": "gpu_temperature_celsius"}
    return (
        all(
            same_tally(sent[f"DCGM_FI_DEV_{raw}"], received.get(portable))
            for raw, portable in names.items()
        )
        and {"gpu_usage_seconds_total", "gpu_allocation_ratio"} <= received.keys()
        and not any("UUID" in labels for labels in schemas)
    )


CHECKS: dict[str, Callable[[Tallies, Tallies, Schemas], bool]] = {
    "w1": relabelled,
    "w2": rolled_up,
    "rollup": rolled_up,
    "gateway": normalized,
}


def edited(config: str, old: str, new: str) -> str:
    """Replaces `old` with `new` in a config, and raises if the config does not contain `old`."""
    if old not in config:
        raise ValueError(f"the config has no {old!r}")
    return config.replace(old, new)


def peer_settings(program: str, args: argparse.Namespace, memory_limit: str, nodes: int) -> Row:
    """Returns the program's table from peers.toml, plus `gateway` and `rollup` for gpupipe."""
    peer: Row = tomllib.loads(args.peers.read_text())[program]
    if program != "gpupipe":
        return peer
    gateway = (ROOT / "configs/gateway.toml").read_text()
    for variable, value in {
        "ADMIN": "127.0.0.1:$spare",
        "OTLP_GRPC": "127.0.0.1:0",
        "OTLP_HTTP": "127.0.0.1:0",
        "REMOTE_WRITE": "127.0.0.1:$port",
        "BACKEND": "http://127.0.0.1:$sink/api/v1/write",
    }.items():
        before, rest = gateway.split(f"${{GPUPIPE_{variable}:-")
        gateway = before + value + rest.partition("}")[2]
    gateway = edited(gateway, '"${GPUPIPE_STATE_DIR:-}"', "$state_dir")
    gateway = edited(gateway, "[exporters.backend]", "[exporters.backend]\nfsync = $fsync")
    # The shipped budget is for about 1,000 nodes. The check of the output needs nothing folded.
    for series in 2_000_000, 500_000, 50_000:
        gateway = edited(gateway, f"= {series:_}\n", f"= {series * math.ceil(nodes / 1000)}\n")
    peer["gateway"] = {"config": gateway}
    # The `rollup` workload is w2 with the window and grace that a real fleet would use.
    peer["rollup"] = {
        "config": edited(edited(peer["w2"]["config"], "$window", "1m"), '"1s"', '"15s"')
    }
    if memory_limit:
        limit = f'service = {{ memory_limit = "{memory_limit}",'
        peer["gateway"]["config"] = edited(gateway, '"2GiB"', f'"{memory_limit}"')
        for name in "w1", "rollup":
            peer[name]["config"] = edited(peer[name]["config"], "service = {", limit)
    return peer


def admin_page(port: int) -> list[str]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()


@dataclass
class Harness:
    """A running program under test, and the load generator that feeds it and counts its output."""

    pid: int
    workload: str
    generator: "subprocess.Popen[str]"

    def ask(self, command: Row | str) -> Row:
        """Sends one JSON command to the load generator, and returns its answer.

        Raises ConnectionError if the program refused a request, or did not answer.
        """
        assert self.generator.stdin and self.generator.stdout
        print(json.dumps(command), file=self.generator.stdin, flush=True)
        answer: Row = json.loads(self.generator.stdout.readline())
        if "error" in answer:
            raise ConnectionError(answer["error"])
        return answer

    def send(self, rounds: int, rate: float | None, connections: int = 1) -> Row:
        """Sends every series `rounds` times, at `rate` samples a second (None: no limit)."""
        return self.ask({"send": {"rounds": rounds, "rate": rate, "connections": connections}})

    def verify_output(self, seconds: float = 120) -> bool:
        """Waits for the last output, and returns whether the output matches what was sent."""

        def is_right() -> bool:
            tally = self.ask("tally")
            schemas = [set(names.split()) for names in tally["schemas"]]
            return CHECKS[self.workload](tally["sent"], tally["received"], schemas)

        time.sleep(WINDOW_S + 2 if self.workload == "w2" else 1)
        return wait_until(is_right, seconds)

    def aggregated_samples(self, args: argparse.Namespace) -> int:
        """Returns how many samples gpupipe reports having aggregated."""
        prefix = "gpupipe_aggregate_samples_total{"
        lines = [line for line in admin_page(args.port + 3) if line.startswith(prefix)]
        return sum(int(float(line.split()[-1])) for line in lines if 'fate="aggregated"' in line)

    def drain(self) -> float:
        """Waits for the backend to idle for a second, and returns when it last received data."""
        wait_until(lambda: time.time() - self.ask("last")["received"] > 1, 60)
        return float(self.ask("last")["received"])

    def cost(self, warmup: int, rounds: int, rate: float) -> Row:
        """Measures CPU per million samples, and memory, after `warmup` unmeasured rounds."""
        self.send(warmup, rate)
        time.sleep(2)
        cpu = cpu_seconds(self.pid)
        samples = self.send(rounds, rate)["samples"]
        ok = self.verify_output()
        cpu = cpu_seconds(self.pid) - cpu
        return {"cpu_s_per_million": round(cpu / samples * 1e6, 3), **memory(self.pid), "ok": ok}


@contextmanager
def start_harness(
    case: str,
    args: argparse.Namespace,
    shape: Row | None = None,
    memory_limit: str = "",
    shares_cores: bool = False,
) -> Iterator[Harness]:
    """Starts the load generator and the program for `case`, which is PROGRAM:WORKLOAD.

    The program is pinned to `args.core`, and the generator to the other cores. With `shares_cores`,
    or if no other core exists, the generator may use every core.
    """
    program, workload = case.split(":")
    defaults = {"nodes": 1000, "churn": 0, "shuffled": False, "unshared": False}
    shape = defaults | (shape or {}) | {"metrics": [metric._asdict() for metric in METRICS]}
    program_cores = {int(core) for core in str(args.core).split(",")}
    cores = args.cores if shares_cores else args.cores - program_cores or args.cores
    command = [args.bin / "gpupipe-load"]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as generator,
        running(
            peer_settings(program, args, memory_limit, shape["nodes"]),
            workload,
            shape["nodes"],
            args,
        ) as pid,
    ):
        os.sched_setaffinity(generator.pid, cores)
        harness = Harness(pid, workload, generator)
        harness.ask({"port": args.port, "sink": args.port + 1, "shape": shape})
        yield harness
