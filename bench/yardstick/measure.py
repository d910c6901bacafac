"""Black-box cost of a telemetry pipeline: one JSON line per run; exit status 1 on bad output.

    python measure.py --bin DIR vmagent:w1 prometheus:w1 floor:w1 --repeat 3

The process under test is pinned to one core, and this program to the others. CPU is its user
plus system time after warm-up, per sample sent in. Bytes are bodies, without headers.
On a shared machine CPU figures can double between runs: list the cases to compare in one
command, which interleaves the repeats, and compare medians. `floor:w1` is only the snappy
decompression and recompression of W1's requests.
"""

import argparse
import gzip
import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from string import Template
from typing import Any

import cramjam
import grpc  # type: ignore[import-untyped]

from fleet import SERIES_PER_NODE, Fleet
from sink import OTLP_SERVICE, Sink
from workloads import WINDOW_S, WORKLOADS, Forwarded, Workload, series_limit

Row = dict[str, Any]
# gpupipe's `state_dir` and `fsync` in each mode. `unsynced` is the fair match for the peers, which
# do not sync, and `synced` is gpupipe's default.
DURABILITY = {
    "memory": {"state_dir": "false", "fsync": "false"},
    "unsynced": {"state_dir": '"state"', "fsync": "false"},
    "synced": {"state_dir": '"state"', "fsync": "true"},
}


def add_durability_option(parser: argparse.ArgumentParser) -> None:
    text = "of gpupipe, whose state goes under $TMPDIR (unsynced)"
    parser.add_argument("--durability", choices=DURABILITY, default="unsynced", help=text)


def private_environment(folder: str | Path) -> dict[str, str]:
    """Returns the environment for a program whose default state folder must be under `folder`."""
    return os.environ | {"XDG_STATE_HOME": str(folder), "STATE_DIRECTORY": ""}


def cpu_seconds(pid: int) -> float:
    """Returns a process's user plus system time, from its CPU clock, which is finer than /proc."""
    return time.clock_gettime(~pid << 3 | 2)


def stolen_seconds(core: int) -> float:
    """Returns the time for which the hypervisor ran other guests on a core. It marks noisy runs."""
    rows = {row[0]: row for row in map(str.split, Path("/proc/stat").read_text().splitlines())}
    return int(rows[f"cpu{core}"][8]) / os.sysconf("SC_CLK_TCK")


def memory(pid: int) -> Row:
    """Returns a process's peak resident memory and its current anonymous memory, in MiB."""
    status = dict(s.split(":", 1) for s in Path(f"/proc/{pid}/status").read_text().splitlines())
    names = {"peak_rss_mib": "VmHWM", "end_anon_mib": "RssAnon"}
    return {k: round(int(status[v].split()[0]) / 1024, 1) for k, v in names.items()}


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(peer: Row, name: str, nodes: int, args: argparse.Namespace) -> Iterator[int]:
    """Starts a peer in an empty folder and yields its process id."""
    if listening(args.port):
        raise RuntimeError(f"port {args.port} is taken")
    names = {"bin": args.bin.resolve(), "limit": series_limit(nodes), "window": f"{WINDOW_S}s"}
    names |= {k: args.port + i for i, k in enumerate(("port", "sink", "sink_grpc", "spare"))}
    names |= DURABILITY[args.durability]
    line = f"{peer['command']} {peer[name].get('args', '')}"
    command = [Template(word).safe_substitute(names) for word in shlex.split(line)]
    config = Template(peer.get("config", "") + peer[name].get("config", ""))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        Path(folder, peer.get("config_file", "config.yaml")).write_text(
            config.safe_substitute(names)
        )
        process = subprocess.Popen(
            ["taskset", "-c", str(args.core), *command],
            cwd=folder,
            env=private_environment(folder),
            stdout=log,
            stderr=log,
        )
        try:
            wait_until(lambda: process.poll() is not None or listening(args.port), 30)
            time.sleep(1)  # some peers listen a moment before they are ready
            if process.poll() is not None or not listening(args.port):
                raise RuntimeError(f"did not start: {shlex.join(command)}")
            yield process.pid
        except Exception:
            log.seek(0)
            print(log.read()[-3000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.kill()
            process.wait()


@contextmanager
def sender(feed: str, peer: Row, port: int) -> Iterator[Callable[[bytes], object]]:
    """Yields a function that sends one body, and raises unless it is accepted."""
    if feed == "otlp-grpc":
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            export = channel.unary_unary(f"/{OTLP_SERVICE}/Export")
            yield lambda body: export(body, timeout=30)
        return
    headers = {"Content-Type": "application/x-protobuf"}
    path = peer.get("otlp_path", "/v1/metrics")
    if feed == "remote-write":
        headers |= {"Content-Encoding": "snappy", "X-Prometheus-Remote-Write-Version": "0.1.0"}
        path = peer.get("remote_write_path", "/api/v1/write")
    elif feed == "otlp-gzip":
        headers["Content-Encoding"] = "gzip"
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:

        def post(body: bytes) -> None:
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            text = response.read()
            if response.status // 100 != 2:
                raise RuntimeError(f"HTTP {response.status}: {text[:300]!r}")

        yield post


def requests(feed: str, fleet: Fleet, ticks: range, batch: int) -> Iterator[tuple[bytes, int]]:
    """Yields request bodies stamped with the current time, each with its number of samples."""
    for tick in ticks:
        for first in range(0, fleet.nodes, batch):
            nodes, now = range(first, min(first + batch, fleet.nodes)), time.time_ns() // 10**6
            if feed == "remote-write":
                body = bytes(cramjam.snappy.compress_raw(fleet.remote_write(nodes, tick, now)))
            else:
                body = fleet.otlp(nodes, tick, now)
                body = gzip.compress(body, 1) if feed == "otlp-gzip" else body
            yield body, len(nodes) * SERIES_PER_NODE


def drain(sink: Sink, samples: int) -> None:
    wait_until(lambda: sink.samples >= samples, 60)


def push(load: Workload, peer: Row, fleet: Fleet, sink: Sink, pid: int, args: Any) -> Row:
    """Pushes the fleet's samples to the program, and measures its cost after the warm-up."""
    end = args.warmup + args.ticks
    with sender(load.feed, peer, args.port) as send:
        for ticks in range(args.warmup), range(args.warmup, end):  # the second pass is reported
            cpu, out, out_bytes = cpu_seconds(pid), sink.samples, sink.body_bytes
            start, sent, sent_bytes = time.monotonic(), 0, 0
            for body, count in requests(load.feed, fleet, ticks, args.batch):
                send(body)
                sent, sent_bytes = sent + count, sent_bytes + len(body)
                time.sleep(max(0, start + sent / args.rate - time.monotonic()))
            elapsed = time.monotonic() - start
            if isinstance(load.check, Forwarded):
                drain(sink, load.check.expected(fleet, ticks.stop))
            else:
                time.sleep(load.settle_s if ticks.stop == end else 2)
    cpu, out = cpu_seconds(pid) - cpu, sink.samples - out
    return {
        "cpu_s_per_million": round(cpu / sent * 1e6, 3),
        **memory(pid),
        "in_bytes_per_sample": round(sent_bytes / sent, 1),
        "out_bytes_per_sample": round((sink.body_bytes - out_bytes) / max(out, 1), 1),
        "samples_in": sent,
        "samples_out": out,
        "samples_per_s": round(sent / elapsed),
    }


def scrape(sink: Sink, pid: int, seconds: float) -> Row:
    """Measures the program's cost while it scrapes the sink's page for `seconds`."""
    wait_until(lambda: sink.pages >= 10, 60)
    cpu, pages = cpu_seconds(pid), sink.pages
    time.sleep(seconds)
    cpu, pages = cpu_seconds(pid) - cpu, sink.pages - pages
    return {
        "cpu_s_per_million": round(cpu / max(pages * SERIES_PER_NODE, 1) * 1e6, 2),
        "millicores": round(cpu / seconds * 1000, 2),
        **memory(pid),
        "out_bytes_per_sample": round(sink.body_bytes / max(sink.samples, 1), 1),
    }


def measure(peer: Row, name: str, args: argparse.Namespace) -> Row:
    """Runs one workload against one program, and checks the output."""
    load = WORKLOADS[name]
    fleet = Fleet(1 if load.feed == "scrape" else args.nodes, args.seed, load.churn)
    keep = 5 if isinstance(load.check, Forwarded) else sys.maxsize
    with (
        Sink(args.port + 1, args.port + 2, keep, lambda tick: fleet.page(0, tick)) as sink,
        running(peer, name, fleet.nodes, args) as pid,
    ):
        if load.feed == "scrape":
            row, ticks = scrape(sink, pid, args.seconds), sink.pages
            time.sleep(load.settle_s)
        else:
            row, ticks = push(load, peer, fleet, sink, pid, args), args.warmup + args.ticks
    row |= load.check(fleet, ticks, sink)
    if sink.errors:
        row |= {"ok": False, "sink_errors": sink.errors[:3]}
    return {"series": fleet.nodes * SERIES_PER_NODE} | row


def floor(args: argparse.Namespace) -> Row:
    """Measures a lower bound for w1: only decompressing and recompressing each request."""
    fleet = Fleet(args.nodes, args.seed)
    plain, packed = (bytearray(args.batch * SERIES_PER_NODE * 1024) for _ in range(2))
    unpack = pack = sent = 0.0
    for body, count in requests("remote-write", fleet, range(args.ticks), args.batch):
        start = time.thread_time()
        size = cramjam.snappy.decompress_raw_into(body, plain)
        middle = time.thread_time()
        cramjam.snappy.compress_raw_into(memoryview(plain)[:size], packed)
        unpack, pack = unpack + middle - start, pack + time.thread_time() - middle
        sent += count / 1e6
    return {
        "cpu_s_per_million": round((unpack + pack) / sent, 3),
        "of_which_decompress": round(unpack / sent, 3),
        "plain_bytes_per_sample": round(size / count, 1),
        "ok": True,
    }


def main() -> int:
    cores = os.sched_getaffinity(0)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", metavar="PEER:WORKLOAD")
    for flag, default, text in (
        ("bin", Path("bin"), "folder of the peers' programs"),
        ("peers", Path(__file__).with_name("peers.toml"), "table of peers"),
        ("nodes", 1000, "nodes of 320 series each"),
        ("warmup", 3, "ticks before measuring"),
        ("ticks", 10, "ticks measured"),
        ("rate", 200_000, "samples a second, at most"),
        ("batch", 6, "nodes in a request"),
        ("seconds", 120, "time measured in w6"),
        ("repeat", 1, "passes over all cases"),
        ("seed", 1, "of the fleet"),
        ("port", 21000, "first of four loopback ports"),
        ("core", max(cores), "for the process under test"),
    ):
        kind = Path if isinstance(default, Path) else int
        parser.add_argument(f"--{flag}", type=kind, default=default, help=f"{text} ({default})")
    add_durability_option(parser)
    args = parser.parse_args()
    peers = tomllib.loads(args.peers.read_text())
    known = [f"{p}:{w}" for p in peers for w in WORKLOADS if w in peers[p]] + ["floor:w1"]
    if unknown := set(args.cases) - set(known):
        parser.error(f"unknown: {' '.join(sorted(unknown))}; known: {' '.join(known)}")
    os.sched_setaffinity(0, cores - {args.core} or cores)
    sys.setswitchinterval(0.001)  # the sink must answer promptly while bodies are being built
    ok = True
    for case in args.cases * args.repeat:
        peer, name = case.split(":")
        start, stolen = time.monotonic(), stolen_seconds(args.core)
        row = floor(args) if peer == "floor" else measure(peers[peer], name, args)
        row["steal"] = round((stolen_seconds(args.core) - stolen) / (time.monotonic() - start), 3)
        print(json.dumps({"case": case, **row, "load": round(os.getloadavg()[0], 1)}), flush=True)
        ok &= row["ok"]
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
