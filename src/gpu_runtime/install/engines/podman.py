"""Podman: `containers.conf` and its drop-ins."""

from __future__ import annotations

import os
from typing import Any

from gpu_runtime.install.engines.document import Document
from gpu_runtime.install.engines.engine import Engine, Keys, Registration, user_config, with_drop_ins
from gpu_runtime.install.engines.keypath import Table

_SHIPPED = "/usr/share/containers/containers.conf"
_SYSTEM = "/etc/containers/containers.conf"


class Podman(Engine):
    title = "Podman"
    entry_kind = list
    system_path = "/etc/containers/containers.conf.d/99-gpu-runtime.conf"
    user_path = "containers/containers.conf.d/99-gpu-runtime.conf"

    def default_path(self) -> str:
        only = os.environ.get("CONTAINERS_CONF")
        return os.path.abspath(only) if only else super().default_path()

    def files(self, path: str) -> list[str]:
        directory = os.path.dirname(path)
        main = directory.removesuffix(".d") if directory.endswith(".conf.d") else path
        if main == _SYSTEM:
            below = [_SHIPPED]
        elif main == user_config("containers/containers.conf"):
            below = [_SHIPPED, *with_drop_ins(_SYSTEM, "", ".conf")]
        else:
            below = []
        return [*below, *with_drop_ins(main, path, ".conf")]

    def keys(self, layers: list[Document]) -> Keys:
        return Keys(("engine", "runtimes"), ("engine", "runtime"), None)

    def program_of(self, entry: Any) -> str:
        # Podman takes the first path that exists.
        paths = [str(path) for path in entry]
        return next(filter(os.path.exists, paths), paths[0] if paths else "")

    def entry(self, data: Table, keys: Keys, ours: Registration) -> Any:
        return [ours.program]
