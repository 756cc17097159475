"""The stream on which a DRA driver tells the kubelet its devices' health, which then shows in each pod's status."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping

import grpc

from gpu_runtime.base import limits
from gpu_runtime.kubernetes.common.sockets import Methods
from gpu_runtime.rpc import drahealth_pb2 as api

SERVICE = f"{api.DESCRIPTOR.package}.DRAResourceHealth"
# After 30 seconds without word of a device, the kubelet calls it unknown (pkg/kubelet/cm/dra/healthinfo.go).
_REPEAT_SECONDS = 10
_STATUSES = {True: api.HEALTHY, False: api.UNHEALTHY, None: api.UNKNOWN}


class HealthServicer:
    """The main thread updates it, and gRPC's threads answer from it."""

    def __init__(self, pool: str) -> None:
        self.methods: Methods = {"NodeWatchResources": grpc.unary_stream_rpc_method_handler(self._watch)}
        self._pool = pool
        self._health: Mapping[str, bool | None] = {}
        self._changed = threading.Condition()
        self._streams = threading.Semaphore(limits.DEVICE_LIST_STREAMS)

    def update(self, health: Mapping[str, bool | None]) -> None:
        """Takes whether each device is healthy, by its name. None is for one that is not being watched."""
        with self._changed:
            if health != self._health:
                self._health = health
                self._changed.notify_all()

    def _watch(self, _: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        """Yields all the devices at each change, and again before the kubelet would forget them."""

        def ended() -> None:
            self._streams.release()
            with self._changed:
                self._changed.notify_all()

        if not self._streams.acquire(blocking=False):
            # Each holds one of the server's threads, and a prepare must find one free.
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Too many health streams are open. Close one.")
        if not context.add_callback(ended):
            ended()
        while context.is_active():
            sent = self._health
            yield self._encode(sent)
            with self._changed:
                if self._health is sent and context.is_active():
                    self._changed.wait(_REPEAT_SECONDS)

    def _encode(self, health: Mapping[str, bool | None]) -> bytes:
        response = api.NodeWatchResourcesResponse()
        for name, is_healthy in health.items():
            device = api.DeviceIdentifier(pool_name=self._pool, device_name=name)
            response.devices.add(
                device=device, health=_STATUSES[is_healthy], last_updated_time=int(time.time())
            )
        return response.SerializeToString()
