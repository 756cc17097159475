"""What `nvidia-container-cli info` and `list` print, which other programs parse."""

from __future__ import annotations

from gpu_runtime.config.settings import Settings
from gpu_runtime.node import procfs
from gpu_runtime.node.devices import CONTROL, MODESET, UVM
from gpu_runtime.node.model import Node, gpu_path, imex_path, mig_capabilities
from gpu_runtime.plan.select import select_accelerators
from gpu_runtime.request.model import Request

_SPELLINGS = "NVS GRID GeForce TITAN vApps vPC vCS vWS CloudGaming QuadroRTX NvidiaRTX GeForceRTX TitanRTX"
_BRANDS = {name.lower(): name for name in _SPELLINGS.split()}


def info(node: Node, *, csv: bool) -> str:
    driver = {"NVRM version": node.driver.version, "CUDA version": node.cuda_version}
    gpus = [
        {
            "Device Index": str(gpu.index),
            "Device Minor": str(gpu.minor),
            "Model": gpu.name,
            "Brand": _BRANDS.get(gpu.brand, gpu.brand.capitalize()),
            "GPU UUID": gpu.uuid,
            "Bus Location": gpu.bus_id.rjust(16, "0"),
            "Architecture": gpu.compute_capability,
        }
        for gpu in node.gpus
        if not gpu.fault
    ]
    if csv:
        tables = [[list(rows[0]), *(list(row.values()) for row in rows)] for rows in ([driver], gpus) if rows]
        return "\n\n".join("\n".join(map(",".join, table)) for table in tables)
    return "\n\n".join(
        "\n".join(f"{label + ':':15} {value}" for label, value in block.items()) for block in (driver, *gpus)
    )


def paths(node: Node, request: Request, settings: Settings, kinds: set[str] | None) -> list[str]:
    """Without the driver root. `kinds` are the flags that were given, or None for everything."""
    found = _device_paths(node, request) if kinds is None or "device" in kinds else []
    found += [imex_path(channel) for channel in request.imex_channels]
    for name in ("config", "monitor"):
        if f"mig-{name}" in request.features:
            found += _capability_paths(node, name)
    files = [file for file in (*node.driver.files, *node.services) if not request.leaves_out(file.path)]
    groups = {
        "binaries": [each.source for each in files if each.kind == "program"],
        "libraries": [each.source for each in node.driver.libraries if each.bits == 64],
        "compat32": [each.source for each in node.driver.libraries if each.bits == 32],
        "ipcs": [each.source for each in files if each.kind in ("socket", "pipes")],
        "firmwares": [each.source for each in files if each.kind == "firmware"],
    }
    root = settings.driver_root.rstrip("/")
    for kind, sources in groups.items():
        if kinds is None or (kind in kinds and (kind != "compat32" or "libraries" in kinds)):
            found += ["/" + source.removeprefix(root + "/").lstrip("/") for source in sources]
    return list(dict.fromkeys(found))


def _device_paths(node: Node, request: Request) -> list[str]:
    grants = select_accelerators(request, node, [])
    found = [path for path in (CONTROL, *UVM, MODESET) if path in node.devices.nodes]
    found += [gpu_path(grant.gpu) for grant in grants]
    names = (name for grant in grants if grant.mig for name in mig_capabilities(grant.gpu, grant.mig))
    return found + [path for name in names for path in _capability_paths(node, name)]


def _capability_paths(node: Node, name: str) -> list[str]:
    if name not in node.devices.capabilities:
        return []
    return [f"{procfs.PROC_DIR}/{procfs.capability_file(name)}", node.devices.capabilities[name]]
