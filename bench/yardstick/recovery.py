"""What the input log and snapshots cost, and how soon a large gateway serves again after a crash."""

import argparse
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from itertools import product
from pathlib import Path

from fleet import GPUS, SERIES_PER_NODE, Fleet
from load import Harness, admin_page, start_harness
from measure import DURABILITY, Row, memory, private_environment, requests, sender

SCRAPE_INTERVAL_S = 15
RESTART_GPUS = 80_000
RESTART_GOAL_S = 20
# How long `restart` sends before it arms the kill, and at most after that.
ROUNDS = 7


def recovery(args: argparse.Namespace) -> Iterator[Row]:
    """Compares the CPU for each sample of w2 and of the gateway config in each durability mode.

    All six run side by side for 150 s at a real fleet's rate, so that they share the machine's
    noise, and so that the cost includes snapshots and sweeps.
    """
    cases = list(product(("gpupipe:w2", "gpupipe:gateway"), DURABILITY))

    def run(position: int) -> Row:
        case, mode = cases[position]
        changes = {"port": args.port + 4 * position, "durability": mode}
        with start_harness(case, argparse.Namespace(**vars(args) | changes)) as harness:
            cost = harness.cost(2, 8, 1000 * SERIES_PER_NODE / SCRAPE_INTERVAL_S)
            return {"case": case, "durability": mode} | cost

    with ThreadPoolExecutor(len(cases)) as pool:
        rows = dict(zip(cases, pool.map(run, range(len(cases)))))
    for (case, mode), row in rows.items():
        ratio = row["cpu_s_per_million"] / rows[case, "memory"]["cpu_s_per_million"]
        goal = {"met": ratio <= 1.25} if mode == "unsynced" else {}
        yield row | {"cpu_ratio": round(ratio, 2)} | goal


class LogWatch:
    """Follows the size of the input log, which falls at each snapshot."""

    def __init__(self, admin_port: int) -> None:
        self.admin_port = admin_port
        self.size = 0
        # The size that the log had reached before each snapshot.
        self.peaks: list[int] = []

    def poll(self) -> None:
        lines = admin_page(self.admin_port)
        sizes = [line.split()[-1] for line in lines if line.startswith("gpupipe_state_log_bytes")]
        if not sizes:
            raise RuntimeError("gpupipe has no input log")
        size = round(sum(map(float, sizes)))
        if size < self.size:
            self.peaks.append(self.size)
        self.size = size

    def is_snapshot_near(self) -> bool:
        return bool(self.peaks) and self.size >= 0.9 * max(self.peaks)


def seconds_to_serve(pid: int, args: argparse.Namespace) -> tuple[float | None, Row]:
    """Kills gpupipe and starts it again in the same folder.

    Returns the time from the kill until a write is accepted, or None if that takes over a minute
    or the state is lost, and the new process's memory by then.
    """
    folder = Path(f"/proc/{pid}/cwd").resolve()
    command = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
    body, _ = next(requests("remote-write", Fleet(1, 1), range(1), 1))
    killed = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    # The exit status is left for `running`, which started the process.
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    process = subprocess.Popen(
        ["taskset", "-c", args.core, *command],
        cwd=folder,
        env=private_environment(folder),
        stderr=subprocess.DEVNULL,
    )
    try:
        while process.poll() is None and time.monotonic() - killed < 60:
            with (
                suppress(OSError, HTTPException, RuntimeError),
                sender("remote-write", {}, args.port) as send,
            ):
                send(body)
                seconds = round(time.monotonic() - killed, 1)
                has_recovered = "gpupipe_checkpoint_errors_total 0" in admin_page(args.port + 3)
                return seconds if has_recovered else None, memory(process.pid)
            time.sleep(0.05)
        return None, {}
    finally:
        process.kill()
        process.wait()


def send_until_killed(harness: Harness, rate: float) -> None:
    with suppress(ConnectionError):
        harness.send(ROUNDS, rate, 4)


def restart(args: argparse.Namespace) -> Iterator[Row]:
    """Kills a gateway of 80,000 GPUs under load, when it has the most log to replay.

    The gateway syncs, as it does by default. The first rounds show how large the log grows between
    snapshots, and how long requests wait meanwhile. If no snapshot is seen, or the log does not
    grow as large again, the kill comes at the end of the load.
    """
    cores = ",".join(map(str, sorted(args.cores)[-2:]))
    args = argparse.Namespace(**vars(args) | {"core": cores, "durability": "synced"})
    nodes = RESTART_GPUS // GPUS
    rate = nodes * SERIES_PER_NODE / SCRAPE_INTERVAL_S
    log = LogWatch(args.port + 3)
    with start_harness("gpupipe:gateway", args, {"nodes": nodes}, "8GiB", True) as harness:
        # The first round makes every series, so its latency is not that of snapshots.
        harness.send(1, rate, 4)
        with ThreadPoolExecutor() as pool:
            sending = pool.submit(harness.send, ROUNDS - 1, rate, 4)
            while not sending.done():
                log.poll()
                time.sleep(0.2)
            waits = sending.result()["ack_ms"]
        row: Row = {"gpus": RESTART_GPUS, "snapshots_timed": len(log.peaks)}
        row |= {f"ack_{key}_ms": round(value) for key, value in waits.items()}
        is_right = harness.verify_output(10)

        load = threading.Thread(target=send_until_killed, args=(harness, rate))
        load.start()
        log.poll()
        while load.is_alive() and not log.is_snapshot_near():
            time.sleep(0.2)
            log.poll()
        row |= {
            "log_mib": log.size >> 20,
            "largest_log_mib": max(log.peaks, default=log.size) >> 20,
            "peak_rss_mib": memory(harness.pid)["peak_rss_mib"],
        }
        seconds, recovered = seconds_to_serve(harness.pid, args)
        load.join()
        yield row | {
            "restart_s": seconds,
            "restart_peak_rss_mib": recovered.get("peak_rss_mib"),
            "ok": is_right and seconds is not None,
            "met": seconds is not None and seconds <= RESTART_GOAL_S,
        }
