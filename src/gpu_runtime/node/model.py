from __future__ import annotations

from gpu_runtime.base.values import NamedTuple


class MigDevice(NamedTuple):
    index: int  # type: ignore[assignment]
    """In NVML's order on its GPU. Not the GPU-instance id."""
    uuid: str
    profile: str
    gpu_instance: int
    compute_instance: int
    memory: int


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]
    """NVML's, which requests use."""
    minor: int
    """Names /dev/nvidia<minor>. It need not equal the index."""
    uuid: str
    bus_id: str
    """As procfs and sysfs spell it: 0000:3b:00.0."""
    name: str
    brand: str = "unknown"
    compute_capability: str = "0.0"
    memory: int = 0
    numa_node: int | None = None
    mig_capable: bool = False
    mig_enabled: bool = False
    fault: str = ""
    """Why NVML could not describe it; empty if it is healthy."""
    mig_devices: tuple[MigDevice, ...] = ()


class Accelerator(NamedTuple):
    """What can be given to a container: a whole GPU, or one MIG device of it."""

    gpu: Gpu
    mig: MigDevice | None = None

    @property
    def name(self) -> str:
        """Its index, as a request spells it: `0` for a GPU, and `0:1` for a MIG device."""
        return f"{self.gpu.index}:{self.mig.index}" if self.mig else str(self.gpu.index)

    @property
    def uuid(self) -> str:
        return (self.mig or self.gpu).uuid

    @property
    def label(self) -> str:
        """What messages call it."""
        return f"MIG device {self.name}" if self.mig else f"GPU {self.name}"

    @property
    def is_usable(self) -> bool:
        """Whether work can run on it. A GPU in MIG mode runs work only on its MIG devices."""
        return self.mig is not None or not self.gpu.mig_enabled


def accelerators_of(gpus: tuple[Gpu, ...] | list[Gpu]) -> list[Accelerator]:
    """Lists each GPU, followed by its MIG devices."""
    return [Accelerator(gpu, mig) for gpu in gpus for mig in (None, *gpu.mig_devices)]


class Library(NamedTuple):
    source: str
    name: str
    bits: int
    soname: str
    aliases: tuple[str, ...]
    """Further names that programs load it by."""
    needs: tuple[str, ...]
    """The names of the driver's libraries that it depends on."""
    capabilities: tuple[str, ...]
    """Any of these brings it. Empty: every GPU container gets it."""


class DriverFile(NamedTuple):
    kind: str
    """program, firmware, data, directory, socket, or pipes for the directory that MPS listens in."""
    source: str
    path: str
    """Where programs in a container look for it."""
    capabilities: tuple[str, ...]
    library: str = ""
    """For a loader's configuration: the library that it names, as it names it."""


class Driver(NamedTuple):
    version: str
    libraries: tuple[Library, ...]
    files: tuple[DriverFile, ...]


class DeviceNode(NamedTuple):
    path: str
    source: str
    """Its path on the host."""
    major: int
    minor: int
    mode: int = 0o666
    uid: int = 0
    gid: int = 0
    exists: bool = True
    """False if the host has no node with these numbers yet."""


class Devices(NamedTuple):
    """Read afresh for every container: numbers change when a module is reloaded."""

    nodes: dict[str, DeviceNode]
    """By path."""
    drm: dict[str, tuple[str, ...]]
    """Paths, by bus id."""
    capabilities: dict[str, str]
    """Paths of cap nodes, by the driver's names: config, monitor, gpu0/gi1/access, gpu0/gi1/ci0/access."""
    features: dict[str, tuple[str, ...]]
    """Paths, by feature."""


class Node(NamedTuple):
    driver: Driver
    cuda_version: str
    gpus: tuple[Gpu, ...]
    devices: Devices
    services: tuple[DriverFile, ...]
    """Sockets and files that come and go while the driver stays."""
    proc_dir: str
    """The host's /proc/driver/nvidia."""


def gpu_path(gpu: Gpu) -> str:
    return f"/dev/nvidia{gpu.minor}"


def imex_path(channel: int) -> str:
    return f"/dev/nvidia-caps-imex-channels/channel{channel}"


def mig_capabilities(gpu: Gpu, mig: MigDevice) -> tuple[str, str]:
    instance = f"gpu{gpu.minor}/gi{mig.gpu_instance}"
    return f"{instance}/access", f"{instance}/ci{mig.compute_instance}/access"
