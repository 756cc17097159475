"""Compiles the modules that a start may import into the one file that `launch.Archive` reads.

The file is a cache, like the others in `__pycache__`. It has a magic number, each module's code and then the
index in `marshal`'s format, and last the index's offset and the file's size in four bytes each.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import struct
from pathlib import Path
from typing import Any

from gpu_runtime.cli.launch import ARCHIVE, ARCHIVE_MAGIC, PACKAGE, Archive
from gpu_runtime.linux import files

_PACKAGES = ("base", "linux", "config", "request", "node", "plan", "oci", "cdi", "container", "start")
_COMMANDS = ("cli/wrapper.py", "cli/hook.py")


def write_archive(path: str = ARCHIVE, package: str = PACKAGE) -> None:
    """Writes the archive, unless it is up to date. Without one a start is only slower, so nothing is raised."""
    sources = _sources(Path(package))
    with contextlib.suppress(OSError, SyntaxError):
        if all(map(Archive(path, package).is_current, sources)):
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.access(os.path.dirname(path), os.W_OK):
            files.replace_file(path, _encode(package, sources), durable=True)


def _sources(package: Path) -> dict[str, str]:
    """Gives the path in the package of each module, by its name."""
    found = (path.relative_to(package) for name in _PACKAGES for path in (package / name).rglob("*.py"))
    return {
        "gpu_runtime." + source.removesuffix(".py").removesuffix("/__init__").replace("/", "."): source
        for source in (*_COMMANDS, *sorted(map(str, found)))
    }


def _encode(package: str, sources: dict[str, str]) -> bytes:
    index: dict[str, Any] = {}
    data = bytearray(ARCHIVE_MAGIC)
    for name, source in sources.items():
        path = f"{package}/{source}"
        stamp = files.stamp(path)  # taken first, so that an edit meanwhile makes the entry stale
        code = marshal.dumps(compile(files.read_bytes(path), path, "exec", dont_inherit=True, optimize=0))
        index[name] = (source, stamp, len(data), len(code))
        data += code
    body = bytes(data) + marshal.dumps(index)
    return body + struct.pack("<II", len(data), len(body) + 8)
