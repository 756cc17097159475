"""Docker: `daemon.json`."""

from __future__ import annotations

import os
from typing import Any

from gpu_runtime.install.engines import keypath
from gpu_runtime.install.engines.document import Document
from gpu_runtime.install.engines.engine import Engine, Keys, Registration
from gpu_runtime.install.engines.keypath import Table
from gpu_runtime.install.engines.syntax import JSON

SNAP_CONFIG = "/var/snap/docker/current/config/daemon.json"
# dockerd passes over the keys of an entry that it does not know.
PLACEHOLDER_MARK = {"left-by": "gpu-runtime uninstall"}


class Docker(Engine):
    title = "Docker"
    syntax = JSON
    calls_nvidia_hook = True
    service = "docker"
    system_path = "/etc/docker/daemon.json"
    user_path = "docker/daemon.json"

    def restart_command(self, path: str) -> str:
        return "snap restart docker" if path == SNAP_CONFIG else super().restart_command(path)

    def keys(self, layers: list[Document]) -> Keys:
        return Keys(("runtimes",), ("default-runtime",), ("features", "cdi"))

    def program_of(self, entry: Any) -> str:
        return str(entry.get("path") or keypath.get(entry, ("options", "BinaryName")) or "")

    def entry(self, data: Table, keys: Keys, ours: Registration) -> Any:
        current = keypath.get(data, (*keys.runtimes, ours.name)) or {}
        # dockerd refuses an entry that has both a path and a shim.
        dropped = ("runtimeType", "options", *PLACEHOLDER_MARK)
        carried = {name: value for name, value in current.items() if name not in dropped}
        return {**carried, "path": ours.program}

    def is_placeholder(self, entry: Any) -> bool:
        return isinstance(entry, dict) and PLACEHOLDER_MARK.items() <= entry.items()

    def warnings(self, layers: list[Document]) -> list[str]:
        if layers[0].path == self.system_path and os.path.exists(SNAP_CONFIG):
            return [
                f"Docker's snap is installed. It reads {SNAP_CONFIG}, not {self.system_path}, and is confined "
                "so that it cannot run the host's programs. Use Docker from a package."
            ]
        return []
