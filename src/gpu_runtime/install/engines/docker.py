"""Docker: `daemon.json`."""

from __future__ import annotations

import os
from typing import Any

from gpu_runtime.install.engines import jsontext, tree
from gpu_runtime.install.engines.document import Document
from gpu_runtime.install.engines.engine import Engine
from gpu_runtime.install.engines.model import Layout, Wanted
from gpu_runtime.install.engines.tree import Table

SNAP_CONFIG = "/var/snap/docker/current/config/daemon.json"


class Docker(Engine):
    title = "Docker"
    syntax = jsontext
    service = "docker"
    system_path = "/etc/docker/daemon.json"
    user_path = "docker/daemon.json"

    def restart_command(self, path: str) -> str:
        return "snap restart docker" if path == SNAP_CONFIG else super().restart_command(path)

    def layout(self, layers: list[Document]) -> Layout:
        return Layout(("runtimes",), ("default-runtime",), ("features", "cdi"))

    def program_of(self, entry: Any) -> str:
        return str(entry.get("path") or tree.get(entry, ("options", "BinaryName")) or "")

    def entry(self, data: Table, layout: Layout, wanted: Wanted) -> Any:
        current = tree.get(data, (*layout.runtimes, wanted.name)) or {}
        # dockerd refuses an entry that has both a path and a shim.
        kept = {name: value for name, value in current.items() if name not in ("runtimeType", "options")}
        return {**kept, "path": wanted.program}

    def warnings(self, layers: list[Document]) -> list[str]:
        if layers[0].path == self.system_path and os.path.exists(SNAP_CONFIG):
            return [
                f"Docker's snap is installed. It reads {SNAP_CONFIG}, not {self.system_path}, and is confined "
                "so that it cannot run the host's programs. Use Docker from a package."
            ]
        return []
