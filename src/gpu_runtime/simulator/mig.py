"""MIG profiles, and where their instances sit on a GPU."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_runtime.simulator.errors import SimulatorError, check_choice
from gpu_runtime.simulator.state import Gpu, GpuInstance, MigDevice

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
    multiprocessors: int
    engines: tuple[
        int, int, int, int
    ]  # Copy engines, decoders, JPEG decoders, optical flow. None has an encoder.
    instance_ids: dict[int, int]  # By the first memory slice of each possible placement.
    is_unlisted: bool = False  # NVML shows it only on a GPU to which `set_mig` has given one.


MigProfiles = dict[str, MigProfile]

_SEVENTHS = {start: 7 + start for start in range(7)}
_QUARTERS = {0: 3, 2: 4, 4: 5, 6: 6}
_THIRDS, _HALVES = {0: 3, 2: 4, 4: 5}, {4: 2, 0: 1}
# None of these GPUs has a gfx profile. One is here because such instances get DRM nodes.
_GFX = {"1g.20gb+gfx": MigProfile(10, 47, 1, 2, 20096, 16, (1, 1, 1, 0), _QUARTERS, is_unlisted=True)}

# The constants are nvml.h's. The ids, the placements and the H100's figures are those of `nvidia-smi mig -lgip`
# and `-lgipp`, as in NVIDIA/mig-parted#139. The A100's figures are those of NVIDIA's MIG User Guide and go-nvml.
A100_40GB = {
    "1g.5gb": MigProfile(0, 19, 1, 1, 4864, 14, (1, 0, 0, 0), _SEVENTHS),
    "1g.5gb+me": MigProfile(7, 20, 1, 1, 4864, 14, (1, 1, 1, 1), _SEVENTHS),
    "1g.10gb": MigProfile(9, 15, 1, 2, 9856, 14, (1, 1, 0, 0), _QUARTERS),
    "2g.10gb": MigProfile(1, 14, 2, 2, 9856, 28, (2, 1, 0, 0), _THIRDS),
    "3g.20gb": MigProfile(2, 9, 3, 4, 19968, 42, (3, 2, 0, 0), _HALVES),
    "4g.20gb": MigProfile(3, 5, 4, 4, 19968, 56, (4, 2, 0, 0), {0: 1}),
    "7g.40gb": MigProfile(4, 0, 7, 8, 40192, 98, (7, 5, 1, 1), {0: 0}),
}
A100_80GB = {
    "1g.10gb": MigProfile(0, 19, 1, 1, 9856, 14, (1, 0, 0, 0), _SEVENTHS),
    "1g.10gb+me": MigProfile(7, 20, 1, 1, 9856, 14, (1, 1, 1, 1), _SEVENTHS),
    "1g.20gb": MigProfile(9, 15, 1, 2, 19968, 14, (1, 1, 0, 0), _QUARTERS),
    "2g.20gb": MigProfile(1, 14, 2, 2, 19968, 28, (2, 1, 0, 0), _THIRDS),
    "3g.40gb": MigProfile(2, 9, 3, 4, 40192, 42, (3, 2, 0, 0), _HALVES),
    "4g.40gb": MigProfile(3, 5, 4, 4, 40192, 56, (4, 2, 0, 0), {0: 1}),
    "7g.80gb": MigProfile(4, 0, 7, 8, 80384, 98, (7, 5, 1, 1), {0: 0}),
    **_GFX,
}
H100_80GB = {
    "1g.10gb": MigProfile(0, 19, 1, 1, 9984, 16, (1, 1, 1, 0), _SEVENTHS),
    "1g.10gb+me": MigProfile(7, 20, 1, 1, 9984, 16, (1, 1, 1, 1), _SEVENTHS),
    "1g.20gb": MigProfile(9, 15, 1, 2, 20096, 26, (1, 1, 1, 0), _QUARTERS),
    "2g.20gb": MigProfile(1, 14, 2, 2, 20096, 32, (2, 2, 2, 0), _THIRDS),
    "3g.40gb": MigProfile(2, 9, 3, 4, 40448, 60, (3, 3, 3, 0), _HALVES),
    "4g.40gb": MigProfile(3, 5, 4, 4, 40448, 64, (4, 4, 4, 0), {0: 1}),
    "7g.80gb": MigProfile(4, 0, 7, 8, 81152, 132, (8, 7, 7, 1), {0: 0}),
    **_GFX,
}


def cap_minor(gpu_minor: int, gpu_instance: int, compute_instance: int | None = None) -> int:
    """Gives the minor of an instance's capability node. 1 and 2 are `config` and `monitor`."""
    stride = 1 + COMPUTE_INSTANCES_PER_GPU_INSTANCE
    first = 3 + (gpu_minor * GPU_INSTANCES_PER_GPU + gpu_instance) * stride
    return first if compute_instance is None else first + 1 + compute_instance


def partition(gpu: Gpu, known: MigProfiles, profiles: Sequence[str] | None, generation: int) -> Gpu:
    """Gives `gpu` with one MIG device for each profile, or with MIG off. Each generation has its own UUIDs."""
    if profiles is None:
        return replace(gpu, mig_enabled=False, mig_pending=False, mig_devices=(), gpu_instances=())
    devices = []
    for index, (name, start) in enumerate(zip(profiles, _place(known, profiles), strict=True)):
        instance = known[name].instance_ids[start]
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
    instances = tuple(GpuInstance(mig.gpu_instance, mig.profile, mig.first_memory_slice) for mig in devices)
    return replace(
        gpu, mig_enabled=True, mig_pending=True, mig_devices=tuple(devices), gpu_instances=instances
    )


def _place(known: MigProfiles, names: Sequence[str]) -> list[int]:
    """Chooses the first memory slice of each instance, or refuses a set that does not fit."""
    for name in names:
        check_choice("MIG profile", name, known)
    profiles = [known[name] for name in names]
    if sum(name.endswith("+me") for name in names) > 1:
        raise SimulatorError("a GPU has the media engines for only one +me instance. Ask for one.")
    enough_compute = sum(profile.compute_slices for profile in profiles) <= COMPUTE_SLICES
    starts = _search(profiles, frozenset()) if enough_compute else None
    if starts is None:
        raise SimulatorError(
            f"{', '.join(names)} do not fit on one GPU, which has {COMPUTE_SLICES} compute slices and 8 of memory. "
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
