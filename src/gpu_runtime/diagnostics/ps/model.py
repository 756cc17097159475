from __future__ import annotations

from typing import Literal, NamedTuple

from gpu_runtime.node.model import Gpu, MigDevice


class Pod(NamedTuple):
    """A container's place in Kubernetes. The kubelet's allocations go by namespace, name and container."""

    namespace: str
    name: str
    uid: str
    container: str


class Container(NamedTuple):
    """Its texts come from engines and images, and may hold any character. Empty means unknown."""

    pid: int
    engine: str = ""
    id: str = ""
    name: str = ""
    pod: Pod | None = None
    is_pause: bool = False
    device_paths: tuple[str, ...] = ()
    """Where its spec puts device nodes, which need not be in /dev."""


class Slot(NamedTuple):
    """A device as the kernel's numbers name it, whether or not it still exists."""

    minor: int
    instance: tuple[int, ...] = ()
    """The ids of the GPU instance and the compute instance. Empty for a whole GPU."""

    def overlaps(self, other: Slot) -> bool:
        whole = not (self.instance and other.instance)
        return self.minor == other.minor and (whole or self.instance == other.instance)


State = Literal["ok", "failed", "gone", "unknown"]


class Device(NamedTuple):
    slot: Slot
    state: State
    gpu: Gpu | None = None
    mig: MigDevice | None = None

    @property
    def name(self) -> str | None:
        """As a request would name it: `0`, or `1:0`."""
        if self.gpu is None or self.gpu.index < 0:
            return None
        if self.slot.instance:
            return f"{self.gpu.index}:{self.mig.index}" if self.mig else None
        return str(self.gpu.index)

    @property
    def uuid(self) -> str | None:
        device = self.mig if self.slot.instance else self.gpu
        return (device.uuid or None) if device else None


class Holding(NamedTuple):
    """One container's hold on one device: a row of `ps`."""

    container: Container
    device: Device
    confined: bool | None
    """Whether a device cgroup keeps the container from other GPUs. None if that cannot be read."""
    shared_with: tuple[int, ...] = ()
    """The pids of the other containers that hold this device, a part of it, or the GPU that it is part of."""
    allocated: bool | None = None
    """Whether the kubelet gave it this device. None outside a pod, or if that is not known."""


class Report(NamedTuple):
    holdings: list[Holding]
    complete: bool
    """False if there may be containers that we were not allowed to see."""
    warnings: list[str]
