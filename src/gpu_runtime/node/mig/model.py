"""The values that describe how a GPU is, and can be, partitioned.

A GPU instance covers some of the GPU's memory slices. Its compute instances divide its compute slices, and each of
them is a MIG device. Usually there is one, which fills it.
"""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple


class Engines(NamedTuple):
    """What a GPU instance has besides memory."""

    multiprocessors: int
    copy_engines: int
    decoders: int
    encoders: int
    jpeg_engines: int
    ofa_engines: int


class Profile(NamedTuple):
    """One kind of GPU instance, as NVML describes it for one GPU."""

    name: str
    id: int
    slices: int
    """Of compute."""
    most: int
    """How many of them the GPU can have."""
    size: int
    """In memory slices."""
    starts: tuple[int, ...]
    memory: int
    engines: Engines

    def device_name(self, slices: int) -> str:
        """Names a compute instance of so many slices, such as 3g.40gb or 1c.3g.40gb."""
        return self.name if slices == self.slices else f"{slices}c.{self.name}"


class Placement(NamedTuple):
    """A GPU instance that exists, or could."""

    profile: Profile
    start: int

    @property
    def memory_slices(self) -> range:
        return range(self.start, self.start + self.profile.size)

    def overlaps(self, other: Placement) -> bool:
        return not set(self.memory_slices).isdisjoint(other.memory_slices)

    def __str__(self) -> str:
        return f"{self.profile.name} at slice {self.start}"


class ComputeInstance(NamedTuple):
    uuid: str
    slices: int
    pids: tuple[int, ...] = ()
    """The processes that compute on it."""


class Instance(NamedTuple):
    """A GPU instance that exists. One with no compute instance is bare: it takes room, but is no MIG device."""

    placement: Placement
    compute: tuple[ComputeInstance, ...] = ()


class Partitioning(NamedTuple):
    """All that NVML says of MIG on one GPU."""

    capable: bool
    enabled: bool = False
    pending: bool = False
    """The mode that it will have after a reset."""
    profiles: tuple[Profile, ...] = ()
    """An older driver lists none while MIG is off."""
    instances: tuple[Instance, ...] = ()
    pids: tuple[int, ...] = ()
    pci_ids: tuple[int, int] = (0, 0)
    """Its device and vendor in one number, and those of its subsystem."""
    architecture: int = 0
    """An nvmlDeviceArchitecture_t."""

    @property
    def devices(self) -> dict[str, int]:
        """Counts its MIG devices by name."""
        names = (
            instance.placement.profile.device_name(compute.slices)
            for instance in self.instances
            for compute in instance.compute
        )
        return dict(Counter(sorted(names)))

    @property
    def engines(self) -> Engines:
        """All that it has to give, which is the most that any profile takes."""
        return Engines(*map(max, zip(*(profile.engines for profile in self.profiles), strict=True)))


class Wanted(NamedTuple):
    """What a layout asks of one GPU."""

    enabled: bool
    devices: dict[str, int]
    """Counts by name, none of them 0."""

    def __str__(self) -> str:
        counts = ", ".join(f"{count} x {name}" for name, count in sorted(self.devices.items()))
        return counts or ("MIG on, with no devices" if self.enabled else "MIG off")


class Step(NamedTuple):
    """One call that changes a GPU's instances."""

    action: Literal["destroy-compute", "destroy", "create", "create-compute"]
    placement: Placement
    compute: ComputeInstance | None = None
    """The one to destroy, or the one to create, whose UUID is empty."""

    def __str__(self) -> str:
        verb = self.action.partition("-")[0]
        if self.compute is None:
            return f"{verb} the GPU instance {self.placement}"
        name = self.placement.profile.device_name(self.compute.slices)
        return f"{verb} the MIG device {name} at slice {self.placement.start} {self.compute.uuid}".rstrip()


def steps_to_destroy(instance: Instance) -> list[Step]:
    inside = [Step("destroy-compute", instance.placement, compute) for compute in instance.compute]
    return [*inside, Step("destroy", instance.placement)]


def step_to_fill(placement: Placement, slices: int) -> Step:
    return Step("create-compute", placement, ComputeInstance("", slices))
