"""MIG profiles, and where their instances sit on a GPU."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_runtime.simulator.errors import SimulatorError, check_choice
from gpu_runtime.simulator.state import Gpu, MigDevice

GPU_INSTANCES_PER_GPU = 15
COMPUTE_INSTANCES_PER_GPU_INSTANCE = 8
COMPUTE_SLICES = 7


class MigProfile(NamedTuple):
    """One size of GPU instance."""

    nvml_constant: int  # NVML_GPU_INSTANCE_PROFILE_*, which callers ask by.
    id: int  # What `nvidia-smi mig -lgip` shows, and an instance reports.
    compute_slices: int
    memory_slices: int
    memory_mib: int
    instance_ids: dict[int, int]  # By the first memory slice of each possible placement.


_SEVENTHS = {start: 7 + start for start in range(7)}
_QUARTERS = {0: 3, 2: 4, 4: 5, 6: 6}

# The ids are those of `nvidia-smi mig -lgip` in NVIDIA/mig-parted#139, and the constants are nvml.h's.
# For a GPU of 80 GB. No H100 has a gfx profile; one is here because such instances get DRM nodes.
MIG_PROFILES = {
    "1g.10gb": MigProfile(0, 19, 1, 1, 9984, _SEVENTHS),
    "1g.10gb+me": MigProfile(7, 20, 1, 1, 9984, _SEVENTHS),
    "1g.20gb": MigProfile(9, 15, 1, 2, 20096, _QUARTERS),
    "1g.20gb+gfx": MigProfile(10, 47, 1, 2, 20096, _QUARTERS),
    "2g.20gb": MigProfile(1, 14, 2, 2, 20096, {0: 3, 2: 4, 4: 5}),
    "3g.40gb": MigProfile(2, 9, 3, 4, 40448, {4: 2, 0: 1}),
    "4g.40gb": MigProfile(3, 5, 4, 4, 40448, {0: 1}),
    "7g.80gb": MigProfile(4, 0, 7, 8, 81152, {0: 0}),
}


def cap_minor(gpu_minor: int, gpu_instance: int, compute_instance: int | None = None) -> int:
    """Gives the minor of an instance's capability node. 1 and 2 are `config` and `monitor`."""
    stride = 1 + COMPUTE_INSTANCES_PER_GPU_INSTANCE
    first = 3 + (gpu_minor * GPU_INSTANCES_PER_GPU + gpu_instance) * stride
    return first if compute_instance is None else first + 1 + compute_instance


def partition(gpu: Gpu, profiles: Sequence[str] | None, generation: int) -> Gpu:
    """Gives `gpu` with one MIG device for each profile, or with MIG off. Each generation has its own UUIDs."""
    if profiles is None:
        return replace(gpu, mig_enabled=False, mig_devices=())
    devices = []
    for index, (name, start) in enumerate(zip(profiles, _place(profiles), strict=True)):
        instance = MIG_PROFILES[name].instance_ids[start]
        devices.append(
            MigDevice(
                index=index,
                uuid=f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{gpu.uuid}/{generation}/{index}')}",
                profile=name,
                gpu_instance=instance,
                compute_instance=0,
                cap_minors=(cap_minor(gpu.minor, instance), cap_minor(gpu.minor, instance, 0)),
                first_memory_slice=start,
            )
        )
    return replace(gpu, mig_enabled=True, mig_devices=tuple(devices))


def _place(names: Sequence[str]) -> list[int]:
    """Chooses the first memory slice of each instance, or refuses a set that does not fit."""
    for name in names:
        check_choice("MIG profile", name, MIG_PROFILES)
    profiles = [MIG_PROFILES[name] for name in names]
    if sum(name.endswith("+me") for name in names) > 1:
        raise SimulatorError("a GPU has the media engines for only one +me instance. Ask for one.")
    enough_compute = sum(profile.compute_slices for profile in profiles) <= COMPUTE_SLICES
    starts = _search(profiles, frozenset()) if enough_compute else None
    if starts is None:
        raise SimulatorError(
            f"{', '.join(names)} do not fit on one GPU, which has {COMPUTE_SLICES} compute slices and 80 GB. "
            "Ask for fewer or smaller instances."
        )
    return starts


def _search(profiles: Sequence[MigProfile], taken: frozenset[int]) -> list[int] | None:
    """Finds, by backtracking, a placement of each profile that overlaps neither another nor the slices `taken`."""
    if not profiles:
        return []
    for start in profiles[0].instance_ids:
        wanted = frozenset(range(start, start + profiles[0].memory_slices))
        if not wanted & taken and (rest := _search(profiles[1:], taken | wanted)) is not None:
            return [start, *rest]
    return None
