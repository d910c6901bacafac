"""The node-side plugin of a fake DRA driver named gpu.nvidia.com. Its devices are in dra.yaml."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc

from wire import Message, field

DRIVER = "gpu.nvidia.com"
SOCKET = f"/var/lib/kubelet/plugins_registry/{DRIVER}.sock"
INFO = field(1, "DRAPlugin") + field(2, DRIVER) + field(3, SOCKET) + field(4, "v1.DRAPlugin")


def prepared_devices(claim: Message) -> bytes:
    """Encodes the devices that the scheduler allocated to the claim, as prepared."""
    namespace, uid, name = claim.string(1), claim.string(2), claim.string(3)
    found = subprocess.check_output(
        ["kubectl", "get", "resourceclaim", name, "-n", namespace, "-ojson"]
    )
    return b"".join(
        field(
            1,
            field(1, r["request"])
            + field(2, r["pool"])
            + field(3, r["device"])
            + field(4, f"k8s.{DRIVER}/claim={uid}-{r['device']}"),
        )
        for r in json.loads(found)["status"]["allocation"]["devices"]["results"]
    )


def prepare(request: bytes, _: grpc.ServicerContext) -> bytes:
    claims = Message(request).messages(1)
    return b"".join(field(1, field(1, c.string(2)) + field(2, prepared_devices(c))) for c in claims)


def unprepare(request: bytes, _: grpc.ServicerContext) -> bytes:
    return b"".join(
        field(1, field(1, c.string(2)) + field(2, b"")) for c in Message(request).messages(1)
    )


def main() -> None:
    unary = grpc.unary_unary_rpc_method_handler
    services: dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]] = {
        "pluginregistration.Registration": {
            "GetInfo": unary(lambda *_: INFO),
            "NotifyRegistrationStatus": unary(lambda *_: b""),
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": unary(prepare),
            "NodeUnprepareResources": unary(unprepare),
        },
    }
    handlers = [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    server = grpc.server(ThreadPoolExecutor(4), handlers)
    server.add_insecure_port(f"unix:{SOCKET}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
