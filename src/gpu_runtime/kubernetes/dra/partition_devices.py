"""Describes a GPU as partitionable devices: each MIG device that it could have, and the counters they share. Pure.

The names are those of NVIDIA's driver, from cmd/gpu-kubelet-plugin/partitions.go.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from gpu_runtime.kubernetes.dra.devices import SliceDevice, mig_name, quantities, string
from gpu_runtime.kubernetes.dra.partitioner import Survey
from gpu_runtime.node.mig.model import Engines, Partitioning, Placement
from gpu_runtime.node.mig.planner import can_coexist
from gpu_runtime.node.model import Accelerator, Gpu

# In the order of Engines.
_CAPACITIES = ("multiprocessors", "copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines")


class Partitionable(NamedTuple):
    """One GPU's part of the pool."""

    devices: list[SliceDevice]
    counter_set: dict[str, Any]


def describe_partitions(
    gpu: Gpu, whole: SliceDevice, static: list[SliceDevice], survey: Survey
) -> Partitionable:
    """Describes an administrator's MIG devices as they are, and then all that fits beside them.

    `whole` is the GPU as it would be described with MIG off, and `static` its present MIG devices.
    """
    now, set_name = survey.now, f"{whole.entry['name']}-counter-set"
    fixed = [instance for instance in now.instances if instance.placement not in survey.claimed]
    taken = [instance.placement for instance in fixed]
    foreign = {
        compute.uuid for one in fixed if one.placement not in survey.left_over for compute in one.compute
    }
    devices = [device for device in static if device.accelerator.uuid in foreign]

    def consuming(entry: dict[str, Any], counters: dict[str, int]) -> dict[str, Any]:
        return entry | {"consumesCounters": [{"counterSet": set_name, "counters": quantities(counters)}]}

    for placement in _in_order_of_preference(now):
        if can_coexist(now, [*taken, placement]):
            entry = consuming(_entry(gpu, whole, placement), _consumption(placement))
            devices.append(SliceDevice(_accelerator(gpu, survey, placement), entry, placement))
    everything = _all_counters(now)
    if survey.can_be_whole and not taken:
        devices.append(SliceDevice(Accelerator(gpu), consuming(whole.entry, everything)))
    free = {
        name: max(0, amount - sum(_consumption(placement).get(name, 0) for placement in taken))
        for name, amount in everything.items()
    }
    return Partitionable(devices, {"name": set_name, "counters": quantities(free)})


def _in_order_of_preference(gpu: Partitioning) -> list[Placement]:
    """The scheduler takes the first device that fits, and the largest profiles fit only at slice 0.

    So the small ones come first, each from its highest placement down.
    """
    profiles = sorted(gpu.profiles, key=lambda profile: (profile.slices, profile.size, profile.name))
    return [
        Placement(profile, start) for profile in profiles for start in sorted(profile.starts, reverse=True)
    ]


def _entry(gpu: Gpu, whole: SliceDevice, placement: Placement) -> dict[str, Any]:
    """It has no `uuid`, so making it changes nothing in the slices."""
    profile = placement.profile
    shared = {key: value for key, value in whole.entry["attributes"].items() if key != "uuid"}
    own = {"type": string("mig"), "parentUUID": string(gpu.uuid), "profile": string(profile.name)}
    return {
        "name": mig_name(gpu, profile.name, profile.id, placement.start),
        "attributes": shared | own,
        "capacity": quantities(
            {"memory": profile.memory, **dict(zip(_CAPACITIES, profile.engines, strict=True))}
        ),
    }


def _accelerator(gpu: Gpu, survey: Survey, placement: Placement) -> Accelerator:
    """Gives the MIG device at a placement or, until that exists, the GPU with only the devices that are in its way.

    It then shares their faults. A failed device may leave the slices, and the scheduler would take its room as free.
    """
    placements = {compute.uuid: one.placement for one in survey.now.instances for compute in one.compute}
    in_the_way = tuple(
        mig for mig in gpu.mig_devices if mig.uuid in placements and placements[mig.uuid].overlaps(placement)
    )
    if in_the_way and placements[in_the_way[0].uuid] == placement:
        return Accelerator(gpu, in_the_way[0])
    return Accelerator(gpu._replace(mig_devices=in_the_way))


def _counters(memory: int, engines: Engines, memory_slices: Iterable[int]) -> dict[str, int]:
    named = {name.replace("_", "-"): amount for name, amount in engines._asdict().items()}
    return {"memory": memory, **named, **{f"memory-slice-{number}": 1 for number in memory_slices}}


def _consumption(placement: Placement) -> dict[str, int]:
    return _counters(placement.profile.memory, placement.profile.engines, placement.memory_slices)


def _all_counters(gpu: Partitioning) -> dict[str, int]:
    end = max(start + profile.size for profile in gpu.profiles for start in profile.starts)
    return _counters(max(profile.memory for profile in gpu.profiles), gpu.engines, range(end))
