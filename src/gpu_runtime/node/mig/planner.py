"""Finds the steps from a GPU's instances to the wanted ones, keeping as many as it can. Pure.

A GPU has at most seven MIG devices, so the search is exhaustive: it fails only if there is no way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

from gpu_runtime.node.mig.model import (
    Instance,
    Partitioning,
    Placement,
    Profile,
    Step,
    step_to_fill,
    steps_to_destroy,
)

# Only these run out before the memory slices do: a +me instance takes the one optical flow engine.
_SCARCE_ENGINES = ("decoders", "encoders", "jpeg_engines", "ofa_engines")


class Kind(NamedTuple):
    """A kind of MIG device: a compute instance of so many slices, in a GPU instance of this profile."""

    profile: Profile
    slices: int


_Arrangement = frozenset[tuple[Placement, tuple[int, ...]]]
"""GPU instances, each with the sizes of its compute instances."""


def kinds_of(gpu: Partitioning) -> dict[str, Kind]:
    """Gives the kinds of MIG device that a GPU can have, by name. nvml.h has no compute instance of five slices."""
    return {
        profile.device_name(slices): Kind(profile, slices)
        for profile in gpu.profiles
        for slices in (1, 2, 3, 4, profile.slices)
        if slices <= profile.slices
    }


def can_coexist(gpu: Partitioning, placements: Sequence[Placement]) -> bool:
    """Whether a GPU can have all of these GPU instances at once."""
    profiles = [placement.profile for placement in placements]
    slices = [number for placement in placements for number in placement.memory_slices]
    total = gpu.engines
    return (
        len(slices) == len(set(slices))
        and all(count <= profile.most for profile, count in Counter(profiles).items())
        and all(
            sum(getattr(profile.engines, name) for profile in profiles) <= getattr(total, name)
            for name in _SCARCE_ENGINES
        )
    )


def plan_steps(gpu: Partitioning, wanted: Counter[Kind], busy: Collection[str] = ()) -> list[Step] | None:
    """Gives the steps to exactly the wanted devices, or None if they fit in no arrangement.

    It keeps as many as it can of the devices whose UUIDs are `busy`, and then as many as it can of the others.
    """

    @cache
    def complete(arrangement: _Arrangement, missing: tuple[Kind, ...]) -> _Arrangement | None:
        if not missing:
            return arrangement
        options = (complete(more, missing[1:]) for more in _with_one_more(gpu, arrangement, missing[0]))
        return next((option for option in options if option is not None), None)

    if sum(kind.slices for kind in wanted.elements()) > max(
        (each.slices for each in gpu.profiles), default=0
    ):
        return None
    for kept in _choices_to_keep(gpu.instances, busy):
        have = Counter(Kind(one.placement.profile, compute.slices) for one in kept for compute in one.compute)
        if have - wanted:
            continue
        start = frozenset((one.placement, tuple(compute.slices for compute in one.compute)) for one in kept)
        found = complete(start, tuple(sorted((wanted - have).elements(), key=_largest_first)))
        if found is not None:
            return _steps(gpu.instances, kept, found)
    return None


def _largest_first(kind: Kind) -> tuple[int, ...]:
    return -kind.profile.size, -kind.profile.slices, kind.profile.id, -kind.slices


def _choices_to_keep(instances: Sequence[Instance], busy: Collection[str]) -> Iterator[list[Instance]]:
    """Yields each subset of the MIG devices, in their GPU instances, the most valuable first."""
    uuids = [compute.uuid for instance in instances for compute in instance.compute]
    subsets = [subset for size in range(len(uuids), -1, -1) for subset in combinations(uuids, size)]
    for subset in sorted(subsets, key=lambda subset: -sum(uuid in busy for uuid in subset)):
        yield [
            Instance(instance.placement, inside)
            for instance in instances
            if (inside := tuple(compute for compute in instance.compute if compute.uuid in subset))
        ]


def _with_one_more(gpu: Partitioning, arrangement: _Arrangement, kind: Kind) -> Iterator[_Arrangement]:
    """Yields each way to add a device: to a GPU instance with room, or else in a new one.

    The highest placements come first, because the largest profiles fit only at slice 0.
    """
    for placement, sizes in sorted(arrangement):
        if placement.profile == kind.profile and sum(sizes) + kind.slices <= kind.profile.slices:
            yield arrangement - {(placement, sizes)} | {(placement, (*sizes, kind.slices))}
    placed = [placement for placement, _ in arrangement]
    for start in sorted(kind.profile.starts, reverse=True):
        new = Placement(kind.profile, start)
        if can_coexist(gpu, [*placed, new]):
            yield arrangement | {(new, (kind.slices,))}


def _steps(present: Sequence[Instance], kept: Sequence[Instance], goal: _Arrangement) -> list[Step]:
    staying = {instance.placement: instance.compute for instance in kept}
    steps = []
    for instance in present:
        if instance.placement in staying:
            going = (compute for compute in instance.compute if compute not in staying[instance.placement])
            steps += [Step("destroy-compute", instance.placement, compute) for compute in going]
        else:
            steps += steps_to_destroy(instance)
    for placement, sizes in sorted(goal, key=lambda item: item[0].start):
        if placement not in staying:
            steps.append(Step("create", placement))
        steps += [step_to_fill(placement, slices) for slices in sizes[len(staying.get(placement, ())) :]]
    return steps
