"""Puts a metrics pipeline through faults, from outside. Linux, and the standard library only.

It starts the program, sends it a numbered stream (100 series, 20 requests a second), takes its
output in a sink, injects one fault, and prints a JSON line for the run. Everything stays on
127.0.0.1. The exit status is 1 if the driver failed, or gpupipe broke a promise of verdict.py.

Counts are of samples:
    acked         sent, and answered with 2xx        refused   sent, and not answered with 2xx
    lost          acked, never accepted by the sink  dup       accepted more than once
    out_of_order  first arrived after a newer sample of its series
    altered       arrived with a name, label, time or value that was never sent

kill -9 leaves the page cache intact, so this says nothing about power loss. `disk_full` uses a
limit on file size, not a full file system.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from presets import PRESETS
from run import Result, Run
from scenarios import SCENARIOS
from stream import HOST
from verdict import broken_guarantees

PORTS_PER_RUN = 3


def execute(preset: str, program: str, name: str, seed: int, port: int) -> Result:
    """Runs one scenario in a temporary folder, and returns its checked result."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `finally` still runs
    for offset in range(PORTS_PER_RUN):  # never talk to a listener that is not ours
        socket.create_server((HOST, port + offset)).close()
    with tempfile.TemporaryDirectory(prefix="faults-") as work:
        run = Run(replace(PRESETS[preset], bin=program), port, Path(work), seed)
        try:
            result = SCENARIOS[name](run) | run.notes
            if preset.startswith("gpupipe") and "skipped" not in result:
                result |= run.point_balance() if run.alive() else {}
                if broken := broken_guarantees(preset, name, result):
                    result |= {"failed": broken, "log": (run.work / "log.txt").read_text()[-2000:]}
            return result
        finally:
            run.stop()
            run.sink.stop()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("scenarios", nargs="*", help=f"by default all of: {', '.join(SCENARIOS)}")
    add("--preset", choices=PRESETS, action="append", help="by default both of gpupipe's")
    add("--bin", type=os.path.abspath, required=True, help="the program")
    add("--base-port", type=int, default=23000, help="each run takes the next three ports")
    add("--repeat", type=int, default=1, help="runs of each scenario, with seeds 0, 1, ...")
    add("--jobs", type=int, default=6, help="runs at a time")
    args = parser.parse_args()
    if unknown := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    runs = [
        (preset, name, seed)
        for name in args.scenarios or SCENARIOS
        for preset in args.preset or ("gpupipe", "gpupipe-otlp")
        for seed in range(args.repeat)
    ]
    ports, failures = range(args.base_port, 65536, PORTS_PER_RUN), 0
    with ProcessPoolExecutor(args.jobs, max_tasks_per_child=1) as pool:
        futures = {
            pool.submit(execute, preset, args.bin, name, seed, port): (preset, name, seed)
            for (preset, name, seed), port in zip(runs, ports, strict=False)
        }
        for future in as_completed(futures):
            (preset, name, seed), error = futures[future], future.exception()
            result = {"failed": [f"the driver: {error!r}"]} if error else future.result()
            failures += "failed" in result
            head = {"preset": preset, "scenario": name, "seed": seed}
            print(json.dumps(head | result), flush=True)
    print(f"{len(runs)} runs, {failures} failed", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
