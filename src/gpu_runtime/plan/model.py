"""A Plan: everything that a container gets, each with the reason that it is there."""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.node.model import Accelerator, DeviceNode


class Device(NamedTuple):
    node: DeviceNode
    reason: str
    anticipated: bool = False
    """For a MIG instance that may be made later. The host is given no such node."""


class Mount(NamedTuple):
    source: str
    destination: str
    reason: str
    writable: bool = False
    is_directory: bool = False

    @property
    def options(self) -> list[str]:
        # A user namespace may not drop the noexec of /run, where bundles and sockets are.
        noexec = ["noexec"] if self.writable or self.is_directory else []
        return ["rw" if self.writable else "ro", "nosuid", "nodev", *noexec]


class Link(NamedTuple):
    path: str
    target: str
    reason: str


class Text(NamedTuple):
    path: str
    content: str
    reason: str


class Variable(NamedTuple):
    name: str
    value: str
    reason: str


class DriverDirectory(NamedTuple):
    """Holds the mount points, so that the image's own layer gets only links."""

    path: str
    mounts: tuple[Mount, ...]
    links: tuple[Link, ...]
    texts: tuple[Text, ...] = ()


class ProcView(NamedTuple):
    """The container's /proc/driver/nvidia. Paths are relative to the host's, which is `source`."""

    source: str
    copies: tuple[str, ...]
    binds: tuple[str, ...]


class Plan(NamedTuple):
    accelerators: tuple[Accelerator, ...]
    devices: tuple[Device, ...]
    groups: tuple[int, ...]
    """By the host's numbers."""
    driver_dir: DriverDirectory
    mounts: tuple[Mount, ...]
    """Outside the driver directory."""
    links: tuple[Link, ...]
    texts: tuple[Text, ...]
    library_dirs: tuple[str, ...]
    """For the linker cache, ahead of the image's own. Empty if the cache is left alone."""
    env: tuple[Variable, ...]
    proc: ProcView
    warnings: tuple[str, ...]
