"""Container: what the pipeline needs to know of a container, whether or not it has an OCI bundle."""

from __future__ import annotations

from gpu_runtime.base.limits import MIB
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.plan.image import Volume


class IdRange(NamedTuple):
    """One line of a user namespace's uid or gid map."""

    inside: int
    outside: int
    size: int


class Limits(NamedTuple):
    """Limits on a container's resources. One that is 0 or less is unknown, or no limit."""

    open_files: int = 0
    pids: int = 0
    memory: int = 0

    @property
    def are_tight(self) -> bool:
        """Whether a hook that runs within them may fail. Under runc one did at 5 pids, 16 files and 4 MiB."""
        return 0 < self.pids < 32 or 0 < self.open_files < 64 or 0 < self.memory < 16 * MIB


class Container(NamedTuple):
    """Made by `Bundle.container`, or by `start.process` for the container of enroot, LXC or Apptainer."""

    rootfs: str
    volumes: tuple[Volume, ...] = ()
    env: dict[str, str] = {}  # noqa: RUF012
    user: tuple[int, int] = (0, 0)
    """The uid and gid of its first process, inside it."""
    has_user_namespace: bool = False
    uid_map: tuple[IdRange, ...] = ()
    gid_map: tuple[IdRange, ...] = ()
    bundle_dir: str = ""
    """Empty if it has no bundle."""
    started_by_real_root: bool = False
    """Whether its runtime is root on the host, and not only in a rootless engine's user namespace."""
    limits: Limits = Limits()

    @property
    def can_make_nodes(self) -> bool:
        """Whether device nodes can be made for it. Otherwise the host's have to be mounted."""
        return self.started_by_real_root and not self.has_user_namespace

    @property
    def mapped_root(self) -> tuple[int, int] | None:
        """The uid and gid that its root has outside, or None if they are not mapped."""
        uid, gid = (
            next((line.outside for line in lines if line.inside == 0), None)
            for lines in (self.uid_map, self.gid_map)
        )
        return None if uid is None or gid is None else (uid, gid)

    def gid_inside(self, host_gid: int) -> int | None:
        """Translates a group of the host, or gives None if the container has no number for it."""
        if not self.started_by_real_root:
            return None
        if not self.has_user_namespace:
            return host_gid
        for line in self.gid_map:
            if 0 <= host_gid - line.outside < line.size:
                return line.inside + host_gid - line.outside
        return None
