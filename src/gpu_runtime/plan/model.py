"""A Plan: everything that a container gets, each with the reason that it is there."""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.node.model import Accelerator, DeviceNode


class Device(NamedTuple):
    """A device node that the container gets."""

    node: DeviceNode
    reason: str
    anticipated: bool = False
    """Whether it is for a MIG instance that may be made later. The host is given no such node."""


class Mount(NamedTuple):
    """A bind mount from the host."""

    source: str
    destination: str
    reason: str
    writable: bool = False
    is_directory: bool = False
    has_code: bool = False
    """Whether it is a directory of libraries and programs."""

    @property
    def options(self) -> list[str]:
        # A user namespace may not drop the noexec of /run, where bundles and sockets are.
        noexec = ["noexec"] if (self.writable or self.is_directory) and not self.has_code else []
        return ["rw" if self.writable else "ro", "nosuid", "nodev", *noexec]


class Link(NamedTuple):
    """A symbolic link in the container."""

    path: str
    target: str
    reason: str


class Text(NamedTuple):
    """A small file that we write."""

    path: str
    content: str
    reason: str


class Variable(NamedTuple):
    """A variable of the container's environment."""

    name: str
    value: str
    reason: str


class DriverDirectory(NamedTuple):
    """The directory of ours that holds the driver's mount points, so that the image's own layer gets only links."""

    path: str
    mounts: tuple[Mount, ...]
    links: tuple[Link, ...]
    texts: tuple[Text, ...] = ()
    tree: Mount | None = None
    """A kept driver's tree, which is mounted as this directory. It has the links, and most of the files."""
    in_tree: frozenset[Mount] = frozenset()
    """Those of `mounts` whose files the tree has."""

    @property
    def separate_mounts(self) -> tuple[Mount, ...]:
        """The mounts that have to be made one by one."""
        return tuple(mount for mount in self.mounts if mount not in self.in_tree)

    @property
    def text_dirs(self) -> tuple[str, ...]:
        """The directories of the texts. A tree is shared, so each container gets its own mounted on these."""
        return tuple(dict.fromkeys(text.path.rpartition("/")[0] for text in self.texts))

    def relative(self, path: str) -> str:
        """Spells a path in this directory from its top."""
        return path[len(self.path) + 1 :]


class ProcView(NamedTuple):
    """The container's /proc/driver/nvidia: files copied and directories mounted from the host's, `source`."""

    source: str
    copies: tuple[str, ...]
    binds: tuple[str, ...]


class Plan(NamedTuple):
    """All that one container gets. It is the same whichever way in applies it."""

    accelerators: tuple[Accelerator, ...]
    devices: tuple[Device, ...]
    groups: tuple[int, ...]
    """The groups that can open the nodes, by the host's numbers."""
    driver_dir: DriverDirectory
    mounts: tuple[Mount, ...]
    """The mounts outside the driver directory."""
    links: tuple[Link, ...]
    texts: tuple[Text, ...]
    """These files, and the links above, go into the rootfs."""
    library_dirs: tuple[str, ...]
    """The directories that the linker cache lists ahead of the image's own. Empty if the cache is left alone."""
    env: tuple[Variable, ...]
    proc: ProcView
    warnings: tuple[str, ...]
