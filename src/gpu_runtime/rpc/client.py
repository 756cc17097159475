"""Calls a gRPC server on a Unix socket."""

from __future__ import annotations

from typing import TypeVar

import grpc
from google.protobuf.message import Message

Response = TypeVar("Response", bound=Message)

_OPTIONS = (
    # Some releases of gRPC would send the path, which Go's servers refuse as an authority.
    ("grpc.default_authority", "localhost"),
    # A shared connection would still be backing off from the kubelet that has just been replaced.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 1 << 24),
)


def dial(path: str) -> grpc.Channel:
    """Opens a channel of its own to the socket at `path`."""
    return grpc.insecure_channel(f"unix:{path}", _OPTIONS)


def call(path: str, method: str, request: Message, response: type[Response], timeout: float) -> Response:
    """Makes one call of `method`, which is /PACKAGE.SERVICE/NAME. Raises grpc.RpcError."""
    with dial(path) as channel:
        send = channel.unary_unary(method, type(request).SerializeToString, response.FromString)
        return send(request, timeout=timeout)


def status_text(error: grpc.RpcError) -> str:
    """Puts a failed call into words: gRPC's status, and what the server or the library said."""
    return f"{error.code().name}: {(error.details() or '').rstrip('.')}"
