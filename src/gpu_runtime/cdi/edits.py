"""Translates between Edits and the `containerEdits` of a CDI spec, in both directions."""

from __future__ import annotations

import os
import stat

from gpu_runtime.base.errors import Refusal
from gpu_runtime.linux.files import status_of
from gpu_runtime.oci.apply import hook_entry, json_object, node_entry
from gpu_runtime.oci.spec import is_bind
from gpu_runtime.plan.edits import Edits, Hook, MountEdit, NodeEdit
from gpu_runtime.plan.model import Variable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_runtime.oci.spec import Spec

_NODE_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}
_REASON = "a CDI device"


def to_cdi(edits: Edits) -> Spec:
    """Spells edits as a `containerEdits` object."""
    nodes = [
        node_entry(node, hostPath=node.source if node.source != node.path else None) for node in edits.nodes
    ]
    sections = {
        "env": [f"{variable.name}={variable.value}" for variable in edits.env],
        "deviceNodes": nodes,
        "additionalGids": list(edits.groups),
        "mounts": [
            json_object(
                hostPath=mount.source, containerPath=mount.destination, type=mount.type, options=mount.options
            )
            for mount in edits.mounts
        ],
        "hooks": [{"hookName": hook.stage, **hook_entry(hook)} for hook in edits.hooks],
    }
    return {name: section for name, section in sections.items() if section}


def from_cdi(entry: Spec, spec_path: str) -> Edits:
    """Reads a valid `containerEdits` object of the file `spec_path`, and refuses one that the host has outgrown."""
    variables = (text.partition("=") for text in entry.get("env", ()))
    fields: list[tuple[str, str, object]] = [
        ("linux.netDevices", device["hostInterfaceName"], {"name": device["name"]})
        for device in entry.get("netDevices", ())
    ]
    if "intelRdt" in entry:
        fields.append(("linux", "intelRdt", entry["intelRdt"]))
    return Edits(
        nodes=tuple(_node(node, spec_path) for node in entry.get("deviceNodes", ())),
        mounts=tuple(_mount(mount, spec_path) for mount in entry.get("mounts", ())),
        env=tuple(Variable(name, value, _REASON) for name, _, value in variables),
        groups=tuple(filter(None, entry.get("additionalGids", ()))),
        hooks=tuple(
            Hook(
                hook["hookName"],
                hook["path"],
                _tuple(hook, "args"),
                _tuple(hook, "env"),
                hook.get("timeout"),
                _REASON,
            )
            for hook in entry.get("hooks", ())
        ),
        fields=tuple(fields),
    )


def _tuple(entry: Spec, name: str) -> tuple[str, ...] | None:
    return tuple(entry[name]) if name in entry else None


def _mount(entry: Spec, spec_path: str) -> MountEdit:
    if is_bind(entry) and not os.path.exists(entry["hostPath"]):
        raise _stale(spec_path, entry["hostPath"], "is not on this host")
    return MountEdit(
        entry["hostPath"], entry["containerPath"], entry.get("type"), _tuple(entry, "options"), _REASON
    )


def _node(entry: Spec, spec_path: str) -> NodeEdit:
    """Reads a node. If the spec leaves out its type or its numbers, the host's own node supplies them."""
    source: str = entry.get("hostPath") or entry["path"]
    kind, mode = entry.get("type", ""), entry.get("fileMode")
    major, minor = entry.get("major", 0), entry.get("minor", 0)
    if not kind or not (major or kind == "p"):
        status = status_of(source)
        real_kind = status and _NODE_TYPES.get(stat.S_IFMT(status.st_mode))
        if not status or not real_kind or kind.replace("u", "c") not in ("", real_kind):
            raise _stale(spec_path, source, "is not such a device on this host")
        kind, mode = kind or real_kind, entry.get("fileMode", status.st_mode & 0o777)
        if not major:
            major, minor = os.major(status.st_rdev), os.minor(status.st_rdev)
    uid, gid, access = entry.get("uid"), entry.get("gid"), entry.get("permissions", "rwm")
    return NodeEdit(entry["path"], source, kind, major, minor, mode, uid, gid, access, _REASON)


def _stale(spec_path: str, host_path: str, lack: str) -> Refusal:
    return Refusal(
        f"the CDI spec {spec_path} names {host_path}, which {lack}",
        cure="Have its maker write it again; ours is `gpu-runtime-ctl cdi generate`.",
        code="plan.stale-cdi-spec",
    )
