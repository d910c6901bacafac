"""Cost beyond the yardstick's fleet: one JSON line per run; exit status 1 on bad output.

    python scale.py --bin DIR growth hostile gateway cores latency million agent soak

docs/performance.md says what each measures. `met` tells whether a run has reached its goal.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import agent
from fleet import SERIES_PER_NODE
from load import rig
from measure import Row, cpu_seconds, memory

# The yardstick's pace, and one that only gpupipe keeps.
PACE, FAST = 200_000, 1_000_000
ROUND = 1000 * SERIES_PER_NODE
HOSTILE: dict[str, Row] = {
    "shuffled": {"shuffled": True},
    "unshared": {"unshared": True},
    "churn": {"churn": 0.2},
    "all": {"shuffled": True, "unshared": True, "churn": 0.2},
}


def cpu_ratio(own: Row, other: Row, goal: float) -> Row:
    ratio = own["cpu_s_per_million"] / other["cpu_s_per_million"]
    return own | {"cpu_ratio": round(ratio, 2), "met": ratio <= goal}


def growth(args: argparse.Namespace) -> Iterator[Row]:
    def run(nodes: int, rounds: int) -> Row:
        with rig("gpupipe:w1", args, {"nodes": nodes}, "2GiB") as own:
            return {"series": nodes * SERIES_PER_NODE} | own.cost(1, rounds, FAST)

    small, large = run(1000, 15), run(10_000, 3)
    each = (large["peak_rss_mib"] - small["peak_rss_mib"]) * 2**20 / (9 * ROUND)
    large = cpu_ratio(large, small, 1.25)
    yield small
    yield large | {"bytes_per_added_series": round(each), "met": large["met"] and each <= 100}


def hostile(args: argparse.Namespace) -> Iterator[Row]:
    def run(case: str, name: str) -> Row:
        with rig(case, args, HOSTILE[name]) as own:
            return {"case": case, "input": name} | own.cost(1, 4, PACE)

    for name, workload in product(HOSTILE, ("w1", "w2")):
        yield (peer := run(f"vmagent:{workload}", name))
        yield cpu_ratio(run(f"gpupipe:{workload}", name), peer, 1)


def gateway(args: argparse.Namespace) -> Iterator[Row]:
    """At a fleet's real pace and for two minutes, so that flushes and sweeps have their share."""

    def run(case: str, port: int) -> Row:
        with rig(case, argparse.Namespace(**vars(args) | {"port": port})) as own:
            row = {"case": case} | own.cost(2, 8, ROUND / 15)
            has_rollups = "gpu_power_watts:sum" in own.ask("tally")["received"]
            return row | {"ok": row["ok"] and (has_rollups or own.workload == "w2")}

    with ThreadPoolExecutor() as pool:
        peer, own = pool.map(run, ("vmagent:w2", "gpupipe:gateway"), (args.port, args.port + 4))
    yield from (peer, cpu_ratio(own, peer, 0.5))


def saturate(case: str, cores: list[int], args: argparse.Namespace) -> Row:
    args = argparse.Namespace(**vars(args) | {"core": ",".join(map(str, cores))})
    with rig(case, args, shares_cores=True) as own:
        own.send(2, FAST)
        cpu = cpu_seconds(own.pid)
        sent = own.send(30, None, 4)
        # What is still queued has not been paid for. All of w2's output waits for a timer.
        last = 0 if own.workload == "w2" else own.drain()
        cpu, seconds = cpu_seconds(own.pid) - cpu, max(sent["ended"], last) - sent["began"]
        rate, busy = round(sent["samples"] / seconds), round(cpu / seconds, 2)
        row = {"case": case, "cores": len(cores), "samples_per_s": rate, "cores_busy": busy}
        return row | {"ok": own.settle()}


def cores(args: argparse.Namespace) -> Iterator[Row]:
    for case in "gpupipe:w1", "gpupipe:w2", "gpupipe:gateway":
        one, two = (saturate(case, sorted(args.cores)[-count:], args) for count in (1, 2))
        gain = two["samples_per_s"] / one["samples_per_s"]
        yield from (one, two | {"gain": round(gain, 2), "met": gain >= 1.6})


def latency(args: argparse.Namespace) -> Iterator[Row]:
    for case in "gpupipe:w1", "gpupipe:w2", "gpupipe:gateway":
        rate = saturate(case, [args.core], args)["samples_per_s"] // 2
        with rig(case, args) as own:
            own.send(2, PACE)
            # Long enough for a sweep, and for the gateway's first window.
            sent = own.send(80 * rate // ROUND, rate, 4)
            waits = {f"ack_{key}_ms": round(value, 1) for key, value in sent["ack_ms"].items()}
            row = {"case": case, "samples_per_s": rate, **waits, "ok": own.settle()}
            yield row | {"met": waits["ack_p99_ms"] < 50}


def million(args: argparse.Namespace) -> Iterator[Row]:
    args = argparse.Namespace(**vars(args) | {"core": ",".join(map(str, sorted(args.cores)[-2:]))})
    series = args.gpus // 8 * SERIES_PER_NODE
    with rig("gpupipe:rollup", args, {"nodes": args.gpus // 8}, "8GiB", True) as own:
        first = own.send(1, series / 15, 4)
        cpu = cpu_seconds(own.pid)
        sent = own.send(8, series / 15, 4)
        cpu = cpu_seconds(own.pid) - cpu
        row: Row = {
            "case": "gpupipe:rollup",
            "series": series,
            "first_round_s": round(first["ended"] - first["began"]),
            "round_s": round((sent["ended"] - sent["began"]) / 8, 1),
            "cpu_s_per_million": round(cpu / sent["samples"] * 1e6, 3),
            **{f"ack_{key}_ms": round(value) for key, value in sent["ack_ms"].items()},
            "ok": own.settle() and own.aggregated(args) == 9 * series,
            **memory(own.pid),
        }
        yield row | {"met": row["round_s"] <= 15 and row["peak_rss_mib"] <= 8192}


BENCHMARKS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    own.__name__: own
    for own in (growth, hostile, gateway, cores, latency, million, agent.agent, agent.soak)
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--bin", type=Path, default=Path("bin"), help="folder of the programs")
    parser.add_argument("--repeat", type=int, default=1, help="passes over all benchmarks (1)")
    parser.add_argument(
        "--port", type=int, default=21000, help="first of eight on loopback (21000)"
    )
    parser.add_argument("--gpus", type=int, default=1_000_000, help="of `million`")
    parser.add_argument("--minutes", type=int, default=20, help="of `soak` (20)")
    args = parser.parse_args()
    args.peers, args.cores = Path(__file__).with_name("peers.toml"), os.sched_getaffinity(0)
    args.core = max(args.cores)
    ok = True
    for name in args.benchmarks * args.repeat:
        for row in BENCHMARKS[name](args):
            print(json.dumps({"benchmark": name} | row), flush=True)
            ok &= row["ok"]
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
