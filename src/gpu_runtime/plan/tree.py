"""Lets one mount stand for the many of a Plan, where the driver is kept. It follows the pure planner."""

from __future__ import annotations

import os

from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import files, identity
from gpu_runtime.node.driver.tree import Layout, provide_tree
from gpu_runtime.node.model import Node
from gpu_runtime.plan.model import Mount, Plan


def with_tree(plan: Plan, node: Node, settings: Settings, *, dry_run: bool = False) -> Plan:
    """Gives the plan a tree that has exactly its kept files. Without one, the plan is returned as it is."""
    # Under SELinux the directory needs each container's own label, so containers cannot share one.
    if not settings.keep_driver or identity.has_selinux():
        return plan
    directory, snapshot = plan.driver_dir, os.path.join(settings.keep_driver_dir, node.driver.version)
    kept = [mount for mount in directory.mounts if files.is_within(mount.source, snapshot)]
    if not kept:
        return plan
    directory = directory._replace(in_tree=frozenset(kept))
    mount_points = {mount.destination: mount.is_directory for mount in directory.separate_mounts}
    mount_points |= dict.fromkeys(directory.text_dirs, True)
    layout = Layout(
        sources={directory.relative(mount.destination): mount.source for mount in kept},
        links={directory.relative(link.path): link.target for link in directory.links},
        mount_points={directory.relative(path): is_directory for path, is_directory in mount_points.items()},
    )
    source = provide_tree(snapshot, layout, dry_run=dry_run)
    if source is None:
        return plan
    tree = Mount(source, directory.path, "holds the kept driver's files", is_directory=True, has_code=True)
    return plan._replace(driver_dir=directory._replace(tree=tree))
