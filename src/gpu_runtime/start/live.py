"""Applies a Plan to a container that is already being created, when its spec can no longer be edited."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.container import live, rootfs
from gpu_runtime.container.linker.ldconfig import Ldconfig
from gpu_runtime.container.proc_view import read_view
from gpu_runtime.linux import cgroups, identity
from gpu_runtime.linux.confined import Root
from gpu_runtime.plan.model import Device
from gpu_runtime.plan.tree import with_tree
from gpu_runtime.start.pipeline import Decision, prepare_host_nodes
from gpu_runtime.start.progress import Progress


def apply_live(
    decision: Decision,
    pid: int,
    ldconfig: Ldconfig,
    progress: Progress,
    *,
    placed: tuple[Device, ...],
    allowed: tuple[Device, ...],
    label: str = "",
) -> None:
    """Gives the container of process `pid` the plan's driver, the nodes `placed`, and the use of those `allowed`.

    `label` is the SELinux label of the container's mounts.
    """
    settings, _, _, root, image, plan = decision
    assert root is not None
    plan = with_tree(plan, decision.node, settings)
    _check_environment(decision, progress.warnings)
    owner = _node_owner(decision)
    prepare_host_nodes(placed, settings, progress.warnings, mounted=owner is None)
    nodes = [device.node for device in placed if owner or not device.anticipated]
    view = read_view(plan.proc, image)
    # From the runtime's namespace the rootfs has none of the container's mounts on it, as for the wrapper.
    if fallback := rootfs.prepare_rootfs(root, plan, image, settings, ldconfig, progress.warnings):
        progress.linker_cache = fallback

    def mount_everything(inner: Root) -> None:
        live.mount_driver(inner, plan, label)
        live.place_nodes(inner, nodes, owner)
        if view:
            live.mount_view(inner, view, label)

    live.inside(pid, root.path, mount_everything, root.owner)
    if allowed and identity.is_real_root():
        try:
            cgroups.allow_devices(pid, [(device.node.major, device.node.minor) for device in allowed])
        except OSError as error:
            raise Refusal(
                f"cannot open the container's device cgroup to its GPUs: {reason(error)}",
                cure="Use gpu-runtime as the container's runtime, which needs no such step.",
                code="apply.cgroup",
            ) from error


def _check_environment(decision: Decision, warnings: list[str]) -> None:
    """Warns of each variable that a hook is too late to set, and refuses if the driver cannot be found without."""
    for variable in decision.plan.env:
        # The loader also looks in the image's library directory, where our links are.
        if variable.name == "LD_LIBRARY_PATH" and decision.image.obstacle(decision.image.library_dir):
            raise Refusal(
                f"the container would not find the driver, since {variable.reason}, and a hook cannot set "
                "LD_LIBRARY_PATH",
                cure="Use gpu-runtime as the container's runtime, with NVIDIA_VISIBLE_DEVICES.",
                code="apply.needs-wrapper",
            )
        warnings.append(f"a hook cannot set {variable.name}, though {variable.reason}.")


def _node_owner(decision: Decision) -> tuple[int, int] | None:
    """Gives the user for whom nodes are made, or None if they have to be mounted from the host."""
    dev = decision.image.volumes.get("/dev")
    is_own_dev = dev is not None and dev.filesystem == "tmpfs"
    return decision.container.user if decision.container.can_make_nodes and is_own_dev else None
