"""The driver's nodes below /dev."""

import os
import stat
import string
from collections.abc import Iterable
from typing import NamedTuple

from gpu_runtime.simulator import files
from gpu_runtime.simulator.layouts import LAYOUTS
from gpu_runtime.simulator.procfs import GLOBAL_CAPABILITIES, INSTANCE_CAPABILITY_MODE
from gpu_runtime.simulator.state import PRIVATE_DIR, Gpu, State

VIDEO_GROUP, RENDER_GROUP = 44, 109
# The path below /dev, the name in /proc/devices, and the minor.
_CONTROL_NODES = {
    "nvidia": [("nvidiactl", "nvidiactl", 255)],
    "nvidia-modeset": [("nvidia-modeset", "nvidia-modeset", 254)],
    "nvidia-uvm": [("nvidia-uvm", "nvidia-uvm", 0), ("nvidia-uvm-tools", "nvidia-uvm", 1)],
}


class DeviceNode(NamedTuple):
    """A character device. `path` and `link` are below /dev, and `driver` is its name in /proc/devices."""

    path: str
    driver: str
    minor: int
    mode: int
    group: int = 0
    link: str | None = None


def can_make_nodes(state: State) -> bool:
    """Whether we may make device nodes here. It tries one, since root in a user namespace is refused too."""
    trial = state.root / PRIVATE_DIR / "trial-node"
    try:
        os.mknod(trial, stat.S_IFCHR, os.makedev(state.majors["nvidia"], 0))
        os.chown(trial, -1, VIDEO_GROUP)
    except OSError:
        return False
    finally:
        trial.unlink(missing_ok=True)
    return True


def drm_minor(name: str) -> int:
    """Gives the minor of a DRM node, which is the number in its name."""
    return int(name.lstrip(string.ascii_letters))


def all_nodes(state: State) -> list[DeviceNode]:
    """Lists the nodes of a host on which every module is loaded."""
    layout = LAYOUTS[state.layout]
    nodes = [node for module in _CONTROL_NODES for node in control_nodes(state, module)]
    nodes += [_cap_node(minor, mode) for minor, mode in GLOBAL_CAPABILITIES.values()]
    for gpu in state.gpus:
        nodes.append(
            DeviceNode(f"nvidia{gpu.minor}", "nvidia", gpu.minor, layout.node_mode, layout.node_group)
        )
        groups = {"card": layout.node_group or VIDEO_GROUP, "render": RENDER_GROUP}
        for name, (kind, group) in zip(gpu.drm_nodes, groups.items(), strict=True):
            link = f"dri/by-path/pci-{gpu.bus_id}-{kind}"
            nodes.append(DeviceNode(f"dri/{name}", "drm", drm_minor(name), 0o660, group, link))
        nodes += mig_nodes(gpu)
    return nodes


def control_nodes(state: State, module: str) -> list[DeviceNode]:
    """Lists a module's nodes that belong to no one GPU."""
    layout = LAYOUTS[state.layout]
    return [DeviceNode(*node, layout.node_mode, layout.node_group) for node in _CONTROL_NODES[module]]


def mig_nodes(gpu: Gpu) -> list[DeviceNode]:
    """Lists the capability nodes of a GPU's MIG instances."""
    minors = [minor for device in gpu.mig_devices for minor in device.cap_minors]
    return [_cap_node(minor, INSTANCE_CAPABILITY_MODE) for minor in minors]


def create_nodes(state: State, nodes: Iterable[DeviceNode]) -> None:
    """Makes the nodes and their links, unless this simulated node was built without the privilege."""
    if not state.has_device_nodes:
        return
    dev = state.driver_root / "dev"
    for node in nodes:
        path = dev / node.path
        files.make_directory(path.parent)
        path.unlink(missing_ok=True)
        os.mknod(path, stat.S_IFCHR, os.makedev(state.majors[node.driver], node.minor))
        os.chown(path, -1, node.group)
        path.chmod(node.mode)
        if node.link:
            files.write_symlink(dev / node.link, f"../{path.name}")


def remove_nodes(state: State, nodes: Iterable[DeviceNode]) -> None:
    dev = state.driver_root / "dev"
    for node in nodes:
        files.remove(dev / node.path)
        if node.link:
            files.remove(dev / node.link)


def _cap_node(minor: int, mode: int) -> DeviceNode:
    return DeviceNode(f"nvidia-caps/nvidia-cap{minor}", "nvidia-caps", minor, mode)
