"""What `nvidia-container-cli info` and `list` print, which other programs parse."""

from __future__ import annotations

from gpu_runtime.config.settings import Settings
from gpu_runtime.node import procfs
from gpu_runtime.node.model import BRANDS, Node, imex_path, mig_capabilities, nvml_bus_id
from gpu_runtime.plan.devices import node_paths, shared_devices
from gpu_runtime.plan.select import select_accelerators
from gpu_runtime.request.model import Request


def info(node: Node, *, csv: bool) -> str:
    """Describes the driver and each working GPU, as labelled lines or as two CSV tables."""
    driver = {"NVRM version": node.driver.version, "CUDA version": node.cuda_version}
    gpus = [
        {
            "Device Index": str(gpu.index),
            "Device Minor": str(gpu.minor),
            "Model": gpu.name,
            "Brand": BRANDS[gpu.brand].container_cli,
            "GPU UUID": gpu.uuid,
            "Bus Location": nvml_bus_id(gpu.bus_id).rjust(16, "0"),
            "Architecture": gpu.compute_capability,
        }
        for gpu in node.gpus
        if not gpu.fault
    ]
    if csv:
        return "\n\n".join(_csv_table(rows) for rows in ([driver], gpus) if rows)
    blocks = ([f"{label + ':':15} {value}" for label, value in block.items()] for block in (driver, *gpus))
    return "\n\n".join(map("\n".join, blocks))


def _csv_table(rows: list[dict[str, str]]) -> str:
    heading = ",".join(rows[0])
    return "\n".join([heading, *(",".join(row.values()) for row in rows)])


def paths(node: Node, request: Request, settings: Settings, kinds: set[str] | None) -> list[str]:
    """Lists the host's nodes and files, without the driver root. `kinds` are the flags given, or None for all."""
    found = _device_paths(node, request) if kinds is None or "device" in kinds else []
    found += [imex_path(channel) for channel in request.imex_channels]
    for name in ("config", "monitor"):
        if f"mig-{name}" in request.features:
            found += _capability_paths(node, name)
    files = [file for file in (*node.driver.files, *node.services) if not request.leaves_out(file.path)]
    groups = {
        "binaries": [file.source for file in files if file.kind == "program"],
        "libraries": [library.source for library in node.driver.libraries if library.bits == 64],
        "compat32": [library.source for library in node.driver.libraries if library.bits == 32],
        "ipcs": [file.source for file in files if file.kind in ("socket", "pipes")],
        "firmwares": [file.source for file in files if file.kind == "firmware"],
    }
    root = settings.driver_root.rstrip("/")
    for kind, sources in groups.items():
        if kinds is None or (kind in kinds and (kind != "compat32" or "libraries" in kinds)):
            found += ["/" + source.removeprefix(root + "/").lstrip("/") for source in sources]
    return list(dict.fromkeys(found))


def _device_paths(node: Node, request: Request) -> list[str]:
    """Lists the planner's nodes in NVIDIA's order: the shared ones, the GPUs', and then the MIG instances'."""
    accelerators = select_accelerators(request, node, [])
    found = [device.node.path for device in shared_devices(request, node)]
    found += [node_paths(node, accelerator)[0] for accelerator in accelerators]
    names = (name for gpu, mig in accelerators if mig for name in mig_capabilities(gpu, mig))
    return found + [path for name in names for path in _capability_paths(node, name)]


def _capability_paths(node: Node, name: str) -> list[str]:
    """Gives a MIG capability's file in procfs and then its node, or nothing if the driver lacks it."""
    if name not in node.devices.capabilities:
        return []
    return [f"{procfs.PROC_DIR}/{procfs.capability_file(name)}", node.devices.capabilities[name]]
