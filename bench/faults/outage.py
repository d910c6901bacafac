"""Feeds the shipped gateway from real senders through an outage, and checks a real backend.

Two vmagents and a Prometheus HA pair scrape simulated dcgm-exporters. The gateway is killed, stays
down, starts, and is killed again while it takes the backlog. Later one of the pair is killed too.
Prints each check, and exits 1 if any fails.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

GATEWAY_CONFIG = Path(__file__).resolve().parents[2] / "configs/gateway.toml"
NODES = 20
GPUS = 8
CARDS = NODES * GPUS
SCRAPE_INTERVAL_S = 15
WINDOW_S = 60
TENANTS = ("research", "serving")
# The power of every card in each minute of a cycle, so that a misdated sample changes a window.
WATTS = (300, 500, 400, 700, 600)


def watts(seconds: float) -> int:
    return WATTS[int(seconds // WINDOW_S) % len(WATTS)]


def joules(since: int, seconds: float) -> float:
    """The energy that a card has used since the whole minute `since`."""
    starts = range(since, int(seconds) + 1, WINDOW_S)
    return sum(watts(start) * min(WINDOW_S, seconds - start) for start in starts)


def page(node: int, since: int) -> bytes:
    """A node's dcgm-exporter page. Tenant `research` keeps its cards busy, and `serving` idle."""
    now = time.time()
    lines = []
    for gpu in range(GPUS):
        tenant = TENANTS[gpu % 2]
        labels = (
            f'gpu="{gpu}",UUID="GPU-00000000-0000-0000-0001-{node * GPUS + gpu:012}",'
            f'modelName="NVIDIA H200",Hostname="n{node}",namespace="{tenant}",'
            f'pod="job-{node}-{gpu}",container="main",simulated="true"'
        )
        values = {
            "POWER_USAGE": watts(now),
            "GPU_UTIL": 90 if tenant == "research" else 0,
            "GPU_TEMP": 60,
            "TOTAL_ENERGY_CONSUMPTION": round(1000 * (1e6 + joules(since, now))),
        }
        lines += [f"DCGM_FI_DEV_{name}{{{labels}}} {value}\n" for name, value in values.items()]
    return "".join(lines).encode()


def serve_pages(since: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = page(int(self.path.strip("/")), since)
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def scrape_config(nodes: range, pages: int) -> dict[str, object]:
    targets = [
        {
            "targets": [f"127.0.0.1:{pages}"],
            "labels": {"__metrics_path__": f"/{node}", "instance": f"n{node}:9400"},
        }
        for node in nodes
    ]
    job = {
        "job_name": "dcgm",
        "scrape_interval": f"{SCRAPE_INTERVAL_S}s",
        "static_configs": targets,
    }
    return {"scrape_configs": [job]}


class Lab:
    """The processes of one run. Each has a folder of its own, and is killed when `stack` closes."""

    def __init__(self, args: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
        self.args, self.folder, self.stack = args, folder, stack
        self.backend, self.gateway = free_address(), free_address()

    def start(
        self,
        name: str,
        command: list[str],
        config: object = None,
        env: dict[str, str] | None = None,
    ) -> subprocess.Popen[bytes]:
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        if config is not None:
            (folder / "config.yml").write_text(json.dumps(config))
        with open(folder / "log", "ab") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | (env or {}), stdout=log, stderr=log
            )
        self.stack.callback(kill, process)
        return process

    def prometheus(self, name: str, address: str, config: object) -> subprocess.Popen[bytes]:
        flags = ["--config.file=config.yml", f"--web.listen-address={address}"]
        flags += ["--storage.tsdb.path=data", "--web.enable-remote-write-receiver"]
        return self.start(name, [str(self.args.peers / "prometheus"), *flags], config)

    def vmagent(self, name: str, config: object) -> None:
        flags = ["-promscrape.config=config.yml", f"-httpListenAddr={free_address()}"]
        flags.append(f"-remoteWrite.url=http://{self.gateway}/api/v1/write")
        self.start(name, [str(self.args.peers / "vmagent"), *flags], config)

    def start_gateway(self) -> subprocess.Popen[bytes]:
        env = {
            "XDG_STATE_HOME": str(self.folder / "state"),
            "GPUPIPE_REMOTE_WRITE": self.gateway,
            "GPUPIPE_BACKEND": f"http://{self.backend}/api/v1/write",
        }
        env |= {f"GPUPIPE_{key}": free_address() for key in ("ADMIN", "OTLP_GRPC", "OTLP_HTTP")}
        return self.start(
            "gateway", [str(self.args.bin), "run", "-c", str(GATEWAY_CONFIG)], env=env
        )

    def query(self, promql: str, at: float) -> float | None:
        """The one value of an instant query."""
        arguments = urllib.parse.urlencode({"query": promql, "time": at})
        with urllib.request.urlopen(f"http://{self.backend}/api/v1/query?{arguments}") as answer:
            result = json.load(answer)["data"]["result"]
        return float(result[0]["value"][1]) if len(result) == 1 else None


def kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def disturb(lab: Lab, pages: int) -> range:
    """Runs the senders and the gateway through the faults. Returns the ends of the windows."""
    lab.prometheus("backend", lab.backend, {})
    gateway = lab.start_gateway()
    quarter = NODES // 4
    for number in range(2):
        nodes = range(number * quarter, (number + 1) * quarter)
        lab.vmagent(f"vmagent-{number}", scrape_config(nodes, pages))
    pair = []
    for name in ("prometheus-0", "prometheus-1"):
        config = scrape_config(range(2 * quarter, NODES), pages) | {
            "global": {"external_labels": {"prometheus_replica": name}},
            "remote_write": [{"url": f"http://{lab.gateway}/api/v1/write"}],
        }
        pair.append(lab.prometheus(name, free_address(), config))
    first_end = (int(time.time() + 40) // WINDOW_S + 2) * WINDOW_S

    time.sleep(first_end + 25 - time.time())
    kill(gateway)
    time.sleep(lab.args.outage)
    gateway = lab.start_gateway()
    time.sleep(4)
    kill(gateway)
    lab.start_gateway()
    time.sleep(75)
    kill(pair[0])
    last_end = (int(time.time() + 30) // WINDOW_S + 1) * WINDOW_S
    time.sleep(last_end + 45 - time.time())
    return range(first_end, last_end + 1, WINDOW_S)


def checks(lab: Lab, ends: range) -> Iterator[tuple[str, float, list[float | None]]]:
    """Yields each check's name, its tolerance, and each window's value as a share of the truth."""

    def share(value: float | None, truth: float) -> float | None:
        return None if value is None else value / truth

    def at_end(name: str, end: int) -> float | None:
        return lab.query(f"min(last_over_time({name}[1s]))", end)

    def increases(selector: str) -> list[float | None]:
        totals = [lab.query(f"sum({selector})", end) for end in ends]
        return [None if a is None or b is None else b - a for a, b in pairwise(totals)]

    yield (
        "fleet power",
        1e-3,
        [share(at_end("gpu_power_watts:sum", end), CARDS * watts(end - 1)) for end in ends],
    )
    yield "GPUs", 0, [share(at_end("gpu_up:count", end), CARDS) for end in ends]
    yield "completeness", 0, [at_end("gpupipe_aggregate_completeness_ratio", end) for end in ends]
    for tenant, state in zip(TENANTS, ("busy", "idle")):
        rises = increases(f'gpu_usage_seconds_total{{namespace="{tenant}",state="{state}"}}')
        yield f"{state} hours", 1e-3, [share(rise, CARDS / 2 * WINDOW_S) for rise in rises]
    # A counter is known only at its scrapes, so energy is checked over the whole run, and may be
    # off by a scrape's worth at either end.
    truth = CARDS * joules(ends[0], ends[-1])
    tolerance = CARDS * SCRAPE_INTERVAL_S * (max(WATTS) - min(WATTS)) / truth
    for name in ("gpu_energy_joules:sum_total", "gpu_usage_energy_joules_total"):
        yield name, tolerance, [sum(rise or 0 for rise in increases(name)) / truth]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--peers", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--outage", type=int, default=300, help="seconds that the gateway is down")
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="gpupipe-outage-"))
    server = serve_pages(int(time.time()) // WINDOW_S * WINDOW_S)
    has_passed = True
    with ExitStack() as stack:
        lab = Lab(args, folder, stack)
        ends = disturb(lab, server.server_port)
        for name, tolerance, shares in checks(lab, ends):
            is_right = all(share is not None and abs(share - 1) <= tolerance for share in shares)
            has_passed &= is_right
            values = " ".join("missing" if share is None else f"{share:.4f}" for share in shares)
            print(f"{'ok' if is_right else 'WRONG':5} {name}: {values}")
        span = ends[-1] - ends[0]
        for sender, nodes in (("vmagent", "n[0-9]"), ("Prometheus", "n1[0-9]")):
            query = f'sum(count_over_time(gpu_power_watts{{node=~"{nodes}"}}[{span}s]))'
            stored = (lab.query(query, ends[-1]) or 0) / (CARDS / 2 * span / SCRAPE_INTERVAL_S)
            print(f"      raw samples stored, from {sender}: {stored:.4f}")
    if has_passed:
        shutil.rmtree(folder)
    else:
        print(f"the logs are in {folder}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
