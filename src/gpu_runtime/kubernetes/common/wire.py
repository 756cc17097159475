"""Protobuf messages built from a table, so that no generated code ties us to one release of protobuf."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gpu_runtime.linux import files

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "bool": _Field.TYPE_BOOL,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
}


def build_messages(package: str, table: Mapping[str, Mapping[int, str]]) -> SimpleNamespace:
    """A class for each message. A field is `name type`, where `[]T` is a list and `{T}` a map from strings.

    `{}` is `{string}`.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for name, fields in table.items():
        message = file.message_type.add(name=name)
        for number, field in fields.items():
            _add_field(package, message, number, *field.split())
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    descriptors = {name: pool.FindMessageTypeByName(f"{package}.{name}") for name in table}
    return SimpleNamespace(
        **{name: message_factory.GetMessageClass(each) for name, each in descriptors.items()}
    )


def _add_field(
    package: str, message: descriptor_pb2.DescriptorProto, number: int, name: str, kind: str
) -> None:
    if kind.startswith("{"):
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(package, entry, 1, "key", "string")
        _add_field(package, entry, 2, "value", kind[1:-1] or "string")
        kind = f"[]{message.name}.{entry.name}"
    label = _Field.LABEL_REPEATED if kind.startswith("[]") else _Field.LABEL_OPTIONAL
    kind = kind.removeprefix("[]")
    field = message.field.add(
        name=name, number=number, label=label, type=_SCALARS.get(kind, _Field.TYPE_MESSAGE)
    )
    if kind not in _SCALARS:
        field.type_name = f".{package}.{kind}"


def unary(method: Callable[[Any, grpc.ServicerContext], Any], request: Any) -> Any:
    return grpc.unary_unary_rpc_method_handler(
        method, request.FromString, lambda response: response.SerializeToString()
    )


def serve(path: str, handler: grpc.GenericRpcHandler, pool: ThreadPoolExecutor) -> grpc.Server:
    """In place of whatever is at `path`. Raises OSError or RuntimeError."""
    # gRPC would not say why it cannot bind. The kubelet ignores a name that starts with a dot.
    trial_path = os.path.join(os.path.dirname(path), "." + os.path.basename(path)[1:])
    files.discard(trial_path)
    with socket.socket(socket.AF_UNIX) as trial:
        trial.bind(trial_path)
    files.discard(trial_path)
    files.discard(path)
    server = grpc.server(pool, [handler])
    server.add_insecure_port(f"unix:{path}")
    server.start()
    return server


def dial(path: str) -> grpc.Channel:
    options = [
        # Some releases of gRPC would send the path, which Go's servers refuse as an authority.
        ("grpc.default_authority", "localhost"),
        # A shared connection would still be backing off from the kubelet that has just been replaced.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.insecure_channel(f"unix:{path}", options)
