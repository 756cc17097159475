"""Reads protobuf's wire format, as far as messages of strings need. The start path cannot afford the library."""

from __future__ import annotations

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Gives the number that starts at `at`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a protobuf message is cut short")


def parts(message: bytes, field: int) -> list[bytes]:
    """Gives each string or message that the field of that number holds. Raises ValueError."""
    found, at = [], 0
    while at < len(message):
        tag, at = _varint(message, at)
        size = _FIXED_SIZES.get(tag & 7, 0)
        if tag & 7 in (_VARINT, _BYTES):
            value, at = _varint(message, at)
            size = value if tag & 7 == _BYTES else 0
        if at + size > len(message) or tag & 7 not in (_VARINT, _BYTES, *_FIXED_SIZES):
            raise ValueError("a protobuf message is malformed")
        if tag == field << 3 | _BYTES:
            found.append(message[at : at + size])
        at += size
    return found


def text(message: bytes, field: int) -> str:
    """Reads a string field. If it is there more than once, the last counts."""
    return b"".join(parts(message, field)[-1:]).decode("utf-8", "replace")


def mapping(message: bytes, field: int) -> dict[str, str]:
    """Reads a map<string, string>, which is stored as messages of a key and a value."""
    return {text(entry, 1): text(entry, 2) for entry in parts(message, field)}
