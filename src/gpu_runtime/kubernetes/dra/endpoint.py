"""Keeps the driver's two sockets served. The kubelet finds the one for registration by itself."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import structlog

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common import wire
from gpu_runtime.kubernetes.dra import api
from gpu_runtime.kubernetes.dra.api import registration
from gpu_runtime.kubernetes.dra.names import DRIVER, driver_dir
from gpu_runtime.linux import files

_THREADS = 16
_GRACE_SECONDS = 2
_RETRY_SECONDS = 10
_CURE = "Run as root, with the kubelet's directory in --kubelet-root-dir."


class _Socket:
    def __init__(self, path: str, handler: grpc.GenericRpcHandler) -> None:
        self.path, self._handler = path, handler
        # Its own, since the kubelet gives GetInfo one second, however many prepares are waiting.
        self._pool = ThreadPoolExecutor(_THREADS, "grpc")
        self._server: grpc.Server | None = None
        self._stamp: object = None

    def is_served(self) -> bool:
        return self._server is not None and files.stamp(self.path) == self._stamp

    def serve(self) -> None:
        self.close()
        try:
            os.makedirs(os.path.dirname(self.path), 0o750, exist_ok=True)
            self._server = wire.serve(self.path, self._handler, self._pool)
        except (OSError, RuntimeError) as error:
            raise Refusal(f"cannot serve {self.path}: {reason(error)}. {_CURE}") from None
        self._stamp = files.stamp(self.path)

    def close(self) -> None:
        if self._server:
            if self.is_served():
                files.discard(self.path)
            self._server.stop(_GRACE_SECONDS).wait()
            self._server = None


class Endpoint:
    def __init__(self, root: str, service: grpc.GenericRpcHandler, on_registered: Callable[[], None]) -> None:
        self._unregistered = (
            f"the kubelet has not registered the driver. Check that its --root-dir is {root}."
        )
        self.problem = self._unregistered
        self.registrations = 0
        self._on_registered = on_registered
        self._retry_at = float("inf")
        _hold_alone(driver_dir(root))
        methods = {
            "GetInfo": wire.unary(self._info, registration.InfoRequest),
            "NotifyRegistrationStatus": wire.unary(self._notified, registration.RegistrationStatus),
        }
        self._service = _Socket(os.path.join(driver_dir(root), "dra.sock"), service)
        self._registrar = _Socket(
            os.path.join(root, "plugins_registry", f"{DRIVER}-reg.sock"),
            grpc.method_handlers_generic_handler(api.REGISTRATION, methods),
        )

    def tend(self) -> None:
        if self._service.is_served() and self._registrar.is_served() and time.monotonic() < self._retry_at:
            return
        self._registrar.close()
        self.problem, self._retry_at = self.problem or self._unregistered, float("inf")
        if not self._service.is_served():
            self._service.serve()
        self._registrar.serve()

    def close(self) -> None:
        self._registrar.close()
        self._service.close()

    def _info(self, *_: Any) -> Any:
        return registration.PluginInfo(
            type="DRAPlugin", name=DRIVER, endpoint=self._service.path, supported_versions=[api.VERSION]
        )

    def _notified(self, status: Any, _: grpc.ServicerContext) -> Any:
        if status.plugin_registered:
            self.problem, self._retry_at = "", float("inf")
            self.registrations += 1
            structlog.get_logger().info("registered", driver=DRIVER, socket=self._service.path)
            self._on_registered()
        else:
            self.problem = (
                f"the kubelet did not register the driver: {status.error}. It has to be 1.34 or later."
            )
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            structlog.get_logger().warning("warning", message=self.problem)
        return registration.RegistrationStatusResponse()


def _hold_alone(directory: str) -> None:
    """Until the process ends."""
    try:
        os.makedirs(directory, 0o750, exist_ok=True)
        fcntl.flock(os.open(directory, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refusal(f"another gpu-dra-driver is serving {directory}. Stop one of the two.") from None
    except OSError as error:
        raise Refusal(f"cannot use {reason(error)}. {_CURE}") from None
