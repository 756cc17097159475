"""What the tables of `ps` and `list` have in common."""

from __future__ import annotations

import re
import sys

from gpu_runtime.diagnostics.ps.document import Json

HIDDEN = "(hidden)"
_LONGEST_CELL = 320  # a namespace and a pod's name


def cell(text: str | None) -> str:
    """Makes one word of printable ASCII, so that no name can steer a terminal or pass for further columns."""
    if not text:
        return "-"
    text = text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
    return text.encode("unicode_escape").decode().replace(" ", r"\x20")


def short_id(container_id: str | None) -> str | None:
    return container_id[:12] if container_id and re.fullmatch("[0-9a-f]{64}", container_id) else container_id


def owner_of(subject: Json) -> str | None:
    """Names the owner of a container or a process."""
    owner = subject["owner"]
    return (owner["name"] or str(owner["uid"])) if owner else None


def mebibytes(size: int | None) -> str | None:
    return None if size is None else f"{size >> 20}MiB"


def percent(number: int | None) -> str | None:
    return None if number is None else f"{number}%"


def host_processes(device: Json) -> list[Json]:
    return [process for process in device["processes"] or () if process["container_pid"] is None]


def note_missing(what: str) -> None:
    """Says what the node service would have added. It is no warning, since the service is optional."""
    sys.stdout.flush()
    print(f"note: {what} need the node service, gpu-runtime.service.", file=sys.stderr)
