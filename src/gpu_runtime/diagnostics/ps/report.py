"""The values that `ps` reports."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gpu_runtime.node.model import Accelerator, Gpu, MigDevice, ProcfsGpu


class Pod(NamedTuple):
    """A container's place in Kubernetes. The kubelet's allocations go by namespace, name and container."""

    namespace: str
    name: str
    uid: str
    container: str


class RunningContainer(NamedTuple):
    """A container, as its engine knows it. Its texts may hold any character, and are empty if unknown."""

    pid: int
    engine: str = ""
    id: str = ""
    name: str = ""
    pod: Pod | None = None
    is_pause: bool = False
    device_paths: tuple[str, ...] = ()
    """Where its spec puts device nodes, which need not be in /dev."""
    image: str = ""
    owner: int | None = None
    """The user who started it. A daemon that runs as root does not tell."""
    since: float | None = None
    """When its first process started, in seconds since 1970."""

    def without_names(self) -> RunningContainer:
        """Gives what `sharing.hide-names` leaves of it."""
        return RunningContainer(self.pid, self.engine, since=self.since)


class DriverId(NamedTuple):
    """A GPU or a MIG device as the driver numbers it, whether or not it still exists."""

    minor: int
    instance: tuple[int, ...] = ()
    """The ids of the GPU instance and the compute instance. Empty for a whole GPU."""

    def overlaps(self, other: DriverId) -> bool:
        """Whether the two are the same device, or one is a part of the other."""
        either_is_whole = not (self.instance and other.instance)
        return self.minor == other.minor and (either_is_whole or self.instance == other.instance)


class HeldDevice(NamedTuple):
    """A device that a container can open, with as much as the node can still say of it."""

    id: DriverId
    state: Literal["ok", "failed", "gone", "unknown"]
    gpu: Gpu | ProcfsGpu | None = None
    """It, or the GPU that it is a part of. While NVML does not answer, only procfs describes that."""
    accelerator: Accelerator | None = None
    """The device itself, if NVML lists it."""

    @property
    def uuid(self) -> str | None:
        if self.accelerator:
            return self.accelerator.uuid or None
        if self.gpu is None or self.id.instance:
            return None
        return self.gpu.uuid or None

    @property
    def mig(self) -> MigDevice | None:
        return self.accelerator.mig if self.accelerator else None

    @property
    def fault(self) -> str:
        of_gpu = self.gpu.fault if isinstance(self.gpu, Gpu) else ""
        return of_gpu or (self.mig.fault if self.mig else "")

    @property
    def drain(self) -> str:
        return self.gpu.drain if isinstance(self.gpu, Gpu) else ""

    @property
    def gpu_index(self) -> int | None:
        return self.gpu.index if isinstance(self.gpu, Gpu) else None


class Holding(NamedTuple):
    """One container's hold on one device: a row of `ps`."""

    container: RunningContainer
    device: HeldDevice
    confined: bool | None
    """Whether a device cgroup keeps the container from other GPUs. None if that cannot be read."""
    shared_with: tuple[int, ...] = ()
    """The pids of the other containers that hold this device, a part of it, or the GPU that it is part of."""
    allocated: bool | None = None
    """Whether the kubelet gave it this device. None outside a pod, or if that is not known."""
    exempt: bool = False
    """Whether its pod's namespace is one in which allocations are not enforced."""
    monitor: bool = False
    """Whether it is our device plugin or DRA driver, which watches the device and runs no work on it."""
    only_utility: bool = False
    """Whether it is outside a pod and asks for `utility` alone. It too is shown as a monitor."""


class Report(NamedTuple):
    """All that `ps` found."""

    holdings: list[Holding]
    complete: bool
    """False if there may be containers that we were not allowed to see."""
    warnings: list[str]
