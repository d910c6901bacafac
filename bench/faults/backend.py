"""The backend that the program under test sends to."""

from __future__ import annotations

import contextlib
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from stream import HOST, Point, decode_otlp, decode_rw, snappy_decode


class Sink:
    """A backend that records what it accepts, in order of arrival, and misbehaves on request."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.status = 200  # 0 means: read the request and never answer
        self.retry_after = 0
        self.max_samples = 0  # above this many samples a request gets 413
        self.points: list[Point] = []
        self.seen: set[Point] = set()
        # The arrival times of every attempt at a request, keyed by the request's first sample.
        self.attempts: dict[Point, list[float]] = {}
        self.rejected = 0
        self.bad_bodies = 0
        self.last_new = 0.0
        self.lock = threading.Lock()
        self.server: ThreadingHTTPServer | None = None

    def receive(self, body: bytes, encoding: str, remote_write: bool) -> int:
        """Decodes and records one request, and returns the HTTP status to answer with."""
        with self.lock:
            try:
                if encoding == "snappy":
                    body = snappy_decode(body)
                elif encoding == "gzip":
                    body = zlib.decompress(body, 31)
                elif encoding not in ("", "identity"):
                    return 415
                points = list((decode_rw if remote_write else decode_otlp)(body))
            except (ValueError, LookupError, TypeError, AttributeError, struct.error, zlib.error):
                self.bad_bodies += 1
                return 400
            if points:
                self.attempts.setdefault(points[0], []).append(time.monotonic())
            status = 413 if 0 < self.max_samples < len(points) else self.status
            if status != 200:
                self.rejected += 1
                return status
            self.points += points
            if not self.seen.issuperset(points):
                self.seen.update(points)
                self.last_new = time.monotonic()
            return 200

    def start(self) -> None:
        sink = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def body(self) -> bytes:
                if "Content-Length" in self.headers:
                    return self.rfile.read(int(self.headers["Content-Length"]))
                parts = []
                while size := int(self.rfile.readline() or b"0", 16):
                    parts.append(self.rfile.read(size + 2)[:-2])
                self.rfile.readline()
                return b"".join(parts)

            def do_POST(self) -> None:
                encoding = self.headers.get("Content-Encoding", "")
                remote_write = "X-Prometheus-Remote-Write-Version" in self.headers
                with contextlib.suppress(OSError):
                    status = sink.receive(self.body(), encoding, remote_write)
                    if status == 0:
                        self.rfile.read()  # until the sender gives up
                        self.close_connection = True
                        return
                    self.send_response(status)
                    if status != 200 and sink.retry_after:
                        self.send_header("Retry-After", str(sink.retry_after))
                    self.send_header("Content-Type", "application/x-protobuf")
                    self.send_header("Content-Length", "0")
                    self.end_headers()

            def log_message(self, format: str, *args: Any) -> None:
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, request: Any, client_address: Any) -> None:
                pass  # senders are killed mid-request on purpose

        self.server = Server((HOST, self.port), Handler)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def stop(self) -> None:
        if self.server:
            self.server.shutdown()
            self.server.server_close()
