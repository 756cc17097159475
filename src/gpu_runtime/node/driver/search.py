"""Looks for files under the driver root, and remembers where it looked."""

from __future__ import annotations

import os
import stat

from gpu_runtime.linux import files
from gpu_runtime.linux.confined import Root


class Search:
    """Links are followed inside the root: Debian's alternatives are absolute, and would lead to the host's."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self.stamps: dict[str, object] = {}
        """By host path. While none has changed, the same search gives the same result."""
        self._owners = (0, os.geteuid(), os.fstat(root.fd).st_uid)

    def host_path(self, path: str) -> str:
        return files.under(self.root.path, path)

    def watch(self, path: str) -> None:
        host = self.host_path(path)
        if host not in self.stamps:
            self.stamps[host] = files.stamp(host)

    def directory(self, path: str) -> str | None:
        """Its real path, if it exists."""
        self.watch(path)
        try:
            real, status = self.root.locate(path)
        except OSError:
            return None
        self.watch(real)
        return real if status and stat.S_ISDIR(status.st_mode) else None

    def file(self, path: str) -> str | None:
        """Its real path. A file of some other user is passed over: we load NVML as root."""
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
        return next(filter(None, (self.file(os.path.join(each, name)) for each in directories)), None)
