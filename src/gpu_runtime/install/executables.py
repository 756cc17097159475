"""Puts launchers and links in place, and takes them away again.

What they replace is kept: by a diversion where dpkg could write the name, and otherwise as a backup.
"""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install import packages
from gpu_runtime.install.launchers import FIRST_BYTES, HOOK, NVIDIA_NAMES, WRAPPER
from gpu_runtime.install.record import Backup, Executable, InstallRecord, digest
from gpu_runtime.install.stand_ins import is_stand_in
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
    return content.data.startswith(FIRST_BYTES) or is_stand_in(content)


def place(record: InstallRecord, path: str, content: File | Link) -> list[Step]:
    """Plans to put `content` at `path`, backing up anything else there. The caller decides whether that may go."""
    current = content_of(path)
    backup = record.executables[path].backup if path in record.executables else None
    is_foreign = current is not None and not is_placed(record, path, current)
    steps = []
    if isinstance(content, File) and _needs_diversion(path):
        # An earlier release kept a backup, which is stale if the package has written the name since.
        theirs = current if is_foreign else _backup_content(path, backup, current)
        steps, backup = _divert(path, theirs) + _drop_copy(backup), None
    elif is_foreign:
        package = packages.owning_package(path)
        if isinstance(current, Link):
            steps, backup = _drop_copy(backup), Backup(link=current.target, package=package)
        elif current:
            name = f"{os.path.basename(path)}-{digest(os.fsencode(path))[-8:]}"
            copy = os.path.join(record.path.removesuffix(".json") + ".kept", name)
            backup = Backup("", copy, current.mode, current.owner, current.mtime_ns, package)
            steps = [Step(copy, content_of(copy), File(current.data, 0o600), "record")]
    record.executables[path] = Executable(digest(content), backup)
    return steps if _satisfies(current, content) else [*steps, Step(path, current, content, "program")]


def _needs_diversion(path: str) -> bool:
    """Whether dpkg may write this name of NVIDIA's. In /usr/bin, that includes a package that comes later."""
    if os.path.basename(path) not in NVIDIA_NAMES or not packages.has_dpkg() or packages.diversion_of(path):
        return False
    in_packaged_dir = os.path.dirname(packages.real_place(path)) == packages.PACKAGED_BIN_DIR
    return in_packaged_dir or (os.path.lexists(path) and bool(packages.owning_package(path)))


def _divert(path: str, theirs: Content) -> list[Step]:
    aside = packages.diverted_path(path)
    moved = [Step(aside, content_of(aside), theirs, "program")] if theirs else []
    return [*moved, Step(packages.real_place(path), None, Link(aside), "diversion")]


def _is_diverted(path: str) -> bool:
    return os.path.basename(path) in NVIDIA_NAMES and packages.diversion_of(path) == packages.diverted_path(
        path
    )


def unprotected(record: InstallRecord) -> list[str]:
    """Warns of the packages whose files we replaced with no diversion, as under rpm, which has none."""
    owners = {placed.backup.package for placed in record.executables.values() if placed.backup} - {""}
    return [
        f"the files of {package} could not be diverted, so its upgrade or removal overwrites or deletes ours, "
        "and verifying it reports them. Our .rpm then takes the names again. Without that, run "
        "`gpu-runtime-ctl install --replace-nvidia` afterwards."
        for package in sorted(owners)
    ]


def _satisfies(current: Content, wanted: File | Link) -> bool:
    if isinstance(current, File) and isinstance(wanted, File):
        same_time = wanted.mtime_ns in (None, current.mtime_ns)
        return same_time and (current.data, current.mode) == (wanted.data, wanted.mode)
    return current == wanted


def replaced_content(record: InstallRecord, path: str) -> Content:
    """Gives what `uninstall` would bring back at `path`: a package's current file, or else our backup."""
    diverted = content_of(packages.diverted_path(path)) if _is_diverted(path) else None
    backup = record.executables[path].backup if path in record.executables else None
    return diverted or _backup_content(path, backup, content_of(path))


def take_away(record: InstallRecord, path: str, stand_in: Content = None) -> list[Step]:
    """Plans to put back what our executable replaced, or else `stand_in`. A file that has replaced ours stays."""
    current = content_of(path)
    ours = is_placed(record, path, current)
    steps = []
    if ours or current is None:
        after = replaced_content(record, path) or (stand_in if ours else None)
        steps += [Step(path, current, after, "program")] if after != current else []
    if _is_diverted(path):
        aside = packages.diverted_path(path)
        steps.append(Step(packages.real_place(path), Link(aside), None, "diversion"))
        # Where another's file has the name, this is the only copy of the package's.
        if (ours or current is None) and (theirs := content_of(aside)):
            steps.append(Step(aside, theirs, None, "program"))
    backup = record.executables.pop(path).backup if path in record.executables else None
    return steps + _drop_copy(backup)


def _backup_content(path: str, backup: Backup | None, current: Content) -> Content:
    """Reads a backup, unless the package that it came from has gone."""
    if backup is None:
        return None
    # Earlier releases noted no package. A package's removal shows in that it took our launcher along.
    was_swept = current is None and os.path.dirname(packages.real_place(path)) == packages.PACKAGED_BIN_DIR
    if (backup.package or was_swept) and not packages.owning_package(path):
        return None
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
