"""The one applier: puts Edits into an OCI spec, whether they came from a Plan or from a CDI device."""

from __future__ import annotations

import os

from gpu_runtime.oci import spec as specs
from gpu_runtime.plan.edits import Edits, Hook, MountEdit, NodeEdit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_runtime.oci.container import Container
    from gpu_runtime.oci.editor import Editor
    from gpu_runtime.oci.spec import Spec

_GPU_HOOKS = ("nvidia-container-runtime-hook", "nvidia-container-toolkit", "gpu-runtime-hook")
_RULES = "linux.resources.devices"


def apply_edits(editor: Editor, edits: Edits, container: Container) -> None:
    """Adds the edits to the editor's spec.

    A node, mount or variable replaces an earlier one of the same path or name. Nothing is added twice,
    because the engine may have applied the same CDI device already.
    """
    mounts = edits.mounts
    devices = {node.path: _device(node, container) for node in edits.nodes}
    editor.remove(
        "linux.devices", dict, lambda device: specs.get(device, "path", str, "a device's ") in devices
    )
    if container.can_make_nodes:
        editor.add("linux.devices", list(devices.values()))
    else:
        # Left to itself, runc would bind each from the same path on the host, whatever dev-root is.
        options = ("nosuid", "noexec", "bind")
        mounts += tuple(MountEdit(node.source, node.path, "bind", options) for node in edits.nodes)
    _allow(editor, edits.nodes)

    by_destination = {mount.destination: _mount(mount) for mount in mounts}
    editor.remove("mounts", dict, lambda mount: specs.get(mount, "destination", str) in by_destination)
    editor.add("mounts", list(by_destination.values()))

    for variable in edits.env:
        editor.set_variable(variable.name, variable.value)
    for gid in edits.groups:
        editor.add_new("process.user.additionalGids", gid)
    for hook in edits.hooks:
        editor.add_new(f"hooks.{hook.stage}", hook_entry(hook))
    for path, name, value in edits.fields:
        editor.set(path, name, value)


def sort_mounts(editor: Editor) -> None:
    """Orders the mounts by depth, as CDI requires of whoever applies a device that has any."""
    editor.sort_last(
        "mounts", lambda mount: os.path.normpath("/" + mount.get("destination", "").lstrip("/")).count("/")
    )


def remove_prestart_hooks(editor: Editor) -> bool:
    """Removes the hook that Docker adds for --gpus, and says whether there was one.

    That hook would grant a second time, or grant what we have withheld.
    """
    hooks = specs.items(editor.spec, "hooks.prestart", dict)
    others = [
        hook
        for hook in hooks
        if os.path.basename(specs.get(hook, "path", str, "a hook's ")) not in _GPU_HOOKS
    ]
    if len(others) == len(hooks):
        return False
    editor.set("hooks", "prestart", others)
    if not others:
        del editor.spec["hooks"]["prestart"]
    return True


def _allow(editor: Editor, nodes: tuple[NodeEdit, ...]) -> None:
    """Adds a cgroup rule for each node, unless the same rule is in force already."""
    in_force: set[str] = set()
    for rule in specs.items(editor.spec, _RULES, dict):
        if not rule.get("allow"):
            in_force.clear()  # rules apply in order, so it may undo any before it
        else:
            in_force.add(repr([rule.get(name) for name in ("type", "major", "minor", "access")]))
    wanted = {repr([node.type, node.major, node.minor, node.access]): node for node in nodes}
    rules = [
        {"allow": True, "type": node.type, "major": node.major, "minor": node.minor, "access": node.access}
        for key, node in wanted.items()
        if key not in in_force and node.type in ("b", "c") and node.access != "none"
    ]
    editor.add(_RULES, rules)


def json_object(**fields: object) -> Spec:
    """Makes a spec's object of the fields that are not None. Tuples become lists."""
    given = ((name, value) for name, value in fields.items() if value is not None)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in given}


def node_entry(node: NodeEdit, **more: object) -> Spec:
    """Spells a node as both OCI and CDI specs do."""
    numbers = json_object(type=node.type, major=node.major, minor=node.minor, fileMode=node.mode)
    return json_object(path=node.path, **more, **numbers, uid=node.uid, gid=node.gid)


def hook_entry(hook: Hook) -> Spec:
    """Spells a hook as both OCI and CDI specs do."""
    return json_object(path=hook.path, args=hook.args, env=hook.env, timeout=hook.timeout)


def _mount(mount: MountEdit) -> Spec:
    return json_object(
        destination=mount.destination, type=mount.type, source=mount.source, options=mount.options
    )


def _device(node: NodeEdit, container: Container) -> Spec:
    """Spells a node for linux.devices. One with no owner goes to the container's user, as CDI says."""
    uid = (container.user[0] or None) if node.uid is None else node.uid
    gid = (container.user[1] or None) if node.gid is None else node.gid
    return node_entry(node._replace(uid=uid, gid=gid))
