"""A loopback backend that counts what it is sent, and can serve a page to scrape."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import grpc  # type: ignore[import-untyped]

import wire

OTLP_SERVICE = "opentelemetry.proto.collector.metrics.v1.MetricsService"


class Sink:
    """A backend that accepts OTLP/HTTP on /v1/metrics, remote write on other paths, and OTLP/gRPC.

    The first `keep` bodies are stored for checks. A GET is answered with `page(number)`.
    `body_bytes` leaves out headers, and for gRPC is counted after decompression.
    """

    def __init__(
        self, port: int, grpc_port: int, keep: int, page: Callable[[int], bytes] = lambda _: b""
    ) -> None:
        self.samples = self.body_bytes = self.pages = 0
        self.value_sum = 0.0
        self.errors: list[str] = []
        self._keep, self._lock = keep, threading.Lock()
        self._kept: list[tuple[bool, bytes, str]] = []
        sink = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self) -> None:
                with suppress(ConnectionError):  # the peer was stopped
                    super().handle()

            def do_GET(self) -> None:
                body = page(sink.pages)
                sink.pages += 1
                self.reply(200, "text/plain; version=0.0.4", body)

            def do_POST(self) -> None:
                size = int(self.headers.get("Content-Length", 0))
                if len(body := self.rfile.read(size)) < size:
                    raise ConnectionResetError
                try:
                    if "Transfer-Encoding" in self.headers:
                        raise ValueError("chunked requests are not supported")
                    encoding = self.headers.get("Content-Encoding", "")
                    sink._record(self.path == "/v1/metrics", body, encoding)
                except Exception as error:  # noqa: BLE001 - what cannot be decoded fails the run
                    sink.errors.append(repr(error))
                    self.reply(400, "text/plain", b"")
                else:
                    self.reply(200, "application/x-protobuf", b"")

            def reply(self, status: int, content_type: str, body: bytes) -> None:
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: Any) -> None:
                pass

        def export(body: bytes, _context: Any) -> bytes:
            self._record(True, body, "")
            return b""

        self._http = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        self._grpc = grpc.server(
            ThreadPoolExecutor(2),
            [grpc.method_handlers_generic_handler(OTLP_SERVICE, methods)],
            options=[("grpc.max_receive_message_length", 64 << 20), ("grpc.so_reuseport", 0)],
        )
        self._grpc.add_insecure_port(f"127.0.0.1:{grpc_port}")

    def _record(self, otlp: bool, body: bytes, encoding: str) -> None:
        plain = wire.decompress(body, encoding)
        tally = wire.tally_otlp(plain) if otlp else wire.tally_remote_write(plain)
        with self._lock:
            if len(self._kept) < self._keep:
                self._kept.append((otlp, body, encoding))
            self.body_bytes += len(body)
            self.value_sum += tally.value_sum
            self.samples += tally.samples

    def bodies(self) -> Iterator[bytes]:
        """The kept bodies, decompressed."""
        return (wire.decompress(body, encoding) for _, body, encoding in self._kept)

    def decoded(self) -> Iterator[wire.Sample]:
        """The samples of the kept bodies."""
        for otlp, body, encoding in self._kept:
            decode = wire.decode_otlp if otlp else wire.decode_remote_write
            yield from decode(wire.decompress(body, encoding))

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()
