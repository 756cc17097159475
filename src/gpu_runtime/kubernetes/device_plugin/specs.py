"""The CDI specs behind the CDI strategies."""

from __future__ import annotations

import os

from gpu_runtime.cdi import generate
from gpu_runtime.kubernetes.common.specs import host_spec, spec_dir, write_spec
from gpu_runtime.kubernetes.device_plugin.config import Config
from gpu_runtime.node.model import Node, imex_path
from gpu_runtime.plan.model import Device
from gpu_runtime.service import roots
from gpu_runtime.service.watcher import Inventory

VENDOR = "k8s.device-plugin.nvidia.com"
_HOOK = "gpu-runtime-hook"


def write_specs(inventory: Inventory, config: Config, channels: tuple[int, ...]) -> list[str]:
    """Gives the names of the extras, which every GPU container gets.

    The specs stay when the plugin ends: the kubelet uses their names whenever a container restarts.
    """
    directory = spec_dir(inventory.settings)
    node = roots.on_host(inventory.node, inventory.settings, inventory.host_settings)
    devices = {
        name: each for name, each in generate.general_devices(node).items() if name not in ("all", "none")
    }
    launcher = config.hook_path if os.path.basename(config.hook_path) == _HOOK else ""
    specs = [host_spec(inventory, f"{VENDOR}/gpu", devices, launcher)]
    extras = [(feature, "all", node.devices.features.get(feature, ())) for feature in config.features]
    extras += [("imex-channel", str(channel), (imex_path(channel),)) for channel in channels]
    extras = [(kind, name, paths) for kind, name, paths in extras if paths]
    specs += [_extra_spec(node, *each) for each in extras]
    for spec in specs:
        write_spec(os.path.join(directory, spec["kind"].replace("/", "-") + ".json"), spec)
    return [f"{VENDOR}/{kind}={name}" for kind, name, _ in extras]


def _extra_spec(node: Node, kind: str, name: str, paths: tuple[str, ...]) -> generate.Document:
    edits = generate.node_edits(Device(node.devices.nodes[path], kind) for path in paths)
    return generate.spec_of(f"{VENDOR}/{kind}", {name: edits})
