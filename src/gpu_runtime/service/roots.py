"""Where a service reads the driver, and where the host has it. In a container the two differ."""

from __future__ import annotations

import os
from typing import NamedTuple

from gpu_runtime.config.load import with_roots
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import is_within, under
from gpu_runtime.node.model import Node
from gpu_runtime.plan.image import DRIVER_DIRS

_USUAL_MOUNT = "/driver-root"
_GRANTED_DRIVER = DRIVER_DIRS[0]


class Roots(NamedTuple):
    """The roots that the operator gave a service. Those that were not given are empty."""

    driver: str = ""
    """On the host."""
    dev: str = ""
    """On the host."""
    mounted_at: str = ""
    """Where this container has the host's driver root."""


def settings_for(settings: Settings, roots: Roots) -> Settings:
    """Gives the settings with roots that this process can read."""
    mount = roots.mounted_at or (_USUAL_MOUNT if roots.driver else "")
    if os.path.isdir(mount):
        return with_roots(settings, mount)
    if os.path.isdir(_GRANTED_DRIVER) and not os.path.isdir(roots.driver):
        return settings
    return with_roots(settings, roots.driver, roots.dev)


def is_granted(node: Node) -> bool:
    """Whether the driver is the one that gpu-runtime gave this container, whose host paths are unknown."""
    return any(is_within(library.source, _GRANTED_DRIVER) for library in node.driver.libraries)


def host_settings(configured: Settings, seen: Settings, roots: Roots) -> Settings:
    """Gives `seen`, which came from `settings_for`, with the roots as the host spells them."""
    driver = roots.driver or configured.driver_root
    if driver == seen.driver_root:
        return seen._replace(dev_root=roots.dev or seen.dev_root)
    # With the host's root out of sight, the nodes are taken to be in it, as NVIDIA's plugin takes them.
    holds_nodes = seen.dev_root == seen.driver_root
    return seen._replace(driver_root=driver, dev_root=roots.dev or (driver if holds_nodes else "/"))


def on_host(node: Node, seen: Settings, host: Settings) -> Node:
    """Gives the same node, with paths that the host's engine can use."""

    def moved(path: str) -> str:
        if not is_within(path, seen.driver_root):
            return path
        return under(host.driver_root, path.removeprefix(seen.driver_root.rstrip("/")))

    driver = node.driver._replace(
        libraries=tuple(library._replace(source=moved(library.source)) for library in node.driver.libraries),
        files=tuple(file._replace(source=moved(file.source)) for file in node.driver.files),
    )
    nodes = {
        path: device._replace(source=under(host.dev_root, path))
        for path, device in node.devices.nodes.items()
    }
    return node._replace(driver=driver, devices=node.devices._replace(nodes=nodes))
