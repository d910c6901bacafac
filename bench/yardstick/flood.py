"""Floods a budget with distinct series, and checks gpupipe's memory and what still gets through."""

import argparse
import http.client
import http.server
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from pathlib import Path

import cramjam
import numpy as np

import wire

BUDGET = 100_000
MEMORY_MIB = 256
ESTABLISHED = 10_000
PER_REQUEST = 2_000
# The established series and one new XID series are sent once per this many flood requests.
REQUESTS_PER_PROBE = 250
# A placeholder in label values, which `request` replaces with each series' serial number.
SERIAL = "########"
FLOODS = {
    "pods": {"__name__": "DCGM_FI_DEV_POWER_USAGE", "namespace": "loud", "pod": f"job-{SERIAL}"},
    "tenants": {"__name__": "DCGM_FI_DEV_POWER_USAGE", "namespace": f"tenant-{SERIAL}"},
    "metrics": {"__name__": f"metric_{SERIAL}", "namespace": "loud"},
    "health": {"__name__": "DCGM_FI_DEV_XID_ERRORS", "namespace": "loud", "pod": f"job-{SERIAL}"},
}
CARD = {
    "Hostname": "simulated-node",
    "UUID": "GPU-00000000-0000-0000-0000-000000000000",
    "gpu": "0",
    "modelName": "NVIDIA H100 80GB HBM3",
}
CONFIG = """
service = {{ admin = "127.0.0.1:0", memory_limit = "{memory}MiB", state_dir = "state" }}
exporters.remote_write.fsync = false
receivers.remote_write.listen = "127.0.0.1:0"
exporters.remote_write.url = "http://127.0.0.1:{sink}/"
[processors.budget]
max_series = {budget}
tenant_label = "namespace"
shed = ["pod"]
overflow = "{overflow}"
[pipelines.main]
receivers = ["remote_write"]
processors = ["budget"]
exporters = ["remote_write"]
"""


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, body: bytes) -> bytes:
    return bytes([number << 3 | 2]) + varint(len(body)) + body


def request(labels: dict[str, str], first: int, count: int) -> bytes:
    """Builds a compressed remote-write request of `count` series, numbered from `first`.

    Each series has one sample, with the value 1 and the current time.
    """
    pairs = sorted((CARD | labels).items())
    series = b"".join(field(1, field(1, k.encode()) + field(2, v.encode())) for k, v in pairs)
    sample = b"\x09" + struct.pack("<d", 1) + b"\x10" + varint(time.time_ns() // 1_000_000)
    row = field(1, series + field(2, sample))
    rows = np.tile(np.frombuffer(row, np.uint8), (count, 1))
    at, places = row.index(SERIAL.encode()), 10 ** np.arange(len(SERIAL))[::-1]
    rows[:, at : at + len(SERIAL)] = np.arange(first, first + count)[:, None] // places % 10 + 48
    return bytes(cramjam.snappy.compress_raw(rows.tobytes()))


def serve(bodies: list[bytes]) -> http.server.HTTPServer:
    """Starts a backend on a free port, which appends each request body to `bodies`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def logged_address(log: Path, prefix: str) -> str:
    """Waits for gpupipe to log `prefix` and a URL, and returns the URL's host and port."""
    for _ in range(100):
        if found := re.search(prefix + r" http://([\d.:]+)", log.read_text()):
            return found[1]
        time.sleep(0.1)
    sys.exit(f"gpupipe did not start:\n{log.read_text()}")


def send_all(address: str, flood: dict[str, str], series: int) -> int:
    """Sends the flood, and returns how many times the established series were sent during it."""
    connection = http.client.HTTPConnection(address)

    def send(body: bytes) -> None:
        headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
        connection.request("POST", "/api/v1/write", body, headers)
        response = connection.getresponse()
        if response.read() or response.status != 204:
            sys.exit(f"a request was refused with {response.status}")

    probes = 0
    for first in range(0, series + 1, PER_REQUEST):
        if first % (REQUESTS_PER_PROBE * PER_REQUEST) == 0:
            quiet = {"namespace": "quiet", "pod": f"pod-{SERIAL}"}
            send(request(quiet | {"__name__": "established"}, 0, ESTABLISHED))
            send(request(quiet | {"__name__": "gpu_xid_errors_total", "xid": "79"}, probes, 1))
            probes += 1
        if first < series:
            send(request(flood, first, PER_REQUEST))
    return probes


def stop(process: subprocess.Popen[bytes]) -> tuple[float, float]:
    """Stops gpupipe, and returns its peak memory in MiB and its CPU seconds.

    The peak is read from /proc, because the peak in `rusage` can be the parent process's.
    """
    peak, status = 0.0, Path(f"/proc/{process.pid}/status")
    while found := re.search(r"VmHWM:\s+(\d+)", status.read_text()):
        if not peak:
            process.terminate()
        peak = int(found[1]) / 1024
        time.sleep(0.005)
    usage = os.wait4(process.pid, 0)[2]
    return peak, usage.ru_utime + usage.ru_stime


def run(program: str, flood: str, overflow: str, series: int) -> bool:
    """Runs one flood against a new gpupipe, prints the result, and returns whether it passed."""
    bodies: list[bytes] = []
    with serve(bodies) as sink, tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "config.toml"), Path(folder, "log")
        settings = {"memory": MEMORY_MIB, "budget": BUDGET, "overflow": overflow}
        config.write_text(CONFIG.format(sink=sink.server_port, **settings))
        with log.open("w") as stderr:
            process = subprocess.Popen([program, "run", "-c", config], stderr=stderr)
        try:
            probes = send_all(logged_address(log, "remote write on"), FLOODS[flood], series)
            with urllib.request.urlopen(
                f"http://{logged_address(log, 'admin server on')}/metrics"
            ) as page:
                self_series = sum(not line.startswith(b"#") for line in page)
        finally:
            peak, seconds = stop(process)
            sink.shutdown()

    names: Counter[str] = Counter()
    live: set[frozenset[tuple[str, str]]] = set()
    peak_live = 0
    for body in bodies:
        for labels, value, _ in wire.decode_remote_write(wire.decompress(body, "snappy")):
            names[labels["__name__"]] += 1
            if "XID" not in labels["__name__"].upper():
                if math.isnan(value):  # a stale marker
                    live.discard(frozenset(labels.items()))
                else:
                    live.add(frozenset(labels.items()))
                peak_live = max(peak_live, len(live))
    all_established = names["established"] == probes * ESTABLISHED
    all_xids = names["gpu_xid_errors_total"] == probes
    ok = peak <= MEMORY_MIB and peak_live <= BUDGET and all_established and all_xids
    print(
        f"{flood:8} {overflow:5} peak {peak:3.0f} MiB, {seconds:3.0f} CPU s, "
        f"{peak_live} live series, {self_series} own; "
        f"all established: {all_established}, all XIDs: {all_xids}"
        f"{'' if ok else '  FAILED'}",
        flush=True,
    )
    return ok


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--series", type=int, default=20_000_000)
    parser.add_argument("--flood", nargs="+", choices=FLOODS, default=list(FLOODS))
    parser.add_argument("--overflow", choices=["fold", "drop"], default="fold")
    options = parser.parse_args()
    results = [
        run(options.program, flood, options.overflow, options.series) for flood in options.flood
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
