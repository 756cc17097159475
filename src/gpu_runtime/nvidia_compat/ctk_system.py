"""`nvidia-ctk system create-device-nodes` and `create-dev-char-symlinks`."""

from __future__ import annotations

import os
import sys
from functools import partial

from gpu_runtime.base import flags
from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.flags import Flag
from gpu_runtime.config.load import load_settings, with_roots
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import files
from gpu_runtime.node import procfs
from gpu_runtime.node.devices import existing_node, make_char_link, make_node, read_devices
from gpu_runtime.node.model import DeviceNode
from gpu_runtime.node.modules import load_module, no_driver
from gpu_runtime.nvidia_compat import Values, parse_flags
from gpu_runtime.nvidia_compat.ctk import Context

_COMMON = [
    Flag("driver-root root", variable="NVIDIA_DRIVER_ROOT"),
    Flag("dev-root", variable="NVIDIA_DEV_ROOT"),
    Flag("load-kernel-modules", "switch"),
    Flag("dry-run", "switch"),
]
_NODE_FLAGS = [Flag("control-devices", "switch")]
_LINK_FLAGS = [
    Flag("dev-char-path", variable="DEV_CHAR_PATH"),
    Flag("create-all", "switch"),
    Flag("create-device-nodes", "switch"),
]
_NODE_DIRS = ("/dev", "/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels")


def run(context: Context, arguments: list[str]) -> None:
    nodes, links = partial(_create_nodes, context), partial(_create_links, context)
    verbs = {"create-device-nodes": nodes, "create-dev-char-symlinks": links}
    flags.dispatch("nvidia-ctk system", verbs, arguments)


def _prepare(context: Context, verb: str, own: list[Flag], arguments: list[str]) -> tuple[Values, Settings]:
    """Parses a verb's flags and the common ones, and loads the kernel modules if they ask for that."""
    values = parse_flags("nvidia-ctk system", verb, [*_COMMON, *own], arguments)
    dev_root = values["dev-root"] or values["driver-root"]
    settings = with_roots(load_settings(context.config), values["driver-root"], dev_root)
    for module in ("nvidia", "nvidia-uvm", "nvidia-modeset") if values["load-kernel-modules"] else ():
        if values["dry-run"]:
            print(f"Would load {module}", file=sys.stderr)
        elif problem := load_module(settings._replace(load_kernel_modules=True), module):
            cause = f"cannot load the kernel module {module}: {problem}"
            raise Refusal(cause, cure="Run `gpu-runtime-ctl doctor` as root.", code="node.module-not-loaded")
    return values, settings


def _known_nodes(settings: Settings, *, of_gpus: bool) -> list[DeviceNode]:
    """Lists the control nodes that the driver offers, and with `of_gpus` those of each GPU and MIG instance.

    It reads procfs alone, since this runs early in a boot, and NVML needs these very nodes.
    """
    if procfs.driver_version(settings.host_root) is None:
        raise no_driver(settings, "")
    gpus = procfs.list_gpus(settings.host_root) if of_gpus else []
    features = frozenset(["mig-config"] if of_gpus else [])
    nodes = read_devices(settings, gpus, drm=True, features=features, imex_channels=()).nodes
    return [node for path, node in nodes.items() if path.startswith("/dev/nvidia")]


def _existing_nodes(dev_root: str) -> list[DeviceNode]:
    """Lists the driver's nodes that the host has."""
    paths = [f"{top}/{name}" for top in _NODE_DIRS for name in files.list_names(files.under(dev_root, top))]
    nodes = (existing_node(dev_root, path) for path in paths if path.startswith("/dev/nvidia"))
    return [node for node in nodes if node]


def _make_control_nodes(settings: Settings, dry_run: bool) -> None:
    for node in _known_nodes(settings, of_gpus=False):
        if not node.exists:
            print(f"{'Would create' if dry_run else 'Creating'} {node.source}", file=sys.stderr)
            if not dry_run:
                make_node(node)


def _create_nodes(context: Context, arguments: list[str]) -> None:
    values, settings = _prepare(context, "create-device-nodes", _NODE_FLAGS, arguments)
    if values["control-devices"]:
        _make_control_nodes(settings, values["dry-run"])


def _create_links(context: Context, arguments: list[str]) -> None:
    values, settings = _prepare(context, "create-dev-char-symlinks", _LINK_FLAGS, arguments)
    if values["create-device-nodes"]:
        _make_control_nodes(settings, values["dry-run"])
    nodes = _existing_nodes(settings.dev_root)
    nodes += _known_nodes(settings, of_gpus=True) if values["create-all"] else []
    directory = os.path.abspath(values["dev-char-path"] or files.under(settings.host_root, "/dev/char"))
    for node in nodes:
        if values["dry-run"]:
            print(f"Would link {directory}/{node.major}:{node.minor} to {node.source}", file=sys.stderr)
        else:
            make_char_link(node, directory)
