"""Puts launchers and links in place, keeping whatever they replace, and takes them away again."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.launchers import HOOK, WRAPPER
from gpu_runtime.install.record import Kept, Placed, Record, digest
from gpu_runtime.install.transaction import Content, File, Link, Step, content_of
from gpu_runtime.linux.programs import LAUNCHER_MARK

DOCKER_HOOK = "nvidia-container-runtime-hook"


def is_placed(record: Record, path: str, content: Content) -> bool:
    """Whether `install` put `content` there. The entry points that pip writes are ours, but not its work."""
    if content is None:
        return False
    if path in record.programs and record.programs[path].written == digest(content):
        return True
    if isinstance(content, Link):
        target = os.path.join(os.path.dirname(path), content.target)
        return target in (os.path.join(record.bin_dir, WRAPPER), os.path.join(record.bin_dir, HOOK))
    return content.data.startswith(b"#!/bin/sh\n" + LAUNCHER_MARK)


def place(record: Record, path: str, content: File | Link) -> list[Step]:
    """Anything else that is at `path` is kept beside the record. The caller decides whether it may go."""
    current = content_of(path)
    kept = record.programs[path].kept if path in record.programs else None
    steps = []
    if current is not None and not is_placed(record, path, current):
        if isinstance(current, Link):
            steps, kept = _drop_copy(kept), Kept(link=current.target)
        else:
            name = f"{os.path.basename(path)}-{digest(os.fsencode(path))[-8:]}"
            copy = os.path.join(record.path.removesuffix(".json") + ".kept", name)
            kept = Kept("", copy, current.mode, current.owner, current.mtime_ns)
            steps = [Step(copy, content_of(copy), File(current.data, 0o600), "record")]
    record.programs[path] = Placed(digest(content), kept)
    return steps if _satisfies(current, content) else [*steps, Step(path, current, content, "program")]


def _satisfies(current: Content, wanted: File | Link) -> bool:
    if isinstance(current, File) and isinstance(wanted, File):
        same_time = wanted.mtime_ns in (None, current.mtime_ns)
        return same_time and (current.data, current.mode) == (wanted.data, wanted.mode)
    return current == wanted


def take_away(record: Record, path: str) -> list[Step]:
    """Brings back what was kept. A file that someone has since put there, such as a package's update, stays."""
    current = content_of(path)
    ours = is_placed(record, path, current)
    kept = record.programs.pop(path).kept if path in record.programs else None
    steps = []
    if ours or (kept and current is None):
        steps.append(Step(path, current, kept and _kept_content(path, kept), "program"))
    return steps + _drop_copy(kept)


def _kept_content(path: str, kept: Kept) -> Content:
    if kept.link:
        return Link(kept.link)
    copy = content_of(kept.copy)
    if not isinstance(copy, File):
        raise Refusal(
            f"{kept.copy}, the copy of the earlier {path}, is gone. Reinstall the package that owns {path}, "
            "and try again."
        )
    return File(copy.data, kept.mode, kept.owner if os.geteuid() == 0 else None, kept.mtime_ns)


def _drop_copy(kept: Kept | None) -> list[Step]:
    copy = content_of(kept.copy) if kept and kept.copy else None
    return [Step(kept.copy, copy, None, "record")] if kept and copy else []
