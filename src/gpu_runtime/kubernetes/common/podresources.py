"""Asks the kubelet which devices each running container was allocated."""

from __future__ import annotations

import os
from typing import NamedTuple

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.dra import names
from gpu_runtime.kubernetes.dra.state import Store
from gpu_runtime.request import protobuf as wire
from gpu_runtime.request.allocation import uuid_of

_LIST = "/v1.PodResourcesLister/List"
_SECONDS = 5


class Resources(NamedTuple):
    uuids: frozenset[str]
    """In lower case, with replicas and claims resolved."""
    unresolved: bool
    """A claim has a GPU or MIG device of which our DRA driver has no record."""

    def allocated(self, uuid: str) -> bool | None:
        if uuid.lower() in self.uuids:
            return True
        return None if self.unresolved else False


def _list_pods(kubelet_root_dir: str) -> list[bytes]:
    socket = os.path.join(kubelet_root_dir, "pod-resources/kubelet.sock")
    try:
        import grpc
    except ImportError:
        raise Refusal(
            "asking the kubelet needs grpcio. Install the extra: pip install '.[kubernetes]'."
        ) from None
    options = [("grpc.default_authority", "localhost"), ("grpc.max_receive_message_length", 1 << 24)]
    try:
        with grpc.insecure_channel(f"unix:{socket}", options) as channel:
            answer = channel.unary_unary(_LIST, bytes, bytes)(b"", timeout=_SECONDS)
    except grpc.RpcError:
        raise Refusal(
            f"the kubelet does not answer at {socket}. Run as root, and check kubernetes.root-dir."
        ) from None
    return list(wire.parts(answer, 1))


def plugin_allocations(kubelet_root_dir: str) -> dict[str, set[str]]:
    """The UUIDs that device plugins gave each pod, in lower case, by NAMESPACE/NAME."""
    return {
        f"{wire.text(pod, 2)}/{wire.text(pod, 1)}": {
            uuid.lower() for container in wire.parts(pod, 3) for uuid in _from_plugins(container)
        }
        for pod in _list_pods(kubelet_root_dir)
    }


def list_resources(kubelet_root_dir: str) -> dict[tuple[str, str, str], Resources]:
    """By namespace, pod and container. Ordinary init containers are not among them."""
    pods = _list_pods(kubelet_root_dir)
    prepared = {
        names.cdi_id(record.claim.uid, device): uuid
        for record in Store(kubelet_root_dir).read_all()
        for device, uuid in record.uuids.items()
    }
    found = {}
    for pod in pods:
        for container in wire.parts(pod, 3):
            claimed = _claimed(container, prepared)
            uuids = frozenset(uuid.lower() for uuid in (*_from_plugins(container), *claimed) if uuid)
            found[wire.text(pod, 2), wire.text(pod, 1), wire.text(container, 1)] = Resources(
                uuids, None in claimed
            )
    return found


def _from_plugins(container: bytes) -> list[str]:
    ids = (each.decode() for devices in wire.parts(container, 2) for each in wire.parts(devices, 2))
    return list(filter(None, map(uuid_of, ids)))


def _claimed(container: bytes, prepared: dict[str, str]) -> list[str | None]:
    """By CDI name, which unlike the device's holds the claim's UID. Other drivers' devices are no GPUs."""
    return [
        prepared.get(name)
        for claim in wire.parts(container, 5)
        for device in wire.parts(claim, 4)
        for name in [wire.text(each, 1) for each in wire.parts(device, 1)] or [""]
        if wire.text(device, 2) == names.DRIVER or name.startswith(f"{names.CDI_KIND}=")
    ]
