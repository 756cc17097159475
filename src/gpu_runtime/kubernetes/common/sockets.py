"""Serves a gRPC service on a Unix socket in the kubelet's directories, where it can be deleted at any time."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.linux import files

Request = TypeVar("Request", bound=Message)
Methods = Mapping[str, Any]
"""gRPC's handlers, by the method's name."""

# Each stream holds one for as long as it is open.
_THREADS = 16


def unary(method: Callable[[Request, grpc.ServicerContext], Message], request: type[Request]) -> Any:
    """Makes the handler of a method that takes one message and gives one."""
    return grpc.unary_unary_rpc_method_handler(
        method, request.FromString, lambda response: response.SerializeToString()
    )


class ServedSocket:
    """One socket and its server. Its owner asks `is_served` in each round, and calls `serve` if it is not."""

    def __init__(
        self, path: str, service: str, methods: Methods, cure: str, *, make_dir: bool = False
    ) -> None:
        """`cure` is for when the socket cannot be made."""
        self.path, self._cure, self._make_dir = path, cure, make_dir
        self._handler = grpc.method_handlers_generic_handler(service, dict(methods))
        # A pool of its own, since the kubelet gives GetInfo one second, however many prepares are waiting.
        self._pool = ThreadPoolExecutor(_THREADS, "grpc")
        self._server: grpc.Server | None = None
        self._stamp: object = None

    def is_served(self) -> bool:
        """Whether the file at `path` is the socket that we made."""
        return self._server is not None and files.stamp(self.path) == self._stamp

    def is_taken_over(self) -> bool:
        """Whether another process listens where we did."""
        if self._server is None or self.is_served():
            return False
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(1)
            return client.connect_ex(self.path) == 0

    def serve(self, grace: float | None = None) -> None:
        """Closes the earlier server, and listens in place of whatever is at `path`."""
        self.close(grace)
        try:
            if self._make_dir:
                os.makedirs(os.path.dirname(self.path), 0o750, exist_ok=True)
            _check_bindable(self.path)
            files.discard(self.path)
            server = grpc.server(self._pool, [self._handler])
            server.add_insecure_port(f"unix:{self.path}")
            server.start()
        except (OSError, RuntimeError) as error:
            cause = f"cannot serve {self.path}: {reason(error)}"
            raise Refusal(cause, cure=self._cure, code="kubernetes.cannot-serve") from error
        self._server, self._stamp = server, files.stamp(self.path)

    def close(self, grace: float | None = None) -> None:
        """Removes the socket if it is still ours, and gives the calls in progress `grace` seconds to end."""
        if self._server:
            if self.is_served():
                files.discard(self.path)
            self._server.stop(grace).wait()
            self._server = None


def _check_bindable(path: str) -> None:
    """Raises the OSError that binding `path` would, since gRPC does not say why it cannot bind."""
    # The name is as long as the real one, and the kubelet ignores a name that starts with a dot.
    trial_path = os.path.join(os.path.dirname(path), "." + os.path.basename(path)[1:])
    files.discard(trial_path)
    with socket.socket(socket.AF_UNIX) as trial:
        trial.bind(trial_path)
    files.discard(trial_path)
