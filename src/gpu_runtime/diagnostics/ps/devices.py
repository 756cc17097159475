"""What the node has to say about the devices that are held. A sick node must not hide their holders."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.ps.model import Device, Slot
from gpu_runtime.node import procfs
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.model import Gpu


def describe_devices(settings: Settings, slots: set[Slot], warnings: list[str]) -> dict[Slot, Device]:
    if not slots:  # NVML wakes idle GPUs
        return {}
    try:
        gpus = load_node(settings, Scope(mig=True), [], fresh=True).gpus
    except (Refusal, OSError) as error:
        warnings.append(f"devices are shown without their indices and health: {reason(error)}")
        known = {
            each.minor: Gpu(-1, each.minor, each.uuid or "", each.bus_id, each.model)
            for each in procfs.list_gpus(settings.host_root)
            if each.minor is not None
        }
        return {slot: Device(slot, "unknown", known.get(slot.minor)) for slot in slots}
    by_minor = {gpu.minor: gpu for gpu in gpus}
    return {slot: _describe(slot, by_minor) for slot in slots}


def _describe(slot: Slot, gpus: dict[int, Gpu]) -> Device:
    gpu = gpus.get(slot.minor)
    if gpu is None:
        # A GPU can fail so badly that the driver no longer tells its minor.
        return Device(slot, "unknown" if any(minor < 0 for minor in gpus) else "gone")
    if gpu.fault:
        return Device(slot, "failed", gpu)
    mig = next(
        (each for each in gpu.mig_devices if (each.gpu_instance, each.compute_instance) == slot.instance),
        None,
    )
    return Device(slot, "gone" if slot.instance and mig is None else "ok", gpu, mig)
