"""Reads the files of engines and runtimes. Any user can run a rootless engine, so they may be anything."""

from __future__ import annotations

import json
from typing import Any

from gpu_runtime.base import limits
from gpu_runtime.linux.confined import Root


def read_record(path: str) -> Any:
    """The JSON in a file, or None."""
    try:
        # Unlike a plain open, this does not touch a device that a link leads to.
        with Root("/") as host:
            return json.loads(host.read(path, limits.SPEC_BYTES))
    except (OSError, ValueError, RecursionError):
        return None


def field(record: Any, kind: type, *names: str) -> Any:
    """The value below these keys, or an empty one if it is absent or of another kind."""
    for name in names:
        record = record.get(name) if isinstance(record, dict) else None
    return record if type(record) is kind else kind()


def option(arguments: list[str], *names: str) -> str:
    """The value of a flag in a command line, or an empty one."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        name, equals, value = argument.partition("=")
        if name in names:
            return value if equals else following
    return ""
