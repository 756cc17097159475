"""Keeps one resource's socket served, and registered with whichever kubelet is running."""

from __future__ import annotations

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import structlog

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common import wire
from gpu_runtime.kubernetes.device_plugin import api
from gpu_runtime.kubernetes.device_plugin.servicer import OPTIONS, Servicer
from gpu_runtime.linux import files

# Each stream holds one for as long as it is open.
_THREADS = 16
_REGISTER_SECONDS = 10
_RETRY_SECONDS = 1
_FIRST_CALL_SECONDS = 10


class Endpoint:
    def __init__(self, servicer: Servicer, directory: str, kubelet: str) -> None:
        self.servicer, self._kubelet = servicer, kubelet
        self.path = os.path.join(directory, f"nvidia-{servicer.resource.partition('/')[2]}.sock")
        self.problem = f"{servicer.resource} is not registered yet."
        self.registrations = 0
        self._server: grpc.Server | None = None
        self._pool = ThreadPoolExecutor(_THREADS, "grpc")
        self._socket: object = None
        self._tried: object = None
        self._registered = False
        self._streams_before = 0
        self._retry_at = 0.0

    def tend(self) -> None:
        try:
            self._tend()
        except Refusal as refusal:
            self.problem = str(refusal)

    def _tend(self) -> None:
        kubelet = files.stamp(self._kubelet)
        if self._server and files.stamp(self.path) != self._socket and _is_served(self.path):
            # Taking it back would have two plugins take turns for ever.
            raise Refusal(f"another device plugin has taken over {self.path}. Stop one of the two.")
        replaced = self._registered and kubelet not in (None, self._tried)
        if not self._server or files.stamp(self.path) != self._socket or replaced:
            self._serve()
        if not self._kubelet:
            self.problem = ""
            return
        if kubelet is None:
            raise Refusal(
                f"the kubelet's socket {self._kubelet} is not there. Start the kubelet, or correct --plugin-dir."
            )
        if self._registered and self.servicer.streams:
            self.problem, self._retry_at = "", time.monotonic() + _RETRY_SECONDS
            return
        if self._registered and self.servicer.streams_opened > self._streams_before:
            self.problem = f"the kubelet has stopped listening to {self.servicer.resource}."
            self._registered, self._retry_at = False, time.monotonic() + _RETRY_SECONDS
        # The kubelet never dials again by itself.
        if kubelet != self._tried or time.monotonic() >= self._retry_at:
            self._tried = kubelet
            self._register()

    def _serve(self) -> None:
        # When an old stream ends, the kubelet drops whoever then holds its name. So it has to end first.
        self._stop(None)
        self._registered, self._tried = False, None
        try:
            server = wire.serve(self.path, self.servicer.handler(), self._pool)
        except (OSError, RuntimeError) as error:
            raise Refusal(
                f"cannot serve {self.path}: {reason(error)}. Run as root, with the kubelet's directory in "
                "--plugin-dir."
            ) from None
        self._server, self._socket = server, files.stamp(self.path)

    def _register(self) -> None:
        resource = self.servicer.resource
        request = api.messages.RegisterRequest(
            version=api.VERSION, endpoint=os.path.basename(self.path), resource_name=resource, options=OPTIONS
        )
        self._registered, self._streams_before = False, self.servicer.streams_opened
        try:
            with wire.dial(self._kubelet) as channel:
                channel.unary_unary(api.REGISTER)(request.SerializeToString(), timeout=_REGISTER_SECONDS)
        except grpc.RpcError as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            raise Refusal(
                f"the kubelet at {self._kubelet} did not register {resource}: {error.details()}. See its log."
            ) from None
        self._registered, self._retry_at = True, time.monotonic() + _FIRST_CALL_SECONDS
        self.registrations += 1
        self.problem = ""
        structlog.get_logger().info("registered", resource=resource, socket=self.path)

    def close(self, *, for_good: bool) -> None:
        """A plugin that only restarts leaves the capacity standing."""
        if for_good:
            self.servicer.withdraw()
        self._stop(1 if for_good else None)
        self._pool.shutdown(wait=False)

    def _stop(self, grace: float | None) -> None:
        if self._server:
            self._server.stop(grace).wait()
            if files.stamp(self.path) == self._socket:
                files.discard(self.path)
            self._server = None


def _is_served(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(1)
        return client.connect_ex(path) == 0
