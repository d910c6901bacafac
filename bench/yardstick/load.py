"""A program under test, between the generator and the backend of bench/load."""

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
Tallies = dict[str, dict[str, float]]
# The label names of the series that came out.
Schemas = list[set[str]]


def same(sent: dict[str, float], received: dict[str, float] | None) -> bool:
    return (
        received is not None
        and sent["count"] == received["count"]
        and math.isclose(sent["sum"], received["sum"], rel_tol=1e-9)
    )


def relabelled(sent: Tallies, received: Tallies, schemas: Schemas) -> bool:
    """Each metric that w1 keeps has its count and its sum, there is no other, and labels change."""
    kept = {name for name in sent if not DROPPED.fullmatch(name)}
    return (
        kept == received.keys()
        and all(same(sent[name], received[name]) for name in kept)
        and all("workload" in own and not own & {"device", "pci_bus_id"} for own in schemas)
    )


def rolled_up(sent: Tallies, received: Tallies, schemas: Schemas) -> bool:
    """Each metric's greatest value is among its maximums, each has a mean, and nothing is raw."""
    peaks, means = (
        {name.split(":")[0]: own for name, own in received.items() if name.endswith(output)}
        for output in ("max", "avg")
    )
    return (
        peaks.keys() == means.keys() == sent.keys()
        and all(peaks[name]["max"] == own["max"] for name, own in sent.items())
        and all(means[name]["count"] == own["count"] for name, own in peaks.items())
        and all(means[name]["sum"] <= own["sum"] * (1 + 1e-9) for name, own in peaks.items())
        and [own for own in schemas if "rule" not in own] == [{"__name__", *GROUP_BY}]
    )


def normalized(sent: Tallies, received: Tallies, schemas: Schemas) -> bool:
    """Readings come once under their portable names, usage is counted, and nothing is raw."""
    names = {"POWER_USAGE": "gpu_power_watts", "GPU_TEMP": "gpu_temperature_celsius"}
    return (
        all(same(sent[f"DCGM_FI_DEV_{raw}"], received.get(own)) for raw, own in names.items())
        and {"gpu_usage_seconds_total", "gpu_allocation_ratio"} <= received.keys()
        and not any("UUID" in own for own in schemas)
    )


CHECKS: dict[str, Callable[[Tallies, Tallies, Schemas], bool]] = {
    "w1": relabelled,
    "w2": rolled_up,
    "rollup": rolled_up,
    "gateway": normalized,
}


def edited(config: str, old: str, new: str) -> str:
    if old not in config:
        raise ValueError(f"the config has no {old!r}")
    return config.replace(old, new)


def table(program: str, args: argparse.Namespace, memory_limit: str) -> Row:
    """The program's table of peers.toml. gpupipe's gains the shipped gateway config."""
    peer: Row = tomllib.loads(args.peers.read_text())[program]
    if program != "gpupipe":
        return peer
    gateway = (ROOT / "configs/gateway.toml").read_text()
    for variable, value in {
        "ADMIN": "127.0.0.1:$spare",
        "STATE_DIR": "state",
        "OTLP_GRPC": "127.0.0.1:0",
        "OTLP_HTTP": "127.0.0.1:0",
        "REMOTE_WRITE": "127.0.0.1:$port",
        "BACKEND": "http://127.0.0.1:$sink/api/v1/write",
    }.items():
        before, rest = gateway.split(f"${{GPUPIPE_{variable}:-")
        gateway = before + value + rest.partition("}")[2]
    peer["gateway"] = {"config": gateway}
    # w2, with a real fleet's window.
    peer["rollup"] = {
        "config": edited(edited(peer["w2"]["config"], "$window", "1m"), '"1s"', '"15s"')
    }
    if memory_limit:
        limit = f'service = {{ memory_limit = "{memory_limit}",'
        for name in "w1", "rollup":
            peer[name]["config"] = edited(peer[name]["config"], "service = {", limit)
    return peer


def admin_page(port: int) -> list[str]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()


@dataclass
class Rig:
    pid: int
    workload: str
    generator: "subprocess.Popen[str]"

    def ask(self, order: Row | str) -> Row:
        assert self.generator.stdin and self.generator.stdout
        print(json.dumps(order), file=self.generator.stdin, flush=True)
        answer: Row = json.loads(self.generator.stdout.readline())
        return answer

    def send(self, rounds: int, rate: float | None, connections: int = 1) -> Row:
        """With no `rate`, as fast as the program takes them."""
        return self.ask({"send": {"rounds": rounds, "rate": rate, "connections": connections}})

    def settle(self, seconds: float = 120) -> bool:
        """Waits for the last output. False if it is not what was sent."""

        def is_right() -> bool:
            tally = self.ask("tally")
            schemas = [set(own.split()) for own in tally["schemas"]]
            return CHECKS[self.workload](tally["sent"], tally["received"], schemas)

        time.sleep(WINDOW_S + 2 if self.workload == "w2" else 1)
        return wait_until(is_right, seconds)

    def aggregated(self, args: argparse.Namespace) -> int:
        """The samples that gpupipe says it has counted in a window."""
        line = "gpupipe_aggregate_samples_total{"
        lines = [own for own in admin_page(args.port + 3) if own.startswith(line)]
        return sum(int(float(own.split()[-1])) for own in lines if 'fate="aggregated"' in own)

    def drain(self) -> float:
        """Waits until the backend has had nothing for a second, and returns when it last had."""
        wait_until(lambda: time.time() - self.ask("last")["received"] > 1, 60)
        return float(self.ask("last")["received"])

    def cost(self, warmup: int, rounds: int, rate: float) -> Row:
        self.send(warmup, rate)
        time.sleep(2)
        cpu = cpu_seconds(self.pid)
        samples = self.send(rounds, rate)["samples"]
        ok = self.settle()
        cpu = cpu_seconds(self.pid) - cpu
        return {"cpu_s_per_million": round(cpu / samples * 1e6, 3), **memory(self.pid), "ok": ok}


@contextmanager
def rig(
    case: str,
    args: argparse.Namespace,
    shape: Row | None = None,
    memory_limit: str = "",
    shares_cores: bool = False,
) -> Iterator[Rig]:
    """`case` is PROGRAM:WORKLOAD. The generator has the cores that `args.core` leaves, or all."""
    program, workload = case.split(":")
    usual = {"nodes": 1000, "churn": 0, "shuffled": False, "unshared": False}
    shape = usual | (shape or {}) | {"metrics": [metric._asdict() for metric in METRICS]}
    own = {int(core) for core in str(args.core).split(",")}
    cores = args.cores if shares_cores else args.cores - own or args.cores
    command = [args.bin / "gpupipe-load"]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as generator,
        running(table(program, args, memory_limit), workload, shape["nodes"], args) as pid,
    ):
        os.sched_setaffinity(generator.pid, cores)
        started = Rig(pid, workload, generator)
        started.ask({"port": args.port, "sink": args.port + 1, "shape": shape})
        yield started
