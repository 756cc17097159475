"""The values of a request: what it is read from, and what it says."""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple

MATCH = "GPU_RUNTIME_MATCH"


class Vendor(NamedTuple):
    """A maker of GPUs. Each has indices of its own, and a host may have the GPUs of several."""

    name: str
    variable: str
    """What a container asks by."""
    kind: str
    """Of its CDI devices."""
    only_nodes: bool = False
    """Its driver lends no files, and we neither watch nor hold its GPUs: a container gets just device nodes."""


NVIDIA = Vendor("NVIDIA", "NVIDIA_VISIBLE_DEVICES", "nvidia.com/gpu")
AMD = Vendor("AMD", "AMD_VISIBLE_DEVICES", "amd.com/gpu", only_nodes=True)
VENDORS = (NVIDIA, AMD)


class RequestInput(NamedTuple):
    """The parts of a container's spec that can carry a request."""

    env: dict[str, str]
    mounts: tuple[tuple[str, str], ...] = ()
    """Each mount's source and destination."""
    annotations: dict[str, str] = {}  # noqa: RUF012
    privileged: bool = False
    """Whether it has CAP_SYS_ADMIN, with which it could reach any GPU without us."""
    has_gpus_flag: bool = False
    """Whether Docker's --gpus was given, which puts its own NVIDIA_VISIBLE_DEVICES after the image's."""


class DeviceId(NamedTuple):
    """One name of a GPU or a MIG device, or `all`, or `any` with its count."""

    text: str
    """The name as it was written, for messages."""
    key: str
    """The name in the one spelling that all of its spellings share."""

    @property
    def is_mig(self) -> bool:
        return self.key.startswith("mig-") or self.key.count(":") == 1


class Requirement(NamedTuple):
    """One NVIDIA_REQUIRE_* variable, such as NVIDIA_REQUIRE_CUDA and `cuda>=12.4`."""

    variable: str
    expression: str


class Request(NamedTuple):
    """The GPUs, and the parts of the driver, that a container asks for."""

    source: str
    """Where the ids came from, in words that can start a sentence."""
    ids: tuple[DeviceId, ...]
    """Empty for `none`, which gives the driver but no GPU."""
    capabilities: frozenset[str]
    requirements: tuple[Requirement, ...] = ()
    features: frozenset[str] = frozenset()
    """Names from `features.FEATURES`."""
    imex_channels: tuple[int, ...] = ()
    given_paths: frozenset[str] = frozenset()
    """In place of ids: the nodes that an engine has put in already, from a CDI spec. Their GPUs are meant."""
    unwanted_files: tuple[str, ...] = ()
    """A driver's file is left out if its path contains one of these, as for --no-persistenced."""
    match: str = ""
    """GPU_RUNTIME_MATCH, which limits what `any` may choose."""
    every_csv_file: bool = False
    """Whether it asks for all that a Jetson's CSV files list, and not only for the driver's."""
    vendor: Vendor = NVIDIA

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many GPUs `any` is to choose, or 0 if the request names its own."""
        is_any = self.ids and self.ids[0].key == "any"
        return int(self.ids[0].text.partition(":")[2] or 1) if is_any else 0

    def leaves_out(self, path: str) -> bool:
        return any(part in path for part in self.unwanted_files)

    @property
    def wants_compute(self) -> bool:
        return not self.capabilities.isdisjoint(("compute", "video"))

    @property
    def wants_graphics(self) -> bool:
        return not self.capabilities.isdisjoint(("graphics", "display"))

    @property
    def manages_mig(self) -> bool:
        return not self.features.isdisjoint(("mig-config", "mig-monitor"))


class Requested(NamedTuple):
    """All that a container asks for, after the operator's policy has had its say."""

    request: Request | None = None
    cdi_names: tuple[str, ...] = ()
    was_withheld: bool = False
    """Whether policy took something away. Docker's prestart hook must then not grant it after all."""
    others: tuple[Request, ...] = ()
    """Those for the GPUs of other vendors than NVIDIA, which bring only device nodes."""

    @property
    def requests(self) -> tuple[Request, ...]:
        return (self.request, *self.others) if self.request else self.others

    @property
    def is_empty(self) -> bool:
        return not self.requests and not self.cdi_names
