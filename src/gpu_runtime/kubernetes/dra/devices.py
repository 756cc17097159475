"""Describes GPUs and MIG devices as a ResourceSlice does, in the names of NVIDIA's driver. Pure."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

from gpu_runtime.kubernetes.common.names import GPU_DRA, mig_prefix
from gpu_runtime.node.health.faults import Fault
from gpu_runtime.node.mig.model import Placement
from gpu_runtime.node.model import BRANDS, Accelerator, Gpu, Node

_STANDARD = "resource.kubernetes.io/"
_LONGEST_VALUE = 64
# By NVML's number, as go-nvlib's GetArchitectureAsString spells them.
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}


class SliceDevice(NamedTuple):
    """An accelerator, and how a ResourceSlice describes it."""

    accelerator: Accelerator
    entry: dict[str, Any]
    """Its item in spec.devices."""
    placement: Placement | None = None
    """Where it is made on demand, under dynamic MIG. Until then `accelerator` is the part of the GPU that it needs."""

    @property
    def exists(self) -> bool:
        return self.placement is None or self.accelerator.mig is not None


def describe(node: Node, gpu: Gpu, details: dict[str, Any], pcie_root: str) -> list[SliceDevice]:
    """Describes a GPU or, if it is in MIG mode, its MIG devices.

    `details` is NVML's answer about it. A MIG device that is not in there is left out, since its name needs them.
    """
    attributes: dict[str, Any] = {
        "type": string("gpu"),
        "uuid": string(gpu.uuid),
        "productName": string(gpu.name),
        "brand": string(BRANDS[gpu.brand].dra),
        "architecture": string(_ARCHITECTURES.get(details["architecture"], "Unknown")),
        "cudaComputeCapability": _version(gpu.compute_capability),
        "driverVersion": _version(node.driver.version),
        "cudaDriverVersion": _version(node.cuda_version),
        **({f"{_STANDARD}pciBusID": string(gpu.bus_id)} if ":" in gpu.bus_id else {}),
    }
    if pcie_root:
        attributes[f"{_STANDARD}pcieRoot"] = string(pcie_root)
    if gpu.numa_node is not None:
        attributes[f"{_STANDARD}numaNode"] = {"int": gpu.numa_node}
    if not gpu.mig_enabled:
        # A GPU that shares the system's memory, as GB10 does, has no figure. NVIDIA's driver leaves it out too.
        capacity = {"memory": gpu.memory} if gpu.memory else {}
        return [_device(Accelerator(gpu), gpu_name(gpu), attributes, capacity)]

    devices = []
    sharers = Counter((mig.gpu_instance, mig.profile) for mig in gpu.mig_devices)
    for mig in gpu.mig_devices:
        if not (found := details["migs"].get(mig.uuid)) or not mig.profile:
            continue
        name = mig_name(gpu, mig.profile, found["profile_id"], found["start"])
        # NVIDIA's names do not tell like compute instances of one GPU instance apart.
        if sharers[mig.gpu_instance, mig.profile] > 1:
            name += f"-ci{mig.compute_instance}"
        own = {"type": "mig", "uuid": mig.uuid, "parentUUID": gpu.uuid, "profile": mig.profile}
        slices = {f"memorySlice{found['start'] + offset}": 1 for offset in range(found["size"])}
        devices.append(
            _device(
                Accelerator(gpu, mig),
                name,
                attributes | {key: string(value) for key, value in own.items()},
                {"memory": mig.memory, **found["capacity"], **slices},
            )
        )
    return devices


def mig_name(gpu: Gpu, profile: str, profile_id: int, start: int) -> str:
    spelt = re.sub("[^a-z0-9]", "-", profile.lower().replace(".", ""))
    return f"{mig_prefix(gpu.minor)}{spelt}-{profile_id}-{start}"


def device_class(device: SliceDevice) -> str:
    return "mig.nvidia.com" if device.accelerator.mig or device.placement else GPU_DRA.driver


def tainted(entry: dict[str, Any], fault: Fault | None) -> dict[str, Any]:
    """Adds the taint that keeps new claims off a device with a fault. `xid` and `gpu-lost` are NVIDIA's keys."""
    if not fault:
        return entry
    taint = {"key": f"{GPU_DRA.driver}/{'drained' if fault.is_drain else 'gpu-lost'}"}
    if fault.xid is not None:
        taint = {"key": f"{GPU_DRA.driver}/xid", "value": str(fault.xid)}
    return entry | {"taints": [taint | {"effect": "NoSchedule"}]}


def gpu_name(gpu: Gpu) -> str:
    """Names a whole GPU by its minor, or by its index on a platform that has no minors."""
    return f"gpu-{gpu.minor if gpu.minor >= 0 or gpu.fault else gpu.index}"


def _device(
    accelerator: Accelerator, name: str, attributes: dict[str, Any], capacity: dict[str, int]
) -> SliceDevice:
    entry: dict[str, Any] = {"name": name, "attributes": attributes}
    if capacity:
        entry["capacity"] = quantities(capacity)
    return SliceDevice(accelerator, entry)


def string(text: str) -> dict[str, str]:
    return {"string": text[:_LONGEST_VALUE]}


def _version(text: str) -> dict[str, str]:
    """Spells a version as strict semver, which has three numbers and no leading zeros."""
    numbers = [*map(int, re.findall("[0-9]+", text)), 0, 0, 0]
    return {"version": ".".join(map(str, numbers[:3]))}


def quantities(amounts: dict[str, int]) -> dict[str, dict[str, str]]:
    return {name: {"value": _quantity(amount)} for name, amount in amounts.items()}


def _quantity(amount: int) -> str:
    """Spells a number as the API server would store it, with the largest binary suffix that divides it."""
    for power, suffix in ((40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")):
        if amount and amount % (1 << power) == 0:
            return f"{amount >> power}{suffix}"
    return str(amount)
