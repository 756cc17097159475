"""Serves a gRPC service on a Unix socket in the kubelet's directories, where it can be deleted at any time."""

from __future__ import annotations

import errno
import os
import secrets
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
    """One socket and its server. Its owner asks `is_served` in each round, and calls `serve` if it is not.

    NVIDIA's services use the same paths, so the owner first asks `is_taken_over`. gRPC never learns the path:
    as it stops, it removes whatever socket then has the name that it bound.
    """

    def __init__(
        self, path: str, service: str, methods: Methods, cure: str, *, make_dir: bool = False
    ) -> None:
        """`cure` is for when the socket cannot be made."""
        self.path, self._cure, self._make_dir = path, cure, make_dir
        self._handlers: list[Any] = []
        self.add_service(service, methods)
        # A pool of its own, since the kubelet gives GetInfo one second, however many prepares are waiting.
        self._pool = ThreadPoolExecutor(_THREADS, "grpc")
        self._server: grpc.Server | None = None
        self._identity: tuple[int, int] | None = None
        """No other file can have it while the server listens."""

    def add_service(self, service: str, methods: Methods) -> None:
        """Has the socket answer for one more service, from the next `serve` on."""
        self._handlers.append(grpc.method_handlers_generic_handler(service, dict(methods)))

    def is_served(self) -> bool:
        """Whether the file at `path` is the socket that we made."""
        return self._server is not None and _identity_of(self.path) == self._identity

    def is_taken_over(self) -> bool:
        """Whether another process listens at `path`, be it since before we started."""
        if self.is_served():
            return False
        with socket.socket(socket.AF_UNIX) as client:
            client.setblocking(False)
            try:
                client.connect(self.path)
            except OSError as error:
                return error.errno == errno.EAGAIN  # its backlog is full
        return True

    def serve(self, grace: float | None = None) -> None:
        """Closes the earlier server, and listens in place of whatever is at `path`."""
        self.close(grace)
        bound_path = _hidden_name(self.path)
        try:
            if self._make_dir:
                os.makedirs(os.path.dirname(self.path), 0o750, exist_ok=True)
            _check_bindable(bound_path)
            server = grpc.server(self._pool, self._handlers)
            server.add_insecure_port(f"unix:{bound_path}")
            server.start()
            self._server, self._identity = server, _identity_of(bound_path)
            files.discard(self.path)  # the kubelet forgets a driver only when its socket is removed
            os.rename(bound_path, self.path)
        except (OSError, RuntimeError) as error:
            self.close()
            cause = f"cannot serve {self.path}: {reason(error).replace(bound_path, self.path)}"
            raise Refusal(cause, cure=self._cure, code="kubernetes.cannot-serve") from error

    def close(self, grace: float | None = None) -> None:
        """Removes the socket if it is still ours, and gives the calls in progress `grace` seconds to end."""
        if self._server:
            if self.is_served():
                files.discard(self.path)
            self._server.stop(grace).wait()
            self._server = None


def _identity_of(path: str) -> tuple[int, int] | None:
    status = files.status_of(path)
    return None if status is None else (status.st_dev, status.st_ino)


def _hidden_name(path: str) -> str:
    """Makes up a path beside `path` that the kubelet ignores, and as long, since a socket's has a limit."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{secrets.token_hex(len(name))}"[: len(name)])


def _check_bindable(path: str) -> None:
    """Raises the OSError that binding `path` would, since gRPC does not say why it cannot bind."""
    with socket.socket(socket.AF_UNIX) as trial:
        trial.bind(path)
    files.discard(path)
