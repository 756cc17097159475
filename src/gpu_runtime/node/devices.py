"""Device nodes. The kernel says which numbers they have, whether or not the host has made them yet."""

from __future__ import annotations

import os
import stat

from gpu_runtime.base.versions import is_number
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.files import list_names, read_text, status_of, under
from gpu_runtime.node import procfs
from gpu_runtime.node.model import DeviceNode, Devices, Gpu, gpu_path, imex_path, mig_capabilities
from gpu_runtime.request.features import FEATURES, MIG_FEATURES

CONTROL = "/dev/nvidiactl"
MODESET = "/dev/nvidia-modeset"
UVM = ("/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")

_USUAL_GPU_MAJOR = 195


def _number(fields: dict[str, str], name: str, default: int) -> int:
    return int(fields[name]) if is_number(fields.get(name, "")) else default


def existing_node(dev_root: str, path: str) -> DeviceNode | None:
    source = under(dev_root, path)
    status = status_of(source)
    if status is None or not stat.S_ISCHR(status.st_mode):
        return None
    numbers = os.major(status.st_rdev), os.minor(status.st_rdev)
    return DeviceNode(path, source, *numbers, status.st_mode & 0o777, status.st_uid, status.st_gid)


def read_devices(
    settings: Settings,
    gpus: tuple[Gpu, ...],
    *,
    drm: bool,
    features: frozenset[str],
    imex_channels: tuple[int, ...],
) -> Devices:
    host, dev_root = settings.host_root, settings.dev_root
    majors = procfs.majors(host)
    params = procfs.read_fields(host, "params")
    access = (
        _number(params, "DeviceFileMode", 0o666),
        _number(params, "DeviceFileUID", 0),
        _number(params, "DeviceFileGID", 0),
    )
    nodes: dict[str, DeviceNode] = {}

    def add(path: str, major: int, minor: int, access: tuple[int, int, int] = access) -> str:
        node = existing_node(dev_root, path)
        # A node can outlive its numbers: a module gets a new major each time it is loaded.
        if node is None or (node.major, node.minor) != (major, minor):
            node = DeviceNode(path, under(dev_root, path), major, minor, *access, exists=False)
        nodes[path] = node
        return path

    gpu_major = majors.get("nvidia") or majors.get("nvidia-frontend") or _USUAL_GPU_MAJOR
    add(CONTROL, gpu_major, 255)
    for gpu in gpus:
        if gpu.minor >= 0:
            add(gpu_path(gpu), gpu_major, gpu.minor)
    if "nvidia-uvm" in majors:
        for minor, path in enumerate(UVM):
            add(path, majors["nvidia-uvm"], minor, (0o666, 0, 0))
    if drm and ("nvidia-modeset" in majors or "nvidia_modeset" in procfs.loaded_modules(host)):
        add(MODESET, gpu_major, 254)
    if "nvidia-caps-imex-channels" in majors:
        for channel in imex_channels:
            add(imex_path(channel), majors["nvidia-caps-imex-channels"], channel)

    capabilities = {}
    if "nvidia-caps" in majors:
        for name, (minor, mode) in _capabilities(host, gpus, features).items():
            path = f"/dev/nvidia-caps/nvidia-cap{minor}"
            capabilities[name] = add(path, majors["nvidia-caps"], minor, (mode, 0, 0))

    drm_paths: dict[str, tuple[str, ...]] = {}
    for gpu in gpus if drm else ():
        found = _drm_nodes(settings, gpu)
        nodes.update({node.path: node for node in found})
        drm_paths[gpu.bus_id] = tuple(node.path for node in found)

    feature_paths = {}
    for feature in features - MIG_FEATURES:
        found = _feature_nodes(dev_root, feature)
        nodes.update({node.path: node for node in found})
        feature_paths[feature] = tuple(node.path for node in found)
    return Devices(nodes, drm_paths, capabilities, feature_paths)


def _capabilities(host: str, gpus: tuple[Gpu, ...], features: frozenset[str]) -> dict[str, tuple[int, int]]:
    """Minor and mode, by name."""
    found = {}
    names = [name for gpu in gpus for mig in gpu.mig_devices for name in mig_capabilities(gpu, mig)]
    if features & MIG_FEATURES:
        names += ["config", "monitor"]
        # A manager must reach the instances that are made after it starts.
        prefixes = tuple(f"gpu{gpu.minor}/" for gpu in gpus if gpu.mig_capable)
        found = {
            name: (minor, 0o444)
            for name, minor in procfs.mig_minors(host).items()
            if name.startswith(prefixes)
        }
    for name in names:
        fields = procfs.read_fields(host, procfs.capability_file(name))
        if (minor := _number(fields, "DeviceFileMinor", -1)) >= 0:
            found[name] = minor, _number(fields, "DeviceFileMode", 0o400)
    return found


def _drm_nodes(settings: Settings, gpu: Gpu) -> list[DeviceNode]:
    directory = procfs.pci_path(settings.host_root, gpu.bus_id) + "/drm"
    found = []
    for name in list_names(directory):
        if not name.startswith(("card", "renderD")):
            continue
        path = f"/dev/dri/{name}"
        major, _, minor = (read_text(f"{directory}/{name}/dev") or "").strip().partition(":")
        if node := existing_node(settings.dev_root, path):
            found.append(node)
        elif is_number(major) and is_number(minor):
            found.append(
                DeviceNode(path, under(settings.dev_root, path), int(major), int(minor), 0o660, exists=False)
            )
    return found


def _feature_nodes(dev_root: str, feature: str) -> list[DeviceNode]:
    return [
        node
        for directory, prefix in FEATURES[feature].nodes
        for name in list_names(under(dev_root, directory))
        if name.startswith(prefix) and (node := existing_node(dev_root, f"{directory}/{name}"))
    ]
