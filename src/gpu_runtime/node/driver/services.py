"""The sockets of the driver's daemons, and other files that come and go while the driver stays."""

from __future__ import annotations

import os
import stat

from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.files import under
from gpu_runtime.node.driver import catalog
from gpu_runtime.node.model import DriverFile


def find_services(settings: Settings, features: frozenset[str]) -> tuple[DriverFile, ...]:
    found = []
    with Root(settings.driver_root) as root:
        for name in catalog.SOCKETS:
            for directory in ("/run", "/var/run"):
                real, status = _locate(root, f"{directory}/{name}")
                if status and stat.S_ISSOCK(status.st_mode):
                    found.append(
                        DriverFile("socket", under(root.path, real), f"/var/run/{name}", catalog.UTILITY)
                    )
                    break
        # Anyone can create this name, and its owner could swap it for a link before runc mounts it.
        real, status = _locate(root, catalog.MPS_DIR)
        if (
            status
            and real == catalog.MPS_DIR
            and stat.S_ISDIR(status.st_mode)
            and status.st_uid in (0, os.geteuid())
        ):
            found.append(DriverFile("pipes", under(root.path, real), real, catalog.COMPUTE))
    if "gds" in features:
        for path in catalog.GDS_FILES:
            sources = (under(prefix, path) for prefix in (settings.driver_root, settings.host_root))
            if source := next(filter(os.path.exists, sources), None):
                found.append(
                    DriverFile("directory" if os.path.isdir(source) else "data", source, path, ("gds",))
                )
    return tuple(found)


def _locate(root: Root, path: str) -> tuple[str, os.stat_result | None]:
    try:
        return root.locate(path)
    except OSError:
        return path, None
