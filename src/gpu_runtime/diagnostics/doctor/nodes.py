"""Whether the device nodes exist, with the numbers that the kernel now gives them."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.doctor.finding import (
    FAILURE,
    WARNING,
    Finding,
    listed,
    ok,
)
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.node import procfs
from gpu_runtime.node.devices import existing_node, read_devices
from gpu_runtime.node.model import DeviceNode, Gpu


def made_at_start(settings: Settings) -> bool:
    """Whether a container that root starts brings missing nodes and links into being."""
    params = procfs.read_fields(settings.host_root, "params")
    return settings.create_device_nodes and params.get("ModifyDeviceFiles") != "0"


def check(host: Host) -> Iterator[Finding]:
    settings = host.settings
    # From procfs, since NVML makes the nodes that it misses.
    gpus = tuple(
        Gpu(index, each.minor, "", each.bus_id, each.model)
        for index, each in enumerate(procfs.list_gpus(settings.host_root))
        if each.minor is not None
    )
    devices = read_devices(settings, gpus, drm=False, features=frozenset(), imex_channels=())
    host.nodes = tuple(devices.nodes.values())
    wrong = [node for node in host.nodes if not node.exists]
    stale = {node: found for node in wrong if (found := existing_node(settings.dev_root, node.path))}
    missing = [node for node in wrong if node not in stale]

    status, cure = (
        FAILURE,
        "Make them: create-device-nodes or NVreg_ModifyDeviceFiles keeps gpu-runtime from it.",
    )
    if made_at_start(settings):
        status, cure = (
            WARNING,
            "Root's next GPU container mends this. A rootless one cannot, so make them now.",
        )
    if stale:
        changes = (
            f"{n.source} is {old.major}:{old.minor}, not {n.major}:{n.minor}" for n, old in stale.items()
        )
        yield Finding("nodes.wrong-numbers", status, listed(changes), cure, _remake(list(stale)))
    if missing:
        cause = f"there is no {listed(node.source for node in missing)}"
        yield Finding("nodes.missing", status, cause, cure, _remake(missing))
    if "nvidia-uvm" not in procfs.majors(settings.host_root):
        yield Finding(
            "nodes.no-uvm",
            WARNING if settings.load_kernel_modules else FAILURE,
            "the module nvidia-uvm, which CUDA needs, is not loaded",
            "Load it, or let root's next CUDA container." if settings.load_kernel_modules else "Load it.",
            "sudo modprobe nvidia-uvm",
        )
    elif not wrong:
        yield ok("nodes.ok", f"{len(host.nodes)} device nodes have the kernel's numbers")


def _remake(nodes: list[DeviceNode]) -> str:
    steps = [f"sudo rm -f {shlex.join(node.source for node in nodes)}"]
    for node in nodes:
        path = shlex.quote(node.source)
        steps.append(f"sudo mknod -m {node.mode:o} {path} c {node.major} {node.minor}")
        if node.uid or node.gid:
            steps.append(f"sudo chown {node.uid}:{node.gid} {path}")
    return " && ".join(steps)
