"""`gpu-runtime-ctl list`: the node's GPUs and MIG devices."""

from __future__ import annotations

import sys

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cli.ctl import cells
from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_table, print_warnings
from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.ps.ask import ask_service
from gpu_runtime.diagnostics.ps.document import Json
from gpu_runtime.diagnostics.settings import settings_despite_errors
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.model import Accelerator, Gpu, Node, accelerators_of, outages_of
from gpu_runtime.node.vendors import vendors_of
from gpu_runtime.node.view import warn_if_confined
from gpu_runtime.plan.select import names_of
from gpu_runtime.request.model import Vendor

_USE_HEADINGS = ("STATE", "USED", "UTIL", "USERS")
_USE_FIELDS = ("state", "memory_used_bytes", "utilization_percent", "processes", "holders")


def list_gpus(as_json: JsonFlag = False) -> None:
    """Show this node's GPUs and MIG devices.

    A request can name one by its index, its UUID or its PCI address. With the node service, it also shows
    which are free, and who uses the others.

    \b
    Examples:
      gpu-runtime-ctl list
      gpu-runtime-ctl list --json | jq -r '.gpus[].uuid'
    """
    warnings: list[str] = []
    settings = settings_despite_errors(warnings)
    warn_if_confined(settings, warnings)
    print_warnings(warnings)
    warnings = []
    (first, node), *others = _load_nodes(settings, warnings).items()
    served = None if first.only_nodes else ask_service(settings, warnings)
    print_warnings([*warnings, *(served["warnings"] if served else ())])
    uses = _uses(served) if served else {}
    if as_json:
        further = [_report(vendor, other, {}) for vendor, other in others]
        print_json(_report(first, node, uses) | {"service": bool(served), "other_vendors": further})
        return
    _print_node(first, node, uses if served else None)
    for vendor, other in others:
        print()
        _print_node(vendor, other, None)
    if not served and not first.only_nodes:
        cells.note_missing("holders, usage and free GPUs")


def _load_nodes(settings: Settings, warnings: list[str]) -> dict[Vendor, Node]:
    """Loads each vendor's GPUs. Only the first vendor's refusal stops the command."""
    nodes: dict[Vendor, Node] = {}
    for vendor in vendors_of(settings):
        try:
            nodes[vendor] = load_node(settings, Scope(mig=True, vendor=vendor), [], fresh=True)
        except Refusal as refusal:
            if not nodes:
                raise
            warnings.append(str(refusal))
    return nodes


def _print_node(vendor: Vendor, node: Node, uses: dict[str, Json] | None) -> None:
    """Prints one vendor's GPUs. `uses` is None without the node service."""
    about = f"for {vendor.variable}" if vendor.only_nodes else f"CUDA {node.cuda_version}"
    print(f"Driver {node.driver.version}, {about}")
    headings: tuple[str, ...] = ("INDEX", "UUID", "NAME", "MEMORY", "PCI ADDRESS", "NUMA", "DEVICE")
    rows = [row for gpu in node.gpus for row in _rows(gpu, node.devices.paths_of(gpu)[0])]
    if uses is not None:
        headings += _USE_HEADINGS
        pairs = zip(rows, accelerators_of(node.gpus), strict=True)
        rows = [row + _use_cells(uses.get(accelerator.uuid)) for row, accelerator in pairs]
    print_table(headings, rows)
    for outage in outages_of(node.gpus):
        print(outage)


def _uses(served: Json) -> dict[str, Json]:
    """Gives the service's devices with their holders, by UUID: in a job, our indices are not the service's."""
    uses = {device["uuid"]: device | {"holders": []} for device in served["devices"] if device["uuid"]}
    for holder in served["holders"]:
        if use := uses.get(holder["device"]["uuid"]):
            use["holders"].append({field: value for field, value in holder.items() if field != "device"})
    return uses


def _use_cells(use: Json | None) -> tuple[str, ...]:
    if use is None:
        return ("-",) * len(_USE_HEADINGS)
    # Not those that only could open it, as every monitor and privileged container can.
    containers = [row["container"] for row in use["holders"] if row["has_hold"] or row["memory_used_bytes"]]
    users = [_user(one, one["name"] or cells.short_id(one["id"])) for one in containers]
    users += [_user(process, process["command"]) for process in cells.host_processes(use)]
    used, utilization = cells.mebibytes(use["memory_used_bytes"]), cells.percent(use["utilization_percent"])
    return tuple(map(cells.cell, (use["state"], used, utilization, ",".join(users))))


def _user(subject: Json, name: str | None) -> str:
    """Names a container or a process, after its owner if that is known."""
    if subject["hidden"]:
        return cells.HIDDEN
    return "/".join(filter(None, (cells.owner_of(subject), name or str(subject["pid"]))))


def _use_fields(use: Json | None) -> Json:
    return {field: use[field] if use else None for field in _USE_FIELDS}


def _memory(size: int) -> str:
    return f"{size >> 20} MiB" if size else "-"


def _rows(gpu: Gpu, path: str) -> list[tuple[str, ...]]:
    states = {"failed": gpu.fault, "drained": gpu.drain, "MIG on": gpu.mig_enabled}
    name = gpu.name + next((f" ({state})" for state, holds in states.items() if holds), "")
    numa = "-" if gpu.numa_node is None else str(gpu.numa_node)
    rows: list[tuple[str, ...]] = [
        (str(gpu.index), gpu.uuid or "-", name, _memory(gpu.memory), gpu.bus_id, numa, path)
    ]
    for mig in gpu.mig_devices:
        branch = ("└ " if mig is gpu.mig_devices[-1] else "├ ") if sys.stdout.isatty() else "  "
        index = branch + Accelerator(gpu, mig).name
        profile = f"MIG {mig.profile}" + (" (failed)" if mig.fault else "")
        rows.append((index, mig.uuid, profile, _memory(mig.memory), "", "", ""))
    return rows


def _report(vendor: Vendor, node: Node, uses: dict[str, Json]) -> dict[str, object]:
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
            **_use_fields(uses.get(gpu.uuid)),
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
                    **_use_fields(uses.get(mig.uuid)),
                }
                for mig in gpu.mig_devices
            ],
        }
        for gpu in node.gpus
    ]
    return {
        "vendor": vendor.name,
        "driver_version": node.driver.version,
        "cuda_version": node.cuda_version,
        "gpus": gpus,
    }
