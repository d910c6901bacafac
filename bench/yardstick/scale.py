"""Cost beyond the yardstick's fleet: one JSON line per run; exit status 1 on bad output.

    python scale.py --bin DIR growth hostile gateway cores latency million recovery restart agent soak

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
import recovery
from fleet import SERIES_PER_NODE
from load import start_harness
from measure import Row, add_durability_option, cpu_seconds, memory

# Send rates in samples a second: measure.py's default, and a rate that only gpupipe sustains.
BASE_RATE = 200_000
FAST_RATE = 1_000_000
# The number of series in the default fleet of 1,000 nodes.
FLEET_SERIES = 1000 * SERIES_PER_NODE
HOSTILE: dict[str, Row] = {
    "shuffled": {"shuffled": True},
    "unshared": {"unshared": True},
    "churn": {"churn": 0.2},
    "all": {"shuffled": True, "unshared": True, "churn": 0.2},
}


def cpu_ratio(row: Row, baseline: Row, goal: float) -> Row:
    """Adds to `row` its CPU cost as a ratio to the baseline's, and whether that meets `goal`."""
    ratio = row["cpu_s_per_million"] / baseline["cpu_s_per_million"]
    return row | {"cpu_ratio": round(ratio, 2), "met": ratio <= goal}


def growth(args: argparse.Namespace) -> Iterator[Row]:
    """Measures how CPU per sample and memory grow when the fleet is ten times larger."""

    def run(nodes: int, rounds: int) -> Row:
        with start_harness("gpupipe:w1", args, {"nodes": nodes}, "2GiB") as harness:
            return {"series": nodes * SERIES_PER_NODE} | harness.cost(1, rounds, FAST_RATE)

    small, large = run(1000, 15), run(10_000, 3)
    per_series = (large["peak_rss_mib"] - small["peak_rss_mib"]) * 2**20 / (9 * FLEET_SERIES)
    large = cpu_ratio(large, small, 1.25)
    yield small
    yield large | {
        "bytes_per_added_series": round(per_series),
        "met": large["met"] and per_series <= 100,
    }


def hostile(args: argparse.Namespace) -> Iterator[Row]:
    """Compares gpupipe with vmagent on input that defeats caches, such as shuffled series."""

    def run(case: str, name: str) -> Row:
        with start_harness(case, args, HOSTILE[name]) as harness:
            return {"case": case, "input": name} | harness.cost(1, 4, BASE_RATE)

    for name, workload in product(HOSTILE, ("w1", "w2")):
        yield (peer := run(f"vmagent:{workload}", name))
        yield cpu_ratio(run(f"gpupipe:{workload}", name), peer, 1)


def gateway(args: argparse.Namespace) -> Iterator[Row]:
    """Compares the gateway config with vmagent's aggregation.

    The run lasts two minutes at a real fleet's rate, so that the cost includes periodic flushes and
    expiry sweeps.
    """

    def run(case: str, port: int) -> Row:
        with start_harness(case, argparse.Namespace(**vars(args) | {"port": port})) as harness:
            row = {"case": case} | harness.cost(2, 8, FLEET_SERIES / 15)
            has_rollups = "gpu_power_watts:sum" in harness.ask("tally")["received"]
            return row | {"ok": row["ok"] and (has_rollups or harness.workload == "w2")}

    with ThreadPoolExecutor() as pool:
        peer, gpupipe = pool.map(run, ("vmagent:w2", "gpupipe:gateway"), (args.port, args.port + 4))
    yield from (peer, cpu_ratio(gpupipe, peer, 0.5))


def saturate(case: str, cores: list[int], args: argparse.Namespace) -> Row:
    """Measures the most samples a second that the program sustains on the given cores."""
    args = argparse.Namespace(**vars(args) | {"core": ",".join(map(str, cores))})
    with start_harness(case, args, shares_cores=True) as harness:
        harness.send(2, FAST_RATE)
        cpu = cpu_seconds(harness.pid)
        sent = harness.send(30, None, 4)
        # Wait for the queue to empty, so that the cost includes sending it. Skip this for w2, whose
        # output is sent on a timer.
        last = 0 if harness.workload == "w2" else harness.drain()
        cpu, seconds = cpu_seconds(harness.pid) - cpu, max(sent["ended"], last) - sent["began"]
        rate, busy = round(sent["samples"] / seconds), round(cpu / seconds, 2)
        row = {"case": case, "cores": len(cores), "samples_per_s": rate, "cores_busy": busy}
        return row | {"ok": harness.verify_output()}


def cores(args: argparse.Namespace) -> Iterator[Row]:
    """Measures the gain in throughput from a second core."""
    for case in "gpupipe:w1", "gpupipe:w2", "gpupipe:gateway":
        one, two = (saturate(case, sorted(args.cores)[-count:], args) for count in (1, 2))
        gain = two["samples_per_s"] / one["samples_per_s"]
        yield from (one, two | {"gain": round(gain, 2), "met": gain >= 1.6})


def latency(args: argparse.Namespace) -> Iterator[Row]:
    """Measures how long requests wait for acknowledgement at half of the maximum throughput."""
    for case in "gpupipe:w1", "gpupipe:w2", "gpupipe:gateway":
        rate = saturate(case, [args.core], args)["samples_per_s"] // 2
        with start_harness(case, args) as harness:
            harness.send(2, BASE_RATE)
            # Send for 80 seconds, which covers an expiry sweep and the gateway's first window.
            sent = harness.send(80 * rate // FLEET_SERIES, rate, 4)
            waits = {f"ack_{key}_ms": round(value, 1) for key, value in sent["ack_ms"].items()}
            row = {"case": case, "samples_per_s": rate, **waits, "ok": harness.verify_output()}
            yield row | {"met": waits["ack_p99_ms"] < 50}


def million(args: argparse.Namespace) -> Iterator[Row]:
    """Checks that two cores and 8 GiB can aggregate `args.gpus` GPUs that report every 15 s."""
    args = argparse.Namespace(**vars(args) | {"core": ",".join(map(str, sorted(args.cores)[-2:]))})
    series = args.gpus // 8 * SERIES_PER_NODE
    with start_harness("gpupipe:rollup", args, {"nodes": args.gpus // 8}, "8GiB", True) as harness:
        first = harness.send(1, series / 15, 4)
        cpu = cpu_seconds(harness.pid)
        sent = harness.send(8, series / 15, 4)
        cpu = cpu_seconds(harness.pid) - cpu
        row: Row = {
            "case": "gpupipe:rollup",
            "series": series,
            "first_round_s": round(first["ended"] - first["began"]),
            "round_s": round((sent["ended"] - sent["began"]) / 8, 1),
            "cpu_s_per_million": round(cpu / sent["samples"] * 1e6, 3),
            **{f"ack_{key}_ms": round(value) for key, value in sent["ack_ms"].items()},
            "ok": harness.verify_output() and harness.aggregated_samples(args) == 9 * series,
            **memory(harness.pid),
        }
        yield row | {"met": row["round_s"] <= 15 and row["peak_rss_mib"] <= 8192}


BENCHMARKS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    benchmark.__name__: benchmark
    for benchmark in (
        growth,
        hostile,
        gateway,
        cores,
        latency,
        million,
        recovery.recovery,
        recovery.restart,
        agent.agent,
        agent.soak,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--bin", type=Path, default=Path("bin"), help="folder of the programs")
    parser.add_argument("--repeat", type=int, default=1, help="passes over all benchmarks (1)")
    parser.add_argument("--port", type=int, default=21000, help="first of 24 on loopback (21000)")
    parser.add_argument("--gpus", type=int, default=1_000_000, help="of `million`")
    parser.add_argument("--minutes", type=int, default=20, help="of `soak` (20)")
    add_durability_option(parser)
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
