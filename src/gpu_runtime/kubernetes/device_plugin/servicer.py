"""Answers the kubelet's calls for one resource."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc
import structlog

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common.wire import unary
from gpu_runtime.kubernetes.device_plugin import api
from gpu_runtime.kubernetes.device_plugin.allocate import Terms, allocate
from gpu_runtime.kubernetes.device_plugin.api import messages
from gpu_runtime.kubernetes.device_plugin.prefer import Chooser
from gpu_runtime.kubernetes.device_plugin.resources import Devices

OPTIONS = messages.DevicePluginOptions(get_preferred_allocation_available=True)


class Offer(NamedTuple):
    devices: Devices
    chooser: Chooser
    terms: Terms


class Servicer:
    def __init__(self, resource: str, offer: Offer) -> None:
        self.resource, self.offer = resource, offer
        self.unhealthy: frozenset[str] = frozenset()
        """UUIDs."""
        self.streams = self.streams_opened = 0
        self.allocations = Counter({"granted": 0, "refused": 0})
        self._listing, self._withdrawn = b"", False
        self._changed = threading.Condition()
        self._log = structlog.get_logger().bind(resource=resource)

    def update(self, offer: Offer, unhealthy: frozenset[str]) -> None:
        if self._listing and offer is self.offer and unhealthy == self.unhealthy:
            return
        listing = messages.ListAndWatchResponse()
        for id_, grant in offer.devices.items():
            entry = listing.devices.add(ID=id_, health="Unhealthy" if grant.uuid in unhealthy else "Healthy")
            if grant.gpu.numa_node is not None:
                entry.topology.nodes.add(ID=grant.gpu.numa_node)
        with self._changed:
            self.offer, self.unhealthy, self._listing = offer, unhealthy, listing.SerializeToString()
            self._changed.notify_all()

    def withdraw(self) -> None:
        """Sends an empty list, and ends the streams. Otherwise the kubelet keeps the capacity for minutes."""
        with self._changed:
            self._listing, self._withdrawn = b"", True
            self._changed.notify_all()

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "GetDevicePluginOptions": unary(lambda *_: OPTIONS, messages.Empty),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
            "GetPreferredAllocation": unary(self._prefer, messages.PreferredAllocationRequest),
            "Allocate": unary(self._allocate, messages.AllocateRequest),
            "PreStartContainer": unary(lambda *_: messages.Empty(), messages.Empty),
        }
        return grpc.method_handlers_generic_handler(api.SERVICE, methods)

    def _list_and_watch(self, _: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        def ended() -> None:
            with self._changed:
                self.streams -= 1
                self._changed.notify_all()

        with self._changed:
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

    def _prefer(self, request: Any, _: grpc.ServicerContext) -> Any:
        response = messages.PreferredAllocationResponse()
        for each in request.container_requests:
            try:
                ids = self.offer.chooser.choose(
                    each.available_deviceIDs, each.must_include_deviceIDs, each.allocation_size
                )
            except Exception as error:
                # With no preference the kubelet chooses. With an error it rejects the pod.
                self._log.error("no preference", reason=reason(error))
                ids = []
            response.container_responses.add(deviceIDs=ids)
        return response

    def _allocate(self, request: Any, context: grpc.ServicerContext) -> Any:
        response, offer = messages.AllocateResponse(), self.offer
        for each in request.container_requests:
            ids = list(each.devices_ids)
            try:
                allocate(response.container_responses.add(), self.resource, offer.devices, ids, offer.terms)
            except Refusal as refusal:
                self.allocations["refused"] += 1
                self._log.warning("refusal", message=str(refusal))
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(refusal))
            self.allocations["granted"] += 1
            self._log.info("allocated", devices=ids)
        return response
