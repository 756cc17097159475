"""Puts launchers and links in place, with a backup of whatever they replace, and takes them away again."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.launchers import FIRST_BYTES, HOOK, WRAPPER
from gpu_runtime.install.record import Backup, Executable, InstallRecord, digest
from gpu_runtime.install.transaction import Content, File, Link, Step, content_of


def is_placed(record: InstallRecord, path: str, content: Content) -> bool:
    """Whether `install` put `content` there. The entry points that pip writes are ours, but not its work."""
    if content is None:
        return False
    if path in record.executables and record.executables[path].written == digest(content):
        return True
    if isinstance(content, Link):
        target = os.path.join(os.path.dirname(path), content.target)
        return target in (os.path.join(record.bin_dir, WRAPPER), os.path.join(record.bin_dir, HOOK))
    return content.data.startswith(FIRST_BYTES)


def place(record: InstallRecord, path: str, content: File | Link) -> list[Step]:
    """Plans to put `content` at `path`, backing up anything else there. The caller decides whether that may go."""
    current = content_of(path)
    backup = record.executables[path].backup if path in record.executables else None
    steps = []
    if current is not None and not is_placed(record, path, current):
        if isinstance(current, Link):
            steps, backup = _drop_copy(backup), Backup(link=current.target)
        else:
            name = f"{os.path.basename(path)}-{digest(os.fsencode(path))[-8:]}"
            copy = os.path.join(record.path.removesuffix(".json") + ".kept", name)
            backup = Backup("", copy, current.mode, current.owner, current.mtime_ns)
            steps = [Step(copy, content_of(copy), File(current.data, 0o600), "record")]
    record.executables[path] = Executable(digest(content), backup)
    return steps if _satisfies(current, content) else [*steps, Step(path, current, content, "program")]


def _satisfies(current: Content, wanted: File | Link) -> bool:
    if isinstance(current, File) and isinstance(wanted, File):
        same_time = wanted.mtime_ns in (None, current.mtime_ns)
        return same_time and (current.data, current.mode) == (wanted.data, wanted.mode)
    return current == wanted


def take_away(record: InstallRecord, path: str) -> list[Step]:
    """Plans to remove our executable and restore its backup. A file that has since replaced ours stays."""
    current = content_of(path)
    ours = is_placed(record, path, current)
    backup = record.executables.pop(path).backup if path in record.executables else None
    steps = []
    if ours or (backup and current is None):
        steps.append(Step(path, current, backup and _backup_content(path, backup), "program"))
    return steps + _drop_copy(backup)


def _backup_content(path: str, backup: Backup) -> Content:
    if backup.link:
        return Link(backup.link)
    copy = content_of(backup.copy)
    if not isinstance(copy, File):
        raise Refusal(
            f"{backup.copy}, the copy of the earlier {path}, is gone",
            cure=f"Reinstall the package that owns {path}, and try again.",
            code="install.backup-missing",
        )
    return File(copy.data, backup.mode, backup.owner if os.geteuid() == 0 else None, backup.mtime_ns)


def _drop_copy(backup: Backup | None) -> list[Step]:
    copy = content_of(backup.copy) if backup and backup.copy else None
    return [Step(backup.copy, copy, None, "record")] if backup and copy else []
