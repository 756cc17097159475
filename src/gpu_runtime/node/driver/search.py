"""Looks for files under the driver root, and remembers where it looked."""

from __future__ import annotations

import os
import stat

from gpu_runtime.linux import files
from gpu_runtime.linux.confined import Root


class Search:
    """One search of the driver root.

    Links are followed inside the root, because Debian's alternatives are absolute, and would lead to the host's.
    """

    def __init__(self, root: Root) -> None:
        self.root = root
        self.stamps: dict[str, object] = {}
        """The stamp of each host path that was looked at. While none has changed, the result stands."""
        self._owners = (0, os.geteuid(), os.fstat(root.fd).st_uid)

    def host_path(self, path: str) -> str:
        return files.under(self.root.path, path)

    def watch(self, path: str) -> None:
        """Notes that the result depends on `path`."""
        host = self.host_path(path)
        if host not in self.stamps:
            self.stamps[host] = files.stamp(host)

    def directory(self, path: str) -> str | None:
        """Gives a directory's real path, if it exists."""
        self.watch(path)
        try:
            real, status = self.root.locate(path)
        except OSError:
            return None
        self.watch(real)
        return real if status and stat.S_ISDIR(status.st_mode) else None

    def file(self, path: str) -> str | None:
        """Gives a file's real path, if it exists. Another user's is passed over, because we load NVML as root."""
        # A missing directory is watched itself, and not its parent, which may be as busy as /run.
        self.watch(os.path.dirname(path) if os.path.dirname(path) != "/" else path)
        try:
            real, status = self.root.locate(path)
        except OSError:
            return None
        if status is None or not stat.S_ISREG(status.st_mode) or status.st_uid not in self._owners:
            return None
        self.watch(real)
        return real

    def first_file(self, directories: list[str], name: str) -> str | None:
        found = (self.file(os.path.join(directory, name)) for directory in directories)
        return next(filter(None, found), None)
