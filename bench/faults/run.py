"""Runs the program under test, and counts how many of its samples were delivered or lost."""

from __future__ import annotations

import base64
import contextlib
import os
import random
import re
import resource
import shlex
import signal
import subprocess
import threading
import time
import urllib.request
from collections import Counter
from pathlib import Path
from typing import Any

from backend import Sink
from presets import Profile
from stream import HOST, METRIC, PERIOD_S, SERIES, Point, encode, post, snappy_store

Result = dict[str, Any]

# The sign of each gpupipe metric in the balance of points. Every point that came in must have been
# sent, dropped or queued, so the signed sum must be zero.
BALANCE_SIGNS = {
    "points_received_total": 1,
    "points_produced_total": 1,
    "points_recovered_total": 1,
    "points_sent_total": -1,
    "points_dropped_total": -1,
    "queue_points": -1,
}


class Run:
    """One run of a scenario: the program, its sink, and the numbered input stream."""

    def __init__(self, profile: Profile, port: int, work: Path, seed: int) -> None:
        self.profile, self.port, self.work = profile, port, work
        self.rng = random.Random(seed)
        self.data = work / "data"
        self.data.mkdir()
        self.sink = Sink(port + 2)
        self.proto = "rw" if profile.rw_path else "otlp"
        self.cmd, self.config = profile.cmd, profile.config
        self.gen = 0
        self.cap = 64 << 30
        self.file_limit = 0
        self.proc: subprocess.Popen[bytes] | None = None
        self.sent: list[int] = []  # time in ms of each request; its index is the samples' value
        self.acked: set[int] = set()
        self.refusals: dict[int, int] = {}
        self.peak_mib = 0
        self.notes: Result = {}

    def path(self, proto: str) -> str:
        return self.profile.rw_path if proto == "rw" else self.profile.otlp_path

    def render(self, text: str) -> str:
        values = {
            "bin": self.profile.bin, "config": self.work / "config", "data": self.data,
            "in_port": self.port, "aux_port": self.port + 1, "sink_port": self.sink.port,
            "gen": self.gen, "cap": self.cap,
        }  # fmt: skip
        for key, value in values.items():
            text = text.replace("{" + key + "}", str(value))
        return text

    def alive(self) -> bool:
        return self.proc is not None and self.proc.poll() is None

    def start(self) -> bool:
        """Starts the program, and returns True once it accepts an empty request."""
        (self.work / "config").write_text(self.render(self.config))
        argv = [self.render(a) for a in shlex.split(self.cmd)]
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        env |= {"XDG_STATE_HOME": str(self.data), "STATE_DIRECTORY": ""}
        with open(self.work / "log.txt", "ab") as log:
            self.proc = subprocess.Popen(argv, cwd=self.work, env=env, stdout=log, stderr=log)
        resource.prlimit(self.proc.pid, resource.RLIMIT_CORE, (0, 0))
        if self.file_limit:
            resource.prlimit(self.proc.pid, resource.RLIMIT_FSIZE, (self.file_limit,) * 2)
        self.peak_mib = 0
        threading.Thread(target=self.watch_memory, args=(self.proc,), daemon=True).start()
        empty = snappy_store(b"") if self.proto == "rw" else b""
        deadline = time.monotonic() + 60
        while self.alive() and time.monotonic() < deadline:
            if post(self.port, self.path(self.proto), self.proto, empty) // 100 == 2:
                return True
            time.sleep(0.1)
        self.notes["failed_to_start"] = True
        return False

    def watch_memory(self, proc: subprocess.Popen[bytes]) -> None:
        """Tracks peak RSS, and kills the program above `memory_mib`, like a container limit."""
        while proc.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                status = Path(f"/proc/{proc.pid}/status").read_text()
                self.peak_mib = int(status.split("VmHWM:")[1].split()[0]) >> 10
                if self.peak_mib > self.profile.memory_mib:
                    self.notes["killed_at_memory_cap"] = True
                    proc.kill()
            time.sleep(0.05)

    def stop(self, sig: int = signal.SIGKILL) -> None:
        """Signals the program and waits for its exit. Kills it after 30 s, as Kubernetes would."""
        if self.proc is None or not self.alive():
            return
        began = time.monotonic()
        self.proc.send_signal(sig)
        try:
            self.proc.wait(30)
        except subprocess.TimeoutExpired:
            self.notes["killed_after_grace"] = True
            self.proc.kill()
            self.proc.wait()
        if sig != signal.SIGKILL:
            self.notes["exit_s"] = round(time.monotonic() - began, 1)

    def reload_or_restart(self, sig: int) -> None:
        """Reloads a changed config on SIGHUP, or restarts the program on any other signal."""
        if sig == signal.SIGHUP and self.proc:
            self.gen += 1
            (self.work / "config").write_text(self.render(self.config))
            self.proc.send_signal(sig)
        else:
            self.stop(sig)
            self.start()

    def send(self, pad: int = 0) -> bool:
        """Sends the next numbered request once. `pad` adds random bytes to each series."""
        seq = len(self.sent)
        ms = max(time.time_ns() // 10**6, self.sent[-1] + 1 if self.sent else 0)
        self.sent.append(ms)
        pads = [b""] * SERIES
        if pad:
            pads = [base64.b64encode(self.rng.randbytes(pad * 3 // 4)) for _ in pads]
        body = encode(self.proto, seq, ms, pads)
        body = snappy_store(body) if self.proto == "rw" else body
        status = post(self.port, self.path(self.proto), self.proto, body)
        if status // 100 == 2:
            self.acked.add(seq)
        else:
            self.refusals[status] = self.refusals.get(status, 0) + SERIES
        return status // 100 == 2

    def stream(self, seconds: float, period: float = PERIOD_S) -> None:
        """Sends a request every `period` for `seconds`, and returns right after the last answer."""
        began = time.monotonic()
        for tick in range(round(seconds / period)):
            time.sleep(max(0.0, began + tick * period - time.monotonic()))
            self.send()

    def queue_files(self) -> list[Path]:
        return sorted((p for p in self.data.rglob("*") if p.is_file()), key=os.path.getsize)

    def point_balance(self) -> Result:
        """Reads from gpupipe's metrics how many points are unaccounted for, and drops by reason."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{HOST}:{self.port + 1}/metrics", timeout=10) as answer:
            page = answer.read().decode()
        balance, drops = 0, Counter[str]()
        for metric, labels, points in re.findall(
            r"^gpupipe_(\w+)\{(.*)\} (\d+)$", page, re.MULTILINE
        ):
            balance += BALANCE_SIGNS.get(metric, 0) * int(points)
            if metric == "points_dropped_total" and int(points):
                drops[labels.split('reason="')[1].split('"')[0]] += int(points)
        if "gpupipe_points_received_total" not in page:
            raise ValueError("the page has no ledger")
        return {"unplaced": balance, "drops": dict(drops)}

    def settle(self, quiet_s: float = 25) -> Result:
        """Waits for delivery to finish, then counts lost, duplicated, reordered and altered
        samples.

        Delivery is finished when every acknowledged sample has arrived, or when nothing new has
        arrived for `quiet_s`.
        """
        ended = time.monotonic()
        expected = {
            (METRIC, str(i), self.sent[seq], float(seq))
            for seq in self.acked
            for i in range(SERIES)
        }
        while self.alive() and time.monotonic() - max(ended, self.sink.last_new) < quiet_s:
            time.sleep(1)
            with self.sink.lock:
                if expected <= self.sink.seen:
                    break
        time.sleep(2)  # room for late duplicates
        with self.sink.lock:
            points = list(self.sink.points)
        idents = {str(i) for i in range(SERIES)}
        requests = {(ms, float(seq)) for seq, ms in enumerate(self.sent)}
        got: set[Point] = set()
        newest: dict[str, int] = {}
        dup = out_of_order = altered = 0
        for point in points:
            name, ident, ms, value = point
            if name != METRIC or ident not in idents or (ms, value) not in requests:
                altered += 1
            elif point in got:
                dup += 1
            else:
                got.add(point)
                out_of_order += ms < newest.get(ident, 0)
                newest[ident] = max(ms, newest.get(ident, 0))
        lost = [int(point[3]) for point in expected - got]
        return {
            "acked": len(expected), "lost": len(lost), "dup": dup, "out_of_order": out_of_order,
            "altered": altered, "refused": self.refusals, "bad_bodies": self.sink.bad_bodies,
            "lost_requests": [min(lost), max(lost), len(self.sent)] if lost else None,
            "catch_up_s": round(max(0.0, self.sink.last_new - ended), 1), "alive": self.alive(),
        }  # fmt: skip
