"""Writes an ld.so.cache. `ldconfig -r` needs root, and sharing the product's code would hide its bugs."""

import re
import struct
from collections.abc import Iterable
from posixpath import basename

from gpu_runtime.simulator.compiler import MACHINE

_HEADER = struct.Struct("<20sIIB19x")
_ENTRY = struct.Struct("<iII12x")
_LITTLE_ENDIAN = 2
_FLAGS_32BIT = 0x0003
_FLAGS_NATIVE = 0x0A03 if MACHINE == "aarch64" else 0x0303


def linker_cache(native: Iterable[str], compat32: Iterable[str]) -> bytes:
    """Gives a cache in glibc's current format that lists each absolute path under its file name."""
    libraries = [(path, _FLAGS_NATIVE) for path in native] + [(path, _FLAGS_32BIT) for path in compat32]
    # The loader bisects, and expects descending order.
    libraries.sort(key=lambda library: (_loader_order(basename(library[0])), library[1]), reverse=True)

    strings_start = _HEADER.size + len(libraries) * _ENTRY.size
    entries = strings = b""
    for path, flags in libraries:
        offset = strings_start + len(strings)
        entries += _ENTRY.pack(flags, offset + path.rindex("/") + 1, offset)
        strings += path.encode() + b"\0"
    header = _HEADER.pack(b"glibc-ld.so.cache1.1", len(libraries), len(strings), _LITTLE_ENDIAN)
    return header + entries + strings


def _loader_order(name: str) -> list[tuple[bool, int]]:
    """Gives a name's sort key. Runs of digits compare as numbers, and after any other character."""
    parts = re.findall(r"[0-9]+|.", name)
    return [(True, int(part)) if part.isdigit() else (False, ord(part)) for part in parts]
