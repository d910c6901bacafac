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
from workloads import DROPPED, WINDOW_S

ROOT = Path(__file__).parents[2]
Tallies = dict[str, dict[str, float]]


def same(sent: dict[str, float], received: dict[str, float] | None) -> bool:
    return (
        received is not None
        and sent["count"] == received["count"]
        and math.isclose(sent["sum"], received["sum"], rel_tol=1e-9)
    )


def relabelled(sent: Tallies, received: Tallies) -> bool:
    """Each metric that w1 keeps has its count and its sum, and there is no other."""
    kept = {name for name in sent if not DROPPED.fullmatch(name)}
    return kept == received.keys() and all(same(sent[name], received[name]) for name in kept)


def rolled_up(sent: Tallies, received: Tallies) -> bool:
    """Each metric's greatest value is among its maximums, and nothing is raw."""
    peaks = {name.split(":")[0]: own["max"] for name, own in received.items() if name.endswith("max")}
    return peaks == {name: own["max"] for name, own in sent.items()} and not sent.keys() & received.keys()


def normalized(sent: Tallies, received: Tallies) -> bool:
    """Each reading of power comes once under its portable name, and usage is counted."""
    power = same(sent["DCGM_FI_DEV_POWER_USAGE"], received.get("gpu_power_watts"))
    return power and "gpu_usage_seconds_total" in received


CHECKS: dict[str, Callable[[Tallies, Tallies], bool]] = {
    "w1": relabelled,
    "w2": rolled_up,
    "rollup": rolled_up,
    "gateway": normalized,
}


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
    peer["rollup"] = {"config": peer["w2"]["config"].replace("$window", "1m").replace('"1s"', '"15s"')}
    if memory_limit:
        for name in CHECKS:
            config = peer[name]["config"].replace('"2GiB"', f'"{memory_limit}"')
            peer[name]["config"] = config.replace("service = {", f'service = {{ memory_limit = "{memory_limit}",')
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
            return CHECKS[self.workload](tally["sent"], tally["received"])

        time.sleep(WINDOW_S + 2 if self.workload == "w2" else 1)
        return wait_until(is_right, seconds)

    def aggregated(self, args: argparse.Namespace) -> int:
        """The samples that gpupipe says it has counted in a window."""
        line = 'gpupipe_aggregate_samples_total{'
        lines = [own for own in admin_page(args.port + 3) if own.startswith(line)]
        return sum(int(float(own.split()[-1])) for own in lines if 'fate="aggregated"' in own)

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
