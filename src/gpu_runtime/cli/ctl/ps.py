"""`gpu-runtime-ctl ps`: prints who holds which GPU, as a table or as JSON."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable

from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_table, print_warnings
from gpu_runtime.diagnostics.ps.holders import find_holders
from gpu_runtime.diagnostics.ps.report import HeldDevice, Holding
from gpu_runtime.diagnostics.settings import settings_despite_errors

_LONGEST_CELL = 320  # a namespace and a pod's name


def ps(as_json: JsonFlag = False) -> None:
    """Show which running container holds which GPU.

    It covers MIG devices too, and any engine. A container holds a device if it can open it, whether or not
    it is using it. Without root, only your own containers are shown.

    \b
    Examples:
      sudo gpu-runtime-ctl ps
      sudo gpu-runtime-ctl ps | grep shared
      sudo gpu-runtime-ctl ps --json | jq '.holders[] | select(.device.index == "0")'
    """
    warnings: list[str] = []
    report = find_holders(settings_despite_errors(warnings))
    warnings += report.warnings
    if as_json:
        holders = [_as_json(holding) for holding in report.holdings]
        print_json({"holders": holders, "complete": report.complete, "warnings": warnings})
        return
    print_warnings(warnings)
    if not report.holdings and sys.stdout.isatty():
        print("No running container holds a GPU." if report.complete else "No visible container holds a GPU.")
        return
    columns = dict(_COLUMNS)
    if not any(holding.container.pod for holding in report.holdings):
        del columns["POD"]
    if sys.stdout.isatty():  # it would take half of the width
        del columns["UUID"]
    print_table(list(columns), [[_cell(read(row)) for read in columns.values()] for row in report.holdings])


def _cell(text: str | None) -> str:
    """Makes one word of printable ASCII, so that no name can steer a terminal or pass for further columns."""
    if not text:
        return "-"
    text = text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
    return text.encode("unicode_escape").decode().replace(" ", r"\x20")


def _label(device: HeldDevice) -> str:
    """Gives its index, or for one that has none, the kernel's numbers."""
    if device.accelerator:
        return device.accelerator.name
    gpu = f"nvidia{device.id.minor}" if device.gpu_index is None else str(device.gpu_index)
    return gpu + (":gi{}/ci{}".format(*device.id.instance) if device.id.instance else "")


def _short(container_id: str) -> str:
    return container_id[:12] if re.fullmatch("[0-9a-f]{64}", container_id) else container_id


def _notes(holding: Holding) -> str:
    notes = {
        "shared": bool(holding.shared_with),
        holding.device.state: holding.device.state != "ok",
        "drained": bool(holding.device.drain),
        "monitor": holding.monitor,
        "exempt" if holding.exempt else "unallocated": holding.allocated is False,
        "unconfined": holding.confined is False,
    }
    return ",".join(note for note, applies in notes.items() if applies)


_COLUMNS: dict[str, Callable[[Holding], str | None]] = {
    "GPU": lambda row: _label(row.device),
    "UUID": lambda row: row.device.uuid,
    "ENGINE": lambda row: row.container.engine,
    "CONTAINER": lambda row: _short(row.container.id),
    "NAME": lambda row: row.container.name,
    "POD": lambda row: f"{pod.namespace}/{pod.name}" if (pod := row.container.pod) else None,
    "PID": lambda row: str(row.container.pid),
    "NOTES": _notes,
}


def _as_json(holding: Holding) -> dict[str, object]:
    container, device, pod = holding.container, holding.device, holding.container.pod
    gpu, instance = device.gpu, device.id.instance
    mig = None
    if instance:
        profile = device.mig.profile if device.mig else None
        mig = {"profile": profile, "gpu_instance": instance[0], "compute_instance": instance[1]}
    return {
        "device": {
            "index": device.accelerator.name if device.accelerator else None,
            "uuid": device.uuid,
            "state": device.state,
            "fault": device.fault or None,
            "drain": device.drain or None,
            "gpu_uuid": (gpu.uuid or None) if gpu else None,
            "bus_id": gpu.bus_id if gpu else None,
            "minor": device.id.minor,
            "mig": mig,
        },
        "container": {
            "engine": container.engine or None,
            "id": container.id or None,
            "name": container.name or None,
            "pid": container.pid,
            "confined": holding.confined,
        },
        "kubernetes": pod
        and {
            "namespace": pod.namespace or None,
            "pod": pod.name,
            "pod_uid": pod.uid or None,
            "container": pod.container or None,
        },
        "allocated": holding.allocated,
        "exempt": holding.exempt,
        "monitor": holding.monitor,
        "shared": bool(holding.shared_with),
        "shared_with": holding.shared_with,
    }
