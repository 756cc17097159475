"""`gpu-runtime-ctl list`: the node's GPUs and MIG devices."""

from __future__ import annotations

import sys

from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_table, print_warnings
from gpu_runtime.diagnostics.settings import settings_despite_errors
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.model import Accelerator, Gpu, Node, gpu_path, outages_of
from gpu_runtime.node.view import warn_if_confined
from gpu_runtime.plan.select import names_of


def list_gpus(as_json: JsonFlag = False) -> None:
    """Show this node's GPUs and MIG devices.

    A request can name one by its index, its UUID or its PCI address.

    \b
    Examples:
      gpu-runtime-ctl list
      gpu-runtime-ctl list --json | jq -r '.gpus[].uuid'
    """
    warnings: list[str] = []
    settings = settings_despite_errors(warnings)
    warn_if_confined(settings, warnings)
    print_warnings(warnings)
    node = load_node(settings, Scope(mig=True), [], fresh=True)
    if as_json:
        print_json(_report(node))
        return
    print(f"Driver {node.driver.version}, CUDA {node.cuda_version}")
    headings = ("INDEX", "UUID", "NAME", "MEMORY", "PCI ADDRESS", "NUMA", "DEVICE")
    print_table(headings, [row for gpu in node.gpus for row in _rows(gpu)])
    for outage in outages_of(node.gpus):
        print(outage)


def _memory(size: int) -> str:
    return f"{size >> 20} MiB" if size else "-"


def _rows(gpu: Gpu) -> list[tuple[str, ...]]:
    states = {"failed": gpu.fault, "drained": gpu.drain, "MIG on": gpu.mig_enabled}
    name = gpu.name + next((f" ({state})" for state, holds in states.items() if holds), "")
    numa = "-" if gpu.numa_node is None else str(gpu.numa_node)
    rows: list[tuple[str, ...]] = [
        (str(gpu.index), gpu.uuid or "-", name, _memory(gpu.memory), gpu.bus_id, numa, gpu_path(gpu))
    ]
    for mig in gpu.mig_devices:
        branch = ("└ " if mig is gpu.mig_devices[-1] else "├ ") if sys.stdout.isatty() else "  "
        index = branch + Accelerator(gpu, mig).name
        profile = f"MIG {mig.profile}" + (" (failed)" if mig.fault else "")
        rows.append((index, mig.uuid, profile, _memory(mig.memory), "", "", ""))
    return rows


def _report(node: Node) -> dict[str, object]:
    gpus = [
        {
            "index": gpu.index,
            "uuid": gpu.uuid or None,
            "name": gpu.name,
            "names": names_of(Accelerator(gpu)),
            "bus_id": gpu.bus_id,
            "minor": gpu.minor,
            "brand": gpu.brand,
            "compute_capability": gpu.compute_capability,
            "memory_bytes": gpu.memory,
            "numa_node": gpu.numa_node,
            "fault": gpu.fault or None,
            "drain": gpu.drain or None,
            "mig_enabled": gpu.mig_enabled,
            "mig_devices": [
                {
                    "index": mig.index,
                    "uuid": mig.uuid,
                    "names": names_of(Accelerator(gpu, mig)),
                    "profile": mig.profile,
                    "gpu_instance": mig.gpu_instance,
                    "compute_instance": mig.compute_instance,
                    "memory_bytes": mig.memory,
                    "fault": mig.fault or None,
                }
                for mig in gpu.mig_devices
            ],
        }
        for gpu in node.gpus
    ]
    return {"driver_version": node.driver.version, "cuda_version": node.cuda_version, "gpus": gpus}
