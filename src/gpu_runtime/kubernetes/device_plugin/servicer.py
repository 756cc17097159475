"""Answers the kubelet's calls for one resource."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import grpc
import structlog

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.kubernetes.common.offered import Listed
from gpu_runtime.kubernetes.common.sockets import unary
from gpu_runtime.kubernetes.device_plugin.allocate import Allocator
from gpu_runtime.kubernetes.device_plugin.prefer import Chooser
from gpu_runtime.kubernetes.device_plugin.resources import DevicesById
from gpu_runtime.rpc import deviceplugin_pb2 as api

PLUGIN_OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)


class Offer(NamedTuple):
    """One resource's devices, with what it takes to choose among them and to give them out."""

    devices: DevicesById
    chooser: Chooser
    allocator: Allocator
    listed: tuple[Listed, ...] = ()


class Servicer:
    """The DevicePlugin service. The main thread updates it, and gRPC's threads answer from it."""

    def __init__(self, resource: str, offer: Offer) -> None:
        self.resource, self.offer = resource, offer
        self.unhealthy: frozenset[str] = frozenset()
        """UUIDs."""
        self.streams = self.streams_opened = 0
        """The ListAndWatch calls that are open, and all that there have been."""
        self.allocations = Counter({"granted": 0, "refused": 0})
        self._listing, self._withdrawn = b"", False
        self._changed = threading.Condition()
        self._log = structlog.get_logger().bind(resource=resource)
        self.methods = {
            "GetDevicePluginOptions": unary(lambda *_: PLUGIN_OPTIONS, api.Empty),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
            "GetPreferredAllocation": unary(self._prefer, api.PreferredAllocationRequest),
            "Allocate": unary(self._allocate, api.AllocateRequest),
            "PreStartContainer": unary(lambda *_: api.Empty(), api.Empty),
        }

    def update(self, offer: Offer, unhealthy: frozenset[str]) -> None:
        """Sends the kubelet the list of devices, if it has changed."""
        if self._listing and offer is self.offer and unhealthy == self.unhealthy:
            return
        listing = api.ListAndWatchResponse()
        for device_id, accelerator in offer.devices.items():
            entry = api.Device(
                ID=device_id, health="Unhealthy" if accelerator.uuid in unhealthy else "Healthy"
            )
            if accelerator.gpu.numa_node is not None:
                entry.topology.nodes.append(api.NUMANode(ID=accelerator.gpu.numa_node))
            listing.devices.append(entry)
        with self._changed:
            self.offer, self.unhealthy, self._listing = offer, unhealthy, listing.SerializeToString()
            self._changed.notify_all()

    def withdraw(self) -> None:
        """Sends an empty list, and ends the streams. Otherwise the kubelet keeps the capacity for minutes."""
        with self._changed:
            self._listing, self._withdrawn = b"", True
            self._changed.notify_all()

    def _list_and_watch(self, _: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        """Yields the encoded list, and again at each change, until either side ends the stream."""

        def ended() -> None:
            with self._changed:
                self.streams -= 1
                self._changed.notify_all()

        with self._changed:
            if self.streams >= limits.DEVICE_LIST_STREAMS:
                # Each holds one of the server's threads, and Allocate must find one free.
                context.abort(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"{self.streams} ListAndWatch calls are open, which is the limit. Close one.",
                )
            if not context.add_callback(ended):
                return
            self.streams += 1
            self.streams_opened += 1
        sent = None
        while True:
            with self._changed:
                while sent == self._listing and not self._withdrawn and context.is_active():
                    self._changed.wait()
                if sent == self._listing:
                    return
                sent = self._listing
            yield sent

    def _prefer(
        self, request: api.PreferredAllocationRequest, _: grpc.ServicerContext
    ) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        for container in request.container_requests:
            try:
                ids = self.offer.chooser.choose(
                    container.available_deviceIDs, container.must_include_deviceIDs, container.allocation_size
                )
            except Exception as error:
                # With no preference the kubelet chooses. With an error it rejects the pod.
                self._log.error("no preference", reason=str(as_refusal(error)))
                ids = []
            response.container_responses.append(api.ContainerPreferredAllocationResponse(deviceIDs=ids))
        return response

    def _allocate(self, request: api.AllocateRequest, context: grpc.ServicerContext) -> api.AllocateResponse:
        response, offer = api.AllocateResponse(), self.offer
        for container in request.container_requests:
            ids = list(container.devices_ids)
            try:
                response.container_responses.append(
                    offer.allocator.allocate(self.resource, offer.devices, ids)
                )
            except Refusal as refusal:
                self.allocations["refused"] += 1
                self._log.warning("refusal", message=str(refusal))
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(refusal))
            self.allocations["granted"] += 1
            self._log.info("allocated", devices=ids)
        return response
