"""What is asked of an engine's configuration, what it holds, and what an edit does to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gpu_runtime.install.engines.tree import Key

IsOurs = Callable[[str], bool]
"""Whether a runtime's program, as a file spells it, is gpu-runtime."""


class Wanted(NamedTuple):
    program: str
    name: str = "nvidia"
    as_default: bool = False
    enable_cdi: bool = False
    replace: bool = False


class Runtime(NamedTuple):
    program: str
    """A path, a name to seek on the engine's PATH, or "" if the entry gives neither."""
    file: str


class Setup(NamedTuple):
    """What the files say. The engine's built-in runtimes and defaults are not in it."""

    files: tuple[str, ...]
    runtimes: dict[str, Runtime]
    default: str | None
    default_file: str | None
    cdi: bool | None
    warnings: tuple[str, ...]


class Layout(NamedTuple):
    """Where an engine keeps what we edit. `cdi` is None if CDI is always on."""

    runtimes: Key
    default: Key
    cdi: Key | None


class Change(NamedTuple):
    """One key that we set. `before` is None if it was absent; its first `existing` parts were there."""

    key: Key
    before: Any
    after: Any
    existing: int


class Edit(NamedTuple):
    """`path` is the file to write, which can be an import, a drop-in or a template of the one named."""

    path: str
    before: bytes | None
    after: bytes
    changes: tuple[Change, ...]
    warnings: tuple[str, ...]
