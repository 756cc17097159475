"""Checks, from a service's container, that the host can start a GPU container.

A running pod keeps the driver that it was given, so it notices nothing when the host's driver, configuration or
runtime breaks. The check only reads files, through a mount of the host's root.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config import load
from gpu_runtime.config.parse import parse_config, valid_part
from gpu_runtime.config.settings import Settings
from gpu_runtime.install import launchers, record
from gpu_runtime.linux import files
from gpu_runtime.linux.confined import Root
from gpu_runtime.node import platforms, procfs
from gpu_runtime.node.driver.discover import discover_driver
from gpu_runtime.node.driver.snapshot import read_snapshot
from gpu_runtime.node.modules import no_driver

_BIN_DIRS = ("/usr/local/bin", "/usr/bin")
_POD_ENGINES = ("containerd", "crio")
_PERIOD_SECONDS = 1
_REINSTALL = "Install gpu-runtime on this node again."


def launcher_places(name: str, given: str = "") -> tuple[str, ...]:
    """Lists where the host may have that launcher: beside the path that the operator gave, or in the usual places."""
    directories = (os.path.dirname(given), *_BIN_DIRS) if given else _BIN_DIRS
    return tuple(dict.fromkeys(os.path.join(directory, name) for directory in directories))


class HostCheck:
    """Keeps `problem` true. Only the main thread calls it.

    Without a mount, the service is either on the host, where its watcher sees the driver and the configuration,
    or cannot see the host at all. Then the only problem is a launcher that was there, and has gone.
    """

    def __init__(self, mount: str) -> None:
        self.problem: Refusal | None = None
        self.settings: Settings | None = None
        """The host's, as last read through the mount."""
        self.driver_version: str | None = None
        """That of the loaded module, if the last look through the mount found that it can be used."""
        self.mount = mount
        self._due_at, self._found_before = 0.0, True
        self._had_launcher = False
        self._engine_files: set[str] = set()
        """Those that have been seen to name the launcher."""
        self._parsed: tuple[object, Settings] | None = None
        self._driver: tuple[object, dict[str, object]] = (None, {})
        """What the driver was last found for, and the stamps of the paths that were searched."""

    def refresh(self, places: Sequence[str]) -> None:
        """Looks again, if that is due. `places` are those of the launcher that this service's pods need.

        A new problem counts at the second look, since a file that is being replaced is briefly wrong.
        """
        if time.monotonic() < self._due_at:
            return
        found = self._find_problem(places)
        self.problem = found if self._found_before else None
        self._due_at, self._found_before = time.monotonic() + _PERIOD_SECONDS, found is not None

    def _find_problem(self, places: Sequence[str]) -> Refusal | None:
        self.driver_version = None
        try:
            with Root(self.mount or "/") as host:
                launcher = self._find_launcher(host, places)
                if launcher is None:
                    return None
                header = _read_launcher(host, launcher)
                if os.path.basename(launcher) == launchers.WRAPPER:
                    self._check_engine(host, launcher)
                if self.mount:
                    self.settings = self._read_settings(host, launcher, header.config if header else "")
                    self.driver_version = self._check_driver(host, self.settings)
        except Refusal as refusal:
            return refusal
        except OSError as error:
            return Refusal(
                f"cannot check the host: {reason(error)}",
                cure="Mount the host's root at --host-mount, and run this service as root.",
                code="kubernetes.no-host-mount",
            )
        return None

    def _find_launcher(self, host: Root, places: Sequence[str]) -> str | None:
        for path in places:
            if (status := host.status(path)) and status.st_mode & 0o111:
                self._had_launcher = True
                return path
        if not self.mount and not self._had_launcher:
            return None
        raise Refusal(
            f"the host has no {' or '.join(places)}",
            cure=f"{_REINSTALL} If it is elsewhere, give --runtime-path. "
            "If another runtime serves the pods, give --check-runtime=false.",
            code="runtime.not-installed",
        )

    def _check_engine(self, host: Root, launcher: str) -> None:
        """Refuses once the engine's files have stopped naming the launcher, which a package may leave in place."""
        recorded = _read(host, record.record_path(os.path.dirname(launcher)))
        candidates = self._engine_files | set(record.files_edited_for(recorded, _POD_ENGINES))
        if naming := {path for path in candidates if os.fsencode(launcher) in _read(host, path)}:
            self._engine_files = naming
        elif self._engine_files:
            raise Refusal(
                f"{' and '.join(sorted(self._engine_files))} no longer names {launcher}",
                cure="Run `gpu-runtime-ctl install` for that engine again, and restart it.",
                code="runtime.not-registered",
            )

    def _read_settings(self, host: Root, launcher: str, remembered: str) -> Settings:
        """Reads the settings that the launcher would, with the paths as the host spells them."""
        usual = (path for path in (load.SYSTEM_CONFIG, load.NVIDIA_CONFIG) if _has_entry(host, path))
        path = remembered or next(usual, "")
        try:
            data = host.read(path, limits.CONFIG_BYTES) if path else b""
        except OSError as error:
            raise Refusal(
                f"cannot read the host's configuration {reason(error)}",
                cure="Restore the file.",
                code="configuration.unreadable",
            ) from error
        packaged = _read(host, load.PACKAGE_DEFAULTS)
        if not self._parsed or self._parsed[0] != (path, data, packaged):
            try:
                parsed = parse_config(path, data)
            except Refusal:
                # In an upgrade, the host's release may know a key that ours does not.
                if not _was_installed_with(host, launcher, path):
                    raise
                parsed = valid_part(data)
            settings = load.settings_with(valid_part(packaged).fields | parsed.fields)
            self._parsed = (path, data, packaged), settings
        return self._parsed[1]

    def _check_driver(self, host: Root, settings: Settings) -> str | None:
        """Gives the Linux module's version. As a start does, it refuses unless the libraries are on disk or kept."""
        seen = settings._replace(
            host_root=files.under(self.mount, host.real_path(settings.host_root)),
            driver_root=files.under(self.mount, host.real_path(settings.driver_root)),
        )
        version = procfs.driver_version(seen.host_root)
        if (platform := platforms.choose_platform(seen)) is not platforms.USUAL:
            platform.find_driver(seen)
            return None
        if version is None:
            raise no_driver(seen, "")
        found_for, stamps = self._driver
        if found_for == (seen, version) and all(files.stamp(path) == stamps[path] for path in stamps):
            return version
        try:
            self._driver = (seen, version), discover_driver(seen, version)[1]
        except Refusal:
            if not (settings.keep_driver and read_snapshot(settings, version, self.mount)):
                raise
        return version


def _read(host: Root, path: str) -> bytes:
    """Reads a file that need not be there."""
    with contextlib.suppress(OSError):
        return host.read(path, limits.SPEC_BYTES)
    return b""


def _has_entry(host: Root, path: str) -> bool:
    """Whether the name exists, if only as a dangling link."""
    return os.path.basename(path) in host.names(os.path.dirname(path))


def _read_launcher(host: Root, path: str) -> launchers.Header | None:
    """Gives a launcher's header, and refuses if what it runs has gone. pip's own script has no header."""
    header = launchers.read_header(_read(host, path).decode(errors="replace"))
    for needed in (header.python, header.entry) if header else ():
        if not host.status(needed):
            cause = f"the host's {path} runs {needed}, which has gone"
            raise Refusal(cause, cure=_REINSTALL, code="runtime.not-installed")
    return header


def _was_installed_with(host: Root, launcher: str, config: str) -> bool:
    """Whether `install` has accepted the file as it is. It then gives the launcher the file's time."""
    times = [status.st_mtime_ns for status in map(host.status, (launcher, config)) if status]
    return len(times) == 2 and times[0] == times[1]
