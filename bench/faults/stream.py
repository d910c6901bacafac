"""Encodes and decodes the numbered test stream, in remote write and OTLP.

The codecs are written by hand, so that they share no library with the programs under test.
"""

from __future__ import annotations

import contextlib
import http.client
import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

HOST = "127.0.0.1"
METRIC = "fault_seq"
SERIES = 100
PERIOD_S = 0.05
MIB = 1 << 20

Point = tuple[str, str, int, float]  # metric name, "series" label, time in ms, value


def varint(n: int) -> bytes:
    out = bytearray()
    while n > 127:
        out.append(n & 127 | 128)
        n >>= 7
    out.append(n)
    return bytes(out)


def read_varint(buf: bytes, pos: int) -> tuple[int, int]:
    n = 0
    for shift in range(0, 70, 7):
        byte = buf[pos]
        pos += 1
        n |= (byte & 127) << shift
        if byte < 128:
            return n, pos
    raise ValueError("varint too long")


def nested(number: int, payload: bytes) -> bytes:
    """Encodes a length-delimited protobuf field."""
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def fields(buf: bytes) -> Iterator[tuple[int, Any]]:
    """Yield (field number, value): an int for a varint, bytes for the other wire types."""
    pos = 0
    while pos < len(buf):
        key, pos = read_varint(buf, pos)
        if key & 7 == 0:
            value, pos = read_varint(buf, pos)
            yield key >> 3, value
            continue
        if key & 7 == 2:
            size, pos = read_varint(buf, pos)
        else:
            size = {1: 8, 5: 4}[key & 7]
        if pos + size > len(buf):
            raise ValueError("field runs past the end")
        yield key >> 3, buf[pos : pos + size]
        pos += size


def field_values(buf: bytes, number: int) -> list[Any]:
    """Returns every value of one field of a protobuf message."""
    return [value for n, value in fields(buf) if n == number]


def snappy_literal(data: bytes) -> bytes:
    return b"\xfc" + struct.pack("<I", len(data) - 1) + data if data else b""


def snappy_store(data: bytes) -> bytes:
    """Wraps `data` in a valid snappy block without compressing it."""
    return varint(len(data)) + snappy_literal(data)


def snappy_repeat(head: bytes, pair: bytes, size: int) -> bytes:
    """A snappy block for `head` followed by `size` bytes (a multiple of 64) of `pair` repeated."""
    copies = b"\xfe\x02\x00" * (size // 64 - 1)
    return varint(len(head) + size) + snappy_literal(head + pair * 32) + copies


def snappy_decode(buf: bytes) -> bytes:
    want, pos = read_varint(buf, 0)
    out = bytearray()
    while pos < len(buf):
        tag = buf[pos]
        pos += 1
        kind, size = tag & 3, (tag >> 2) + 1
        if kind == 0:
            if size > 60:
                width = size - 60
                size = int.from_bytes(buf[pos : pos + width], "little") + 1
                pos += width
            out += buf[pos : pos + size]
            pos += size
            continue
        if kind == 1:
            size, back = (tag >> 2 & 7) + 4, tag >> 5 << 8 | buf[pos]
            pos += 1
        else:
            width = 2 if kind == 2 else 4
            back = int.from_bytes(buf[pos : pos + width], "little")
            pos += width
        if not 0 < back <= len(out):
            raise ValueError("bad snappy offset")
        start = len(out) - back
        out += out[start : start + size] if size <= back else (out[start:] * size)[:size]
    if len(out) != want:
        raise ValueError("bad snappy length")
    return bytes(out)


def gzip_repeat(head: bytes, pair: bytes, size: int) -> bytes:
    """A gzip stream for `head` followed by `size` bytes (whole MiB) of `pair` repeated."""
    packer = zlib.compressobj(6, wbits=31)
    chunk = pair * (MIB // 2)
    parts = [packer.compress(head), *(packer.compress(chunk) for _ in range(size // MIB))]
    return b"".join(parts) + packer.flush()


@lru_cache(maxsize=SERIES)
def encode_labels(proto: str, series: int, pad: bytes) -> bytes:
    labels = ([(b"pad", pad)] if pad else []) + [(b"series", b"%d" % series)]
    if proto == "rw":
        labels.insert(0, (b"__name__", METRIC.encode()))
        return b"".join(nested(1, nested(1, k) + nested(2, v)) for k, v in labels)
    return b"".join(nested(7, nested(1, k) + nested(2, nested(1, v))) for k, v in labels)


def encode(proto: str, seq: int, ms: int, pads: list[bytes]) -> bytes:
    """Encodes an uncompressed request with one series per pad, each with the value `seq`."""
    value = struct.pack("<d", seq)
    if proto == "rw":
        sample = nested(2, b"\x09" + value + b"\x10" + varint(ms))
    else:
        sample = b"\x19" + struct.pack("<Q", ms * 10**6) + b"\x21" + value
    body = b"".join(nested(1, encode_labels(proto, i, pad) + sample) for i, pad in enumerate(pads))
    if proto == "rw":
        return body
    return nested(1, nested(2, nested(2, nested(1, METRIC.encode()) + nested(5, body))))


def decode_rw(buf: bytes) -> Iterator[Point]:
    for series in field_values(buf, 1):
        pairs = (dict(fields(label)) for label in field_values(series, 1))
        labels = {pair.get(1, b""): pair.get(2, b"") for pair in pairs}
        name, ident = (labels.get(k, b"").decode("latin-1") for k in (b"__name__", b"series"))
        for raw in field_values(series, 2):
            sample = dict(fields(raw))
            yield name, ident, sample.get(2, 0), struct.unpack("<d", sample.get(1, bytes(8)))[0]


def decode_otlp(buf: bytes) -> Iterator[Point]:
    for raw in (
        m for r in field_values(buf, 1) for s in field_values(r, 2) for m in field_values(s, 2)
    ):
        metric = dict(fields(raw))
        name = metric.get(1, b"").decode("latin-1")
        for raw_point in field_values(metric.get(5) or metric.get(7) or b"", 1):
            point = dict(fields(raw_point))
            pairs = (dict(fields(attr)) for attr in field_values(raw_point, 7))
            attrs = {pair.get(1): pair.get(2, b"") for pair in pairs}
            ident = dict(fields(attrs.get(b"series", b""))).get(1, b"").decode("latin-1")
            layout, number = ("<q", 6) if 6 in point else ("<d", 4)
            value = float(struct.unpack(layout, point.get(number, bytes(8)))[0])
            yield name, ident, struct.unpack("<Q", point[3])[0] // 10**6, value


def post(port: int, path: str, proto: str, body: bytes, gzip: bool = False) -> int:
    """Send one request; return the status, or 0 when no answer came."""
    headers = {"Content-Type": "application/x-protobuf", "User-Agent": "faults/1"}
    if proto == "rw":
        headers |= {"Content-Encoding": "snappy", "X-Prometheus-Remote-Write-Version": "0.1.0"}
    elif gzip:
        headers["Content-Encoding"] = "gzip"
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=30)) as conn:
        try:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                conn.request("POST", path, body, headers)  # an early refusal may cut this short
            return conn.getresponse().status
        except (OSError, http.client.HTTPException):
            return 0
