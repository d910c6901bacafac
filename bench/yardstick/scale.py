"""Cost beyond the yardstick's fleet: one JSON line per run; exit status 1 on bad output.

    python scale.py --bin DIR growth hostile gateway cores latency million agent soak

docs/performance.md says what each measures.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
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


def growth(args: argparse.Namespace) -> Iterator[Row]:
    for nodes, rounds in (1000, 15), (10_000, 3):
        with rig("gpupipe:w1", args, {"nodes": nodes}, "2GiB") as own:
            yield {"case": "gpupipe:w1", "series": nodes * SERIES_PER_NODE} | own.cost(1, rounds, FAST)


def hostile(args: argparse.Namespace) -> Iterator[Row]:
    for name, shape in HOSTILE.items():
        for case in "vmagent:w1", "gpupipe:w1", "vmagent:w2", "gpupipe:w2":
            with rig(case, args, shape) as own:
                yield {"case": case, "input": name} | own.cost(1, 4, PACE)


def gateway(args: argparse.Namespace) -> Iterator[Row]:
    for case in "vmagent:w2", "gpupipe:gateway":
        with rig(case, args) as own:
            yield {"case": case} | own.cost(2, 10, PACE)


def saturate(case: str, cores: list[int], args: argparse.Namespace) -> Row:
    args = argparse.Namespace(**vars(args) | {"core": ",".join(map(str, cores))})
    with rig(case, args, shares_cores=True) as own:
        own.send(2, FAST)
        cpu = cpu_seconds(own.pid)
        sent = own.send(30, None, 4)
        time.sleep(1)
        cpu = cpu_seconds(own.pid) - cpu
        # What is still queued has not been paid for. Only w1 has no output that waits for a timer.
        last = own.ask("tally")["last_received"] if case.endswith("w1") else 0
        seconds = max(sent["ended"], last) - sent["began"]
        rate = round(sent["samples"] / seconds)
        busy = round(cpu / seconds, 2)
        return {"case": case, "cores": len(cores), "samples_per_s": rate, "cores_busy": busy, "ok": own.settle()}


def cores(args: argparse.Namespace) -> Iterator[Row]:
    for case in "gpupipe:w1", "gpupipe:w2", "gpupipe:gateway":
        for count in 1, 2:
            yield saturate(case, sorted(args.cores)[-count:], args)


def latency(args: argparse.Namespace) -> Iterator[Row]:
    for case in "gpupipe:w1", "gpupipe:w2", "gpupipe:gateway":
        rate = saturate(case, [args.core], args)["samples_per_s"] // 2
        with rig(case, args) as own:
            own.send(2, PACE)
            # Long enough for a sweep, and for the gateway's first window.
            sent = own.send(80 * rate // ROUND, rate, 4)
            waits = {f"ack_{key}_ms": round(value, 1) for key, value in sent["ack_ms"].items()}
            yield {"case": case, "samples_per_s": rate, **waits, "ok": own.settle()}


def million(args: argparse.Namespace) -> Iterator[Row]:
    args = argparse.Namespace(**vars(args) | {"core": ",".join(map(str, sorted(args.cores)[-2:]))})
    series = args.gpus // 8 * SERIES_PER_NODE
    with rig("gpupipe:rollup", args, {"nodes": args.gpus // 8}, "8GiB", True) as own:
        first = own.send(1, series / 15, 4)
        cpu = cpu_seconds(own.pid)
        sent = own.send(8, series / 15, 4)
        cpu = cpu_seconds(own.pid) - cpu
        yield {
            "case": "gpupipe:rollup",
            "series": series,
            "first_round_s": round(first["ended"] - first["began"]),
            "round_s": round((sent["ended"] - sent["began"]) / 8, 1),
            "cpu_s_per_million": round(cpu / sent["samples"] * 1e6, 3),
            **{f"ack_{key}_ms": round(value) for key, value in sent["ack_ms"].items()},
            "ok": own.settle() and own.aggregated(args) == 9 * series,
            **memory(own.pid),
        }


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
    parser.add_argument("--port", type=int, default=21000, help="first of four on loopback (21000)")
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
