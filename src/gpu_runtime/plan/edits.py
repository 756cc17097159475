"""Edits: device nodes, mounts, variables, groups and hooks to add to a container.

A Plan becomes Edits here, and a CDI device becomes Edits in `cdi.edits`. From there `oci.apply` puts them
into an OCI spec, and `cdi.edits` into a CDI spec. A field that is None is left to whoever applies the edit.
"""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.plan.model import Device, Mount, Plan, Variable


class NodeEdit(NamedTuple):
    path: str
    source: str
    """Its path on the host, which is mounted where a node cannot be made."""
    type: str
    """c, b, u or p, as for mknod."""
    major: int
    minor: int
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    access: str = "rwm"
    """What the device cgroup allows, or `none`."""
    reason: str = ""


class MountEdit(NamedTuple):
    source: str
    destination: str
    type: str | None
    options: tuple[str, ...] | None
    reason: str = ""


class Hook(NamedTuple):
    stage: str
    """Such as createRuntime."""
    path: str
    args: tuple[str, ...] | None = None
    env: tuple[str, ...] | None = None
    timeout: int | None = None
    reason: str = ""


class Edits(NamedTuple):
    nodes: tuple[NodeEdit, ...] = ()
    mounts: tuple[MountEdit, ...] = ()
    env: tuple[Variable, ...] = ()
    groups: tuple[int, ...] = ()
    """By the container's numbers."""
    hooks: tuple[Hook, ...] = ()
    fields: tuple[tuple[str, str, object], ...] = ()
    """Other vendors' fields of the spec, such as intelRdt: the object's dotted path, a name and a value."""

    def append(self, *later: Edits) -> Edits:
        """Gives these edits followed by `later`. Where two are for one path or variable, the last counts."""
        return Edits(
            *(tuple(item for part in parts for item in part) for parts in zip(self, *later, strict=True))
        )


def node_edit(device: Device) -> NodeEdit:
    """Describes one of the driver's nodes, with the mode and the owner that it has on the host."""
    node = device.node
    return NodeEdit(
        node.path,
        node.source,
        "c",
        node.major,
        node.minor,
        node.mode,
        node.uid,
        node.gid,
        "rwm",
        device.reason,
    )


def bind_edit(mount: Mount) -> MountEdit:
    """Describes a bind mount. A directory's is private, so that mounts below it cannot reach the host."""
    options = (*mount.options, "bind", "private") if mount.is_directory else (*mount.options, "bind")
    return MountEdit(mount.source, mount.destination, "bind", options, mount.reason)


def edits_of(plan: Plan, driver_dir: MountEdit, groups: tuple[int, ...]) -> Edits:
    """Gives the part of a plan that a spec can hold. The rest is links and files in the rootfs.

    Two things depend on the way in: `driver_dir`, the mount that holds the driver's mount points, and
    `groups`, the plan's groups as the container numbers them.
    """
    return Edits(
        nodes=tuple(map(node_edit, plan.devices)),
        mounts=(driver_dir, *map(bind_edit, (*plan.driver_dir.separate_mounts, *plan.mounts))),
        env=plan.env,
        groups=groups,
    )
