"""All that `install` or `uninstall` would do, worked out and checked before anything is written."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpu_runtime.install.transaction import Content, File, Step


class EngineReport(NamedTuple):
    """What happens to one engine's file, for the operator."""

    engine: str
    file: str
    changed: bool
    restart: str
    """The command after which a change takes effect, or "" if none is needed."""


class Cleanup(NamedTuple):
    """Something that cannot be undone, and so is done only after every step has been taken."""

    action: Literal["stop", "disable", "remove"]
    path: str
    """Or the name of a unit."""
    role: Literal["service", "spec", "driver"]
    run: Callable[[], object]


@dataclass
class Changeset:
    steps: list[Step] = field(default_factory=list)
    cleanups: list[Cleanup] = field(default_factory=list)
    engines: list[EngineReport] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    spare_directories: list[str] = field(default_factory=list)
    """Those that `install` created, which go if the steps leave them empty."""


def unified_diff(step: Step) -> str:
    old, new = (step.path if content else "/dev/null" for content in (step.before, step.after))
    lines = difflib.unified_diff(_lines(step.before), _lines(step.after), old, new)
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _lines(content: Content) -> list[str]:
    data = content.data if isinstance(content, File) else b""
    return data.decode("utf-8-sig", "replace").splitlines(keepends=True)
