"""A copy of the loaded driver's files, so that containers go on starting when a package upgrade replaces them.

Each version has a directory in `keep-driver-dir`, with the files and a manifest. Files are only ever added:
in the middle of an upgrade, what is on disk under an unchanged name may already be the next driver's.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from typing import Any

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache, files
from gpu_runtime.linux.mounts import read_mounts
from gpu_runtime.node import procfs
from gpu_runtime.node.driver.catalog import stem
from gpu_runtime.node.driver.discover import discover_driver
from gpu_runtime.node.model import Driver, DriverFile, Library

_FORMAT = 1
_MANIFEST = "manifest.json"
_IN_RAM = ("tmpfs", "ramfs", "rootfs", "devtmpfs")


def _directory(settings: Settings, version: str) -> str:
    return os.path.join(settings.keep_driver_dir, version)


def _read_kept(settings: Settings, version: str) -> Driver | None:
    """None unless it is whole, and only root or we could have written it."""
    directory = _directory(settings, version)
    owners = (0, os.geteuid(), os.stat("/").st_uid)
    try:
        for status in map(os.stat, (settings.keep_driver_dir, directory, f"{directory}/{_MANIFEST}")):
            if status.st_uid not in owners or status.st_mode & 0o022:
                return None
        if _is_noexec(directory):
            return None
        manifest = json.loads(files.read_bytes(f"{directory}/{_MANIFEST}"))
        if (manifest["version"], manifest["driver_root"]) != (_FORMAT, settings.driver_root):
            return None
        libraries = tuple(Library(**_with_tuples(row)) for row in manifest["libraries"])
        driver = Driver(
            version, libraries, tuple(DriverFile(**_with_tuples(row)) for row in manifest["files"])
        )
        if not all(os.path.getsize(each.source) for each in libraries):
            return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return driver if all(os.path.isfile(each) for each in _sources(driver)) else None


def _with_tuples(row: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in row.items()}


def _sources(driver: Driver) -> list[str]:
    return [each.source for each in driver.libraries] + [each.source for each in driver.files]


def _combined(kept: Driver, found: Driver) -> Driver:
    libraries = {(each.bits, stem(each.name)) for each in kept.libraries}
    paths = {each.path for each in kept.files}
    return Driver(
        kept.version,
        (
            *kept.libraries,
            *(each for each in found.libraries if (each.bits, stem(each.name)) not in libraries),
        ),
        (*kept.files, *(each for each in found.files if each.path not in paths)),
    )


def discover_with_kept(settings: Settings, version: str) -> tuple[Driver, dict[str, object]]:
    """`discover_driver`, but the kept copy comes first, and is enough by itself."""
    manifest = f"{_directory(settings, version)}/{_MANIFEST}"
    stamps: dict[str, object] = {manifest: files.stamp(manifest)}
    kept = _read_kept(settings, version)
    if kept:
        stamps |= {path: files.stamp(path) for path in map(os.path.dirname, _sources(kept))}
    try:
        found, searched = discover_driver(settings, version)
    except Refusal:
        if kept is None:
            raise
        return kept, stamps
    return _combined(kept, found) if kept else found, stamps | searched


def keep_driver(settings: Settings) -> str | None:
    """Keeps the loaded driver and frees any other. Gives the directory if it was added to."""
    version = procfs.driver_version(settings.host_root)
    if version and not settings.keep_driver:
        # The loaded driver's may be the only copy left, and the setting may be off only for a moment.
        free_kept(settings, but=version)
    if not settings.keep_driver or version is None:
        return None
    directory = _directory(settings, version)
    try:
        _require_fit_place(settings.keep_driver_dir)
        lock = cache.open_state_dir(settings.keep_driver_dir, create=True)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            free_kept(settings, but=version)
            driver, _ = discover_with_kept(settings, version)
            if all(files.is_within(each, directory) for each in _sources(driver)):
                return None
            _write(settings, driver, directory)
        finally:
            os.close(lock)
    except OSError as error:
        raise Refusal(
            f"cannot keep the driver's files: {reason(error)}. Check keep-driver-dir and its free space."
        ) from None
    return directory


def free_kept(settings: Settings, but: str = "") -> None:
    """Running containers keep what they have mounted. A copy made for another driver-root is not ours to free."""
    for version in files.list_names(settings.keep_driver_dir):
        directory = _directory(settings, version)
        if version == but or not version.replace(".", "").isdigit():
            continue
        try:
            ours = (
                json.loads(files.read_bytes(f"{directory}/{_MANIFEST}"))["driver_root"]
                == settings.driver_root
            )
        except (OSError, ValueError, LookupError, TypeError):
            ours = settings.keep_driver and os.path.isdir(f"{directory}/lib64")  # never finished
        if ours:
            shutil.rmtree(directory, ignore_errors=True)
    if not but:
        with contextlib.suppress(OSError):
            os.rmdir(settings.keep_driver_dir)


def _is_noexec(path: str) -> bool:
    """Of the mount that holds it, or would. No library loads from there, on the host or in a container."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def _require_fit_place(directory: str) -> None:
    holding = [each for each in read_mounts() if files.is_within(os.path.realpath(directory), each.point)]
    filesystem = max(reversed(holding), key=lambda each: len(each.point)).filesystem if holding else ""
    if filesystem in _IN_RAM:
        raise Refusal(
            f"the driver's files are not kept, because {directory} is in RAM ({filesystem}). "
            "Set keep-driver-dir to a directory on a disk, or keep-driver to false."
        )
    if _is_noexec(directory):
        raise Refusal(
            f"the driver's files are not kept, because {directory} is mounted noexec. "
            "Set keep-driver-dir to a directory that programs can run from, or keep-driver to false."
        )


def _copy(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with open(target, "rb") as copy:
        os.fchmod(copy.fileno(), os.stat(source).st_mode & 0o755)
        # The copy is preferred to the original, so after a power cut the manifest must not name half a file.
        os.fsync(copy.fileno())


def _write(settings: Settings, driver: Driver, directory: str) -> None:
    def keep(source: str, name: str) -> str:
        if files.is_within(source, directory):
            return source
        target, temporary = f"{directory}/{name}", f"{directory}/{files.TEMPORARY_PREFIX}file"
        os.makedirs(os.path.dirname(target), 0o755, exist_ok=True)
        files.discard(temporary)
        try:
            try:
                os.link(source, temporary)
            except OSError:
                _copy(source, temporary)
            os.rename(temporary, target)
        finally:
            files.discard(temporary)
        return target

    os.makedirs(directory, exist_ok=True)
    os.chown(directory, os.geteuid(), -1)
    os.chmod(directory, 0o755)
    manifest = {
        "version": _FORMAT,
        "driver_root": settings.driver_root,
        "libraries": [
            each._asdict() | {"source": keep(each.source, f"lib{each.bits}/{each.name}")}
            for each in driver.libraries
        ],
        "files": [
            each._asdict() | {"source": keep(each.source, f"files{each.path}")} for each in driver.files
        ],
    }
    files.replace_file(f"{directory}/{_MANIFEST}", json.dumps(manifest, indent=1).encode(), durable=True)
