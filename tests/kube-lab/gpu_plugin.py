"""A kubelet device plugin that advertises the made-up devices listed in a file."""

import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc

from wire import Message, field

SOCKETS = Path("/var/lib/kubelet/device-plugins")
LINE = re.compile(r"(\S+/\S+)\s+(\S+)(?:\s+replicas=(\d+))?(?:\s+numa=(\d+))?(\s+unhealthy)?")


@dataclass(frozen=True)
class Device:
    id: str
    numa: int | None
    healthy: bool

    def encode(self) -> bytes:
        topology = b"" if self.numa is None else field(3, field(1, field(1, self.numa)))
        return field(1, self.id) + field(2, "Healthy" if self.healthy else "Unhealthy") + topology


def read_devices(path: Path) -> dict[str, list[Device]]:
    resources: dict[str, list[Device]] = {}
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (match := LINE.fullmatch(line)):
            raise ValueError(
                f"{path}:{number}: expected RESOURCE ID [replicas=N] [numa=N] [unhealthy]"
            )
        resource, base, replicas, numa, unhealthy = match.groups()
        ids = [f"{base}::{n}" for n in range(int(replicas))] if replicas else [base]
        resources.setdefault(resource, []).extend(
            Device(device_id, int(numa) if numa else None, not unhealthy) for device_id in ids
        )
    return resources


def allocate(request: bytes, _: grpc.ServicerContext) -> bytes:
    """Tell each container its devices through the variable that NVIDIA's runtime reads."""
    reply = b""
    for container in Message(request).messages(1):
        ids = ",".join(sorted({device_id.partition("::")[0] for device_id in container.strings(1)}))
        reply += field(1, field(1, field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, ids)))
    return reply


def serve(resource: str, socket: Path, current: dict[str, list[Device]]) -> grpc.Server:
    def list_and_watch(_: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        sent = None
        while context.is_active():
            if (devices := current.get(resource, [])) != sent:
                yield b"".join(field(1, device.encode()) for device in devices)
                sent = devices
            time.sleep(0.2)

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


def register(resource: str, socket: Path) -> None:
    with grpc.insecure_channel(f"unix:{SOCKETS}/kubelet.sock") as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        call = channel.unary_unary("/v1beta1.Registration/Register")
        call(field(1, "v1beta1") + field(2, socket.name) + field(3, resource), timeout=5)


def run(path: Path) -> None:
    current: dict[str, list[Device]] = {}
    servers: dict[str, grpc.Server] = {}
    registered: set[str] = set()
    while True:
        time.sleep(0.5)
        try:
            current.update({resource: [] for resource in current} | read_devices(path))
        except (OSError, ValueError) as error:
            print(error, file=sys.stderr)
        for resource in current if (SOCKETS / "kubelet.sock").exists() else ():
            socket = SOCKETS / f"{resource.replace('/', '_')}.sock"
            # A starting kubelet deletes every plugin's socket, so a missing socket means that the
            # plugin must register again.
            if resource not in servers or not socket.exists():
                if resource in servers:
                    servers[resource].stop(None).wait()
                servers[resource] = serve(resource, socket, current)
                registered.discard(resource)
            if resource not in registered:
                try:
                    register(resource, socket)
                    registered.add(resource)
                except grpc.RpcError as error:
                    print(f"{resource}: {error.details()}", file=sys.stderr)


if __name__ == "__main__":
    if sys.argv[1] == "--check":
        try:
            print(*read_devices(Path(sys.argv[2])))
        except (OSError, ValueError) as problem:
            sys.exit(f"kube-lab: {problem}")
    else:
        run(Path(sys.argv[1]))
