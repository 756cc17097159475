"""Asks a running engine which runtimes it has. Its files say only what it will have after a restart."""

from __future__ import annotations

import json
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_runtime.install.engines import tree

SECONDS = 5
_MAX_BYTES = 1 << 24
_DATA, _HEADERS, _RESET, _SETTINGS, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4


class Runtimes(NamedTuple):
    programs: dict[str, str]
    """By the runtime's name."""
    default: str
    cdi: bool


class NotServed(Exception):
    """containerd answers, but its CRI plugin is off or did not start."""


def ask_docker(address: str) -> Runtimes:
    """What `docker info` shows. Raises OSError or ValueError."""
    with socket.socket(socket.AF_UNIX) as connection:
        reply = b"".join(_exchange(connection, address, b"GET /info HTTP/1.0\r\nHost: docker\r\n\r\n"))
    info = json.loads(reply.partition(b"\r\n\r\n")[2])
    entries = _table(info, "Runtimes")
    programs = {
        name: str(tree.get(entry, ("path",)) or tree.get(entry, ("options", "BinaryName")) or "")
        for name, entry in entries.items()
    }
    return Runtimes(programs, str(info.get("DefaultRuntime", "")), bool(info.get("CDISpecDirs")))


def ask_containerd(address: str) -> Runtimes:
    """What `crictl info` shows. Raises OSError, ValueError or NotServed."""
    reply = _grpc_call(address, "/runtime.v1.RuntimeService/Status", b"\x08\x01")  # verbose: true
    info = (dict(_fields(entry)) for number, entry in _fields(reply) if number == 2)
    config = json.loads(next((each.get(2, b"") for each in info if each.get(1) == b"config"), b""))
    entries = _table(config, "containerd", "runtimes")
    programs = {
        name: str(tree.get(entry, ("options", "BinaryName")) or "") for name, entry in entries.items()
    }
    return Runtimes(
        programs, str(config["containerd"].get("defaultRuntimeName", "")), bool(config.get("enableCDI"))
    )


def _table(document: object, *key: str) -> dict[str, Any]:
    table = tree.get(document, key)
    if not isinstance(table, dict):
        raise ValueError("its answer lists no runtimes")
    return table


def _exchange(connection: socket.socket, address: str, request: bytes) -> Iterator[bytes]:
    deadline, size = time.monotonic() + SECONDS, 0
    connection.settimeout(SECONDS)
    connection.connect(address)
    connection.sendall(request)
    while chunk := connection.recv(1 << 16):
        yield chunk
        size += len(chunk)
        if size > _MAX_BYTES:
            raise ValueError("its answer has no end")
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if time.monotonic() > deadline:
            raise TimeoutError


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return len(body).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + body


def _grpc_call(address: str, method: str, message: bytes) -> bytes:
    """One call takes so little of HTTP/2 that it is not worth needing grpcio or crictl on every node."""
    headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    literals = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in headers.items())
    request = (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        _frame(_SETTINGS, 0, 0, struct.pack(">HI", 4, _MAX_BYTES)),  # the stream's window
        _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _MAX_BYTES)),
        _frame(_HEADERS, _END_HEADERS, 1, literals.encode()),
        _frame(_DATA, _END_STREAM, 1, struct.pack(">BI", 0, len(message)) + message),
    )
    pending = reply = b""
    with socket.socket(socket.AF_UNIX) as connection:
        for chunk in _exchange(connection, address, b"".join(request)):
            pending += chunk
            while len(pending) >= (end := 9 + int.from_bytes(pending[:3], "big")):
                kind, flags, body, pending = pending[3], pending[4], pending[9:end], pending[end:]
                if kind == _DATA:
                    reply += body
                elif kind == _SETTINGS and not flags & _ACK:
                    connection.sendall(_frame(_SETTINGS, _ACK, 0))
                elif kind == _HEADERS and flags & _END_STREAM:
                    if not reply:
                        raise NotServed
                    return reply[5:]
                elif kind in (_RESET, _GO_AWAY):
                    raise ValueError("it broke off the call")
    raise ValueError("it closed the connection")


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The strings and messages in a protocol buffer, by field number."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for count, byte in enumerate(message[position : position + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                position += count + 1
                return value
        raise ValueError("its answer is cut short")

    while position < len(message):
        tag, length = varint(), varint()
        if tag & 7 == 2:
            yield tag >> 3, message[position : position + length]
            position += length
