from __future__ import annotations

import re
import sys
from collections.abc import Callable

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_table, print_warnings
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.diagnostics.ps.find import find_holders
from gpu_runtime.diagnostics.ps.model import Device, Holding
from gpu_runtime.kubernetes.common.podresources import Resources, list_resources

_LONGEST_CELL = 320  # a namespace and a pod's name


def ps(as_json: JsonFlag = False) -> None:
    """Show which running container holds which GPU or MIG device, under any engine.

    A container holds a device if it can open it, whether or not it is using it. Without root, only your
    own containers are shown.

    \b
    Examples:
      sudo gpu-runtime-ctl ps
      sudo gpu-runtime-ctl ps | grep shared
      sudo gpu-runtime-ctl ps --json | jq '.holders[] | select(.device.index == "0")'
    """
    settings = load_settings(find_config())
    report = find_holders(settings)
    if any(each.container.pod for each in report.holdings):
        try:
            resources = list_resources(settings.kubelet_root_dir)
            report = report._replace(holdings=[_with_allocation(each, resources) for each in report.holdings])
        except Refusal as refusal:
            report.warnings.append(f"allocations are not shown: {refusal}")
    if as_json:
        holders = [_record(holding) for holding in report.holdings]
        print_json({"holders": holders, "complete": report.complete, "warnings": report.warnings})
        return
    print_warnings(report.warnings)
    if not report.holdings and sys.stdout.isatty():
        print("No running container holds a GPU." if report.complete else "No visible container holds a GPU.")
        return
    columns = dict(_COLUMNS)
    if not any(holding.container.pod for holding in report.holdings):
        del columns["POD"]
    if sys.stdout.isatty():  # it would take half of the width
        del columns["UUID"]
    print_table(list(columns), [[_cell(read(each)) for read in columns.values()] for each in report.holdings])


def _with_allocation(holding: Holding, resources: dict[tuple[str, str, str], Resources]) -> Holding:
    pod, uuid = holding.container.pod, holding.device.uuid
    given = pod and resources.get((pod.namespace, pod.name, pod.container))
    if not given or not uuid:
        return holding
    return holding._replace(allocated=given.allocated(uuid))


def _cell(text: str | None) -> str:
    """One word of printable ASCII, so that no name can steer a terminal or pass for further columns."""
    if not text:
        return "-"
    text = text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
    return text.encode("unicode_escape").decode().replace(" ", r"\x20")


def _label(device: Device) -> str:
    """Its index, or for one that has none, the kernel's numbers."""
    if device.name:
        return device.name
    gpu = str(device.gpu.index) if device.gpu and device.gpu.index >= 0 else f"nvidia{device.slot.minor}"
    return gpu + (":gi{}/ci{}".format(*device.slot.instance) if device.slot.instance else "")


def _short(container_id: str) -> str:
    return container_id[:12] if re.fullmatch("[0-9a-f]{64}", container_id) else container_id


def _notes(holding: Holding) -> str:
    notes = {
        "shared": bool(holding.shared_with),
        holding.device.state: holding.device.state != "ok",
        "unallocated": holding.allocated is False,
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


def _record(holding: Holding) -> dict[str, object]:
    container, device, pod = holding.container, holding.device, holding.container.pod
    gpu, instance = device.gpu, device.slot.instance
    mig = None
    if instance:
        profile = device.mig.profile if device.mig else None
        mig = {"profile": profile, "gpu_instance": instance[0], "compute_instance": instance[1]}
    return {
        "device": {
            "index": device.name,
            "uuid": device.uuid,
            "state": device.state,
            "gpu_uuid": (gpu.uuid or None) if gpu else None,
            "bus_id": gpu.bus_id if gpu else None,
            "minor": device.slot.minor,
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
        "shared": bool(holding.shared_with),
        "shared_with": holding.shared_with,
    }
