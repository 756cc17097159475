"""Asks the kubelet which devices each running container was allocated."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.claims import ClaimStore
from gpu_runtime.kubernetes.common.names import GPU_DRA
from gpu_runtime.request.allocation import uuid_of

if TYPE_CHECKING:
    from gpu_runtime.rpc.podresources_pb2 import ContainerResources, PodResources

_LIST = "/v1.PodResourcesLister/List"
_SECONDS = 5


class Resources(NamedTuple):
    """The GPUs and MIG devices of one container."""

    uuids: frozenset[str]
    """In lower case, with replicas and claims resolved."""
    unresolved: bool
    """A claim has a GPU or MIG device of which our DRA driver has no record."""

    def allocated(self, uuid: str) -> bool | None:
        """Says whether the container was allocated that device, or gives None if that cannot be told."""
        if uuid.lower() in self.uuids:
            return True
        return None if self.unresolved else False


class NoGrpc(Refusal):
    """The kubelet cannot be asked from this installation, as from the .deb or the .rpm."""


def _list_pods(kubelet_root_dir: str) -> Sequence[PodResources]:
    socket = os.path.join(kubelet_root_dir, "pod-resources/kubelet.sock")
    try:
        import grpc

        from gpu_runtime.rpc import client
        from gpu_runtime.rpc.podresources_pb2 import ListPodResourcesRequest, ListPodResourcesResponse
    except ImportError as error:
        raise NoGrpc(
            "asking the kubelet needs grpcio and protobuf",
            cure="Install the extra: pip install '.[kubernetes]'.",
            code="kubernetes.missing-module",
        ) from error
    try:
        answer = client.call(socket, _LIST, ListPodResourcesRequest(), ListPodResourcesResponse, _SECONDS)
    except grpc.RpcError as error:
        unreachable = error.code() == grpc.StatusCode.UNAVAILABLE
        raise Refusal(
            f"the kubelet does not answer at {socket} ({client.status_text(error)})",
            cure="Run as root, and check kubernetes.root-dir." if unreachable else "See the kubelet's log.",
            code="kubernetes.no-pod-resources",
        ) from error
    return answer.pod_resources


def plugin_allocations(kubelet_root_dir: str) -> dict[str, set[str]]:
    """Gives the UUIDs that device plugins gave each pod, in lower case, by NAMESPACE/NAME."""
    return {
        f"{pod.namespace}/{pod.name}": {
            uuid.lower() for container in pod.containers for uuid in _from_plugins(container)
        }
        for pod in _list_pods(kubelet_root_dir)
    }


def list_resources(kubelet_root_dir: str) -> dict[tuple[str, str, str], Resources]:
    """Gives what each container has, by namespace, pod and container. The kubelet omits ordinary init containers."""
    pods = _list_pods(kubelet_root_dir)
    prepared = {
        GPU_DRA.cdi_id(record.claim.uid, device): uuid
        for record in ClaimStore(GPU_DRA, kubelet_root_dir).read_all()
        for device, uuid in record.uuids.items()
    }
    found = {}
    for pod in pods:
        for container in pod.containers:
            claimed = [prepared.get(cdi_id) for cdi_id in _from_claims(container)]
            uuids = frozenset(uuid.lower() for uuid in (*_from_plugins(container), *claimed) if uuid)
            found[pod.namespace, pod.name, container.name] = Resources(uuids, None in claimed)
    return found


def _from_plugins(container: ContainerResources) -> list[str]:
    """Lists the UUIDs among the container's ids from device plugins."""
    ids = (device_id for devices in container.devices for device_id in devices.device_ids)
    return list(filter(None, map(uuid_of, ids)))


def _from_claims(container: ContainerResources) -> list[str]:
    """Lists the CDI names of its claims' GPUs, with "" for one that has none. Only that name has the claim's UID."""
    return [
        cdi_id
        for claim in container.dynamic_resources
        for device in claim.claim_resources
        for cdi_id in [cdi_device.name for cdi_device in device.cdi_devices] or [""]
        if device.driver_name == GPU_DRA.driver or cdi_id.startswith(f"{GPU_DRA.cdi_kind}=")
    ]
