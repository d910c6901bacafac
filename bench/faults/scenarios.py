"""The fault scenarios. Each run injects one fault."""

from __future__ import annotations

import random
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

from run import Result, Run
from stream import (
    METRIC,
    MIB,
    PERIOD_S,
    SERIES,
    encode,
    gzip_repeat,
    post,
    snappy_repeat,
    snappy_store,
    varint,
)

SLOW_S = 2.0  # a scrape-like pace, for the *_slow and long scenarios
WINDOW_S = 4


def steady(run: Run, seconds: int, period: float) -> Result:
    """Streams samples with no fault, as a control for the other scenarios."""
    run.sink.start()
    run.start()
    run.stream(seconds, period)
    return run.settle()


def interrupt(run: Run, sig: int, backend: str) -> Result:
    """Sends a signal after 12 to 14 s of streaming, while the backend is up, down or hanging.

    The stream then continues for 4 s with a healthy backend.
    """
    if backend != "down":
        run.sink.status = 0 if backend == "hang" else 200
        run.sink.start()
    run.start()
    run.stream(12 + 2 * run.rng.random())
    run.notes["acked_before"] = len(run.acked) * SERIES
    run.reload_or_restart(sig)
    if sig == signal.SIGHUP and backend == "down":
        run.stream(70, SLOW_S)  # longer than a one-minute flush deadline
    run.sink.status = 200
    if backend == "down":
        run.sink.start()
    run.stream(4)
    return run.settle(70 if sig == signal.SIGHUP and backend == "down" else 25)


def outage(run: Run, seconds: int, period: float) -> Result:
    """Refuses the program's connections for `seconds`, then starts a healthy backend."""
    run.start()
    run.stream(seconds, period)
    run.sink.start()
    run.stream(4, period)
    return run.settle(70)


def backend_error(run: Run, status: int, retry_after: int = 0) -> Result:
    """Answers every request with `status` for 10 s of a 20 s stream. Status 0 means no answer."""
    run.sink.start()
    run.start()
    run.stream(6)
    run.sink.status, run.sink.retry_after = status, retry_after
    run.stream(10)
    run.sink.status = 200
    run.stream(4)
    result = run.settle(75 if status == 0 else 25)
    gaps = [b - a for times in run.sink.attempts.values() for a, b in pairwise(times)]
    first_retry = round(min(gaps), 2) if gaps else None
    return result | {"rejected_requests": run.sink.rejected, "min_retry_gap_s": first_retry}


def too_large(run: Run) -> Result:
    """Answers 413 to requests of over 60 samples, so the program must split them to deliver."""
    run.sink.max_samples = 60
    run.sink.start()
    run.start()
    run.stream(10)
    result = run.settle()
    retried = any(len(times) > 1 for times in run.sink.attempts.values())
    return result | {"rejected_requests": run.sink.rejected, "retried": retried}


def damage(run: Run, how: str) -> Result:
    """Queues 12 s of samples, stops the program, damages its largest file, and restarts."""
    run.start()
    run.stream(12)
    run.notes["acked_before"] = len(run.acked) * SERIES
    run.stop(signal.SIGTERM)
    files = run.queue_files()
    if not files:
        return {"skipped": "no state files"}
    raw = bytearray(files[-1].read_bytes())
    used = len(raw.rstrip(b"\0"))
    if how == "truncate":
        del raw[max(0, used - 100) :]
    elif how == "zero":
        raw[used // 2 : used // 2 + 4096] = bytes(4096)
    else:
        raw[run.rng.randrange(used // 4, used * 3 // 4)] ^= 1 << run.rng.randrange(8)
    files[-1].write_bytes(raw)
    run.notes["file_bytes"] = used
    run.sink.start()
    if run.start():
        run.stream(4)
    return run.settle()


def cap(run: Run) -> Result:
    """Sends 1.25 times the queue's cap in incompressible samples before starting the backend."""
    run.cap = run.profile.cap_mib * MIB
    pad = max(256, min(16384, run.cap // (SERIES * 400)))
    run.start()
    for _ in range(run.cap * 5 // 4 // (pad * SERIES)):
        run.send(pad)
        time.sleep(PERIOD_S)
    time.sleep(5)
    on_disk = sum(p.stat().st_blocks for p in run.queue_files()) * 512
    run.sink.start()
    return run.settle(70) | {"cap_mib": run.profile.cap_mib, "disk_mib": on_disk // MIB}


def disk_full(run: Run) -> Result:
    """Simulates a full disk by limiting files to 2 MiB while the backend is down.

    Then starts the backend, and restarts the program if it died.
    """
    run.file_limit = 2 * MIB
    run.start()
    for _ in range(300):
        run.send(256)
        time.sleep(PERIOD_S)
    time.sleep(5)
    run.notes["survived"] = run.alive()
    run.file_limit = 0
    run.sink.start()
    if not run.alive():
        run.start()
    return run.settle(40)


def aggregate(run: Run, sig: int) -> Result:
    """Sends a signal (0 for none) 2 s into a 4 s aggregation window.

    The windows' sample counts should still add up to the number of acknowledged samples.
    """
    if not (run.profile.agg_cmd or run.profile.agg_config):
        return {"skipped": "no aggregation setup"}
    run.cmd = run.profile.agg_cmd or run.cmd
    run.config = run.profile.agg_config or run.config
    run.sink.start()
    run.start()
    time.sleep(2 * WINDOW_S - time.time() % WINDOW_S + 0.2)  # past the partial first window
    run.stream(WINDOW_S * 1.5 - 0.2)
    if sig:
        run.reload_or_restart(sig)
    run.stream(WINDOW_S * 2)
    time.sleep(WINDOW_S * 3)
    # Delivery is at least once, so a window may arrive again with the same value after a crash.
    points = dict.fromkeys(p for p in run.sink.points if p[3] == p[3])
    windows = [p for p in points if p[0].startswith(METRIC) and p[0] != METRIC]
    counts = [int(p[3]) for p in windows]
    acked = len(run.acked) * SERIES
    return {
        "acked": acked, "lost": acked - sum(counts), "windows": counts, "refused": run.refusals,
        "same_timestamp_twice": len(windows) - len({p[:3] for p in windows}),
    }  # fmt: skip


def bad_bodies(proto: str) -> Iterator[tuple[str, bytes, bool]]:
    """Yields (name, body, gzipped) for each bad request.

    Large bodies are padded with an unknown protobuf field, so only their size is wrong.
    """

    def filler(size: int) -> bytes:
        return varint(15 << 3 | 2) + varint(size)

    def wrap(data: bytes) -> bytes:
        return snappy_store(data) if proto == "rw" else data

    repeat = snappy_repeat if proto == "rw" else gzip_repeat
    good = encode(proto, 0, time.time_ns() // 10**6, [b""] * SERIES)
    yield "garbage", random.Random(1).randbytes(4096), True
    yield "cut_protobuf", wrap(good[:-7]), False
    yield "plain_80mib", wrap(filler(80 * MIB) + bytes(80 * MIB)), False
    yield "expands_to_256mib", repeat(filler(256 * MIB), b"\0\0", 256 * MIB), True
    yield "16mib_of_empty_entries", repeat(b"", b"\x0a\x00", 16 * MIB), True


def bodies(run: Run) -> Result:
    """Sends malformed, oversized and highly compressible bodies, each to a fresh process."""
    run.sink.start()
    result: Result = {}
    for proto in filter(run.path, ("rw", "otlp")):
        for name, body, gzip in bad_bodies(proto):
            run.start()
            time.sleep(0.2)
            idle = run.peak_mib
            status = post(run.port, run.path(proto), proto, body, gzip)
            time.sleep(0.5)
            result[f"{proto}/{name}"] = {
                "wire_kib": len(body) >> 10, "status": status, "rss_mib": [idle, run.peak_mib],
                "over_cap": run.notes.pop("killed_at_memory_cap", False),
                "serves_after": run.send(),
            }  # fmt: skip
            run.stop()
    return result


SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "reload": signal.SIGHUP}
SCENARIOS: dict[str, Callable[[Run], Result]] = {
    "steady": partial(steady, seconds=10, period=PERIOD_S),
    "steady_slow": partial(steady, seconds=30, period=SLOW_S),
    **{
        f"{name}_{backend}": partial(interrupt, sig=sig, backend=backend)
        for name, sig in SIGNALS.items()
        for backend in ("up", "down")
    },
    "term_hang": partial(interrupt, sig=signal.SIGTERM, backend="hang"),
    "outage": partial(outage, seconds=20, period=PERIOD_S),
    "outage_slow": partial(outage, seconds=40, period=SLOW_S),
    "outage_long": partial(outage, seconds=360, period=SLOW_S),
    "http429": partial(backend_error, status=429, retry_after=5),
    **{f"http{code}": partial(backend_error, status=code) for code in (400, 401, 500, 503)},
    "http413": too_large,
    "hang": partial(backend_error, status=0),
    **{f"queue_{how}": partial(damage, how=how) for how in ("truncate", "flip", "zero")},
    "cap": cap,
    "disk_full": disk_full,
    "agg_steady": partial(aggregate, sig=0),
    **{f"agg_{name}": partial(aggregate, sig=sig) for name, sig in SIGNALS.items()},
    "bodies": bodies,
}
