"""What is measured: groups of cases, each under every contender that can run it."""

from typing import NamedTuple


class Node(NamedTuple):
    profile: str
    gpus: int
    nvml_ms: int
    packaged: bool  # a service serves every installation on its node
    others: int = 0


class Setup(NamedTuple):
    """All that a timing depends on. Cases with the same Setup share their timings."""

    action: str = "life"  # a key of timing.ACTIONS
    gpus: int = 0
    capabilities: str = "compute,utility"
    libraries: int = 0  # added to the small image
    mounts: int = 0  # bind mounts of the container's own
    node_gpus: int = 8
    way: str = "wrapper"  # or "cdi" or "prestart": a hook under bare runc
    mig: bool = False  # it asks for one MIG device, of a node with four H100s
    nvml_ms: int = 0  # how long NVML takes to start, for each GPU of the node
    packaged: bool = True  # the driver is kept and the service runs, as the packages arrange
    linker_cache: str = ""  # in place of the default
    cold: bool = False  # the state directory is deleted before each start
    by_any: bool = False  # it asks for any:N in place of indices
    others: int = 0  # containers that are running meanwhile, each with a hold on one of the upper four GPUs

    @property
    def node(self):
        """What decides which simulated node it runs on."""
        profile, gpus = ("h100-mig", 4) if self.mig else ("dgx-a100", self.node_gpus)
        return Node(profile, gpus, self.nvml_ms, self.packaged, self.others)

    @property
    def devices(self):
        return ["1:0"] if self.mig else list(map(str, range(self.gpus)))

    @property
    def env(self):
        if not self.gpus or self.way == "cdi":
            return {}
        devices = f"any:{self.gpus}" if self.by_any else ",".join(self.devices)
        return {"NVIDIA_VISIBLE_DEVICES": devices, "NVIDIA_DRIVER_CAPABILITIES": self.capabilities}

    @property
    def for_bare(self):
        """Bare runc reads no request, so cases that differ only in theirs share one baseline."""
        return Setup(self.action, libraries=self.libraries, mounts=self.mounts, others=self.others)

    @property
    def for_peer(self):
        """It has no cache and none of our settings, and is timed only as a wrapper."""
        if self.way != "wrapper" or self.by_any:
            return None
        return self._replace(packaged=True, linker_cache="", cold=False)


class Case(NamedTuple):
    title: str
    setup: Setup
    target: float | None = None  # the most that gpu-runtime should take, times bare runc
    size: int | None = None  # in a group that shows growth, how many there are of what grows
    over: Setup | None = None  # the target is then the most that it should add to this one's ratio


def _growth(title, field, sizes, **fixed):
    return tuple(Case(title.format(size), Setup(**fixed, **{field: size}), size=size) for size in sizes)


_CROWDED = Setup(gpus=1, others=200)
_LIBRARIES = (1000, 2500, 5000, 10_000)

GROUPS = {
    "usual": (
        Case("A verb that passes through (state)", Setup("state"), 1.15),
        Case("No GPU", Setup(), 1.1),
        Case("1 GPU", Setup(gpus=1), 1.75),
        Case("8 GPUs", Setup(gpus=8), 1.75),
        Case("1 MIG device", Setup(gpus=1, mig=True), 1.75),
        # NVIDIA's toolkit mounts every file whatever is asked for, so this is the like-for-like row.
        Case("1 GPU, all capabilities", Setup(gpus=1, capabilities="all"), 1.85),
        Case("1 GPU, 1,000 libraries", Setup(gpus=1, libraries=1000), 1.9),
        Case("1 GPU, 10,000 libraries", Setup(gpus=1, libraries=10_000), 3.0),
        Case("1 GPU, through CDI", Setup(gpus=1, way="cdi"), 2.2),
        Case("1 GPU, through the prestart hook", Setup(gpus=1, way="prestart")),
    ),
    "slow-nvml": (
        Case("Slow NVML, 1 GPU", Setup(gpus=1, nvml_ms=100)),
        Case("Slow NVML, 8 GPUs", Setup(gpus=8, nvml_ms=100)),
        Case("Slow NVML, 1 MIG device", Setup(gpus=1, mig=True, nvml_ms=100)),
        Case("Slow NVML, 1 MIG device, unpackaged", Setup(gpus=1, mig=True, nvml_ms=100, packaged=False)),
    ),
    "unpackaged": (
        Case("Unpackaged, 1 GPU", Setup(gpus=1, packaged=False)),
        Case("Unpackaged, 1 GPU, all capabilities", Setup(gpus=1, capabilities="all", packaged=False)),
        Case("Unpackaged, 1 GPU, through CDI", Setup(gpus=1, way="cdi", packaged=False)),
        Case("Unpackaged, 1 GPU, cold cache", Setup(gpus=1, packaged=False, cold=True)),
    ),
    "sharing": (
        Case("200 others, 1 GPU by index", _CROWDED),
        Case("200 others, any", _CROWDED._replace(by_any=True), 0.3, over=_CROWDED),
        Case("200 others, any:2", _CROWDED._replace(by_any=True, gpus=2)),
    ),
    "gpus": _growth("{} of 64 GPUs", "gpus", (8, 16, 32, 64), node_gpus=64),
    "libraries": _growth("{:,} libraries", "libraries", _LIBRARIES, gpus=1),
    "libraries-ldconfig": _growth(
        "{:,} libraries, ldconfig", "libraries", _LIBRARIES, gpus=1, linker_cache="ldconfig"
    ),
    "mounts": _growth("{:,} mounts", "mounts", (100, 250, 500, 1000), gpus=1),
}

MEMORY_CASE = Case("Peak memory of the wrapper, warm", Setup(gpus=8))
MEMORY_TARGET_MIB = 20
