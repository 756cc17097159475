"""Reads what we need from an OCI spec. The spec itself stays plain JSON, so that unknown fields survive."""

from __future__ import annotations

import os

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.oci.container import IdRange, Limits
from gpu_runtime.plan.image import Volume
from gpu_runtime.request.model import RequestInput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Spec = dict[str, Any]

_DOCKERS_HOOK = ["nvidia-container-runtime-hook", "prestart"]
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a number"}


def _invalid(what: str) -> Refusal:
    return Refusal(
        f"the bundle's config.json is not a valid OCI spec: {what}",
        cure="Have the engine write it again.",
        code="request.invalid-spec",
    )


def get(parent: Spec, path: str, kind: type, where: str = "") -> Any:
    """Gives the value at a dotted path, or an empty `kind` if it is absent or null. Refuses one of another type."""
    value: Any = parent
    names = path.split(".")
    for depth, name in enumerate(names, 1):
        value = value.get(name)
        if value is None:
            return kind()
        wanted = kind if depth == len(names) else dict
        if not isinstance(value, wanted):
            raise _invalid(f"{where}{'.'.join(names[:depth])} must be {_KINDS[wanted]}")
    return value


def items(spec: Spec, path: str, kind: type) -> list[Any]:
    """Gives the list at a dotted path, having checked its length and the type of its items."""
    values: list[Any] = get(spec, path, list)
    if len(values) > limits.SPEC_LIST_ITEMS:
        raise _invalid(f"{path} has more than {limits.SPEC_LIST_ITEMS} items, which is the limit")
    if not all(isinstance(value, kind) for value in values):
        raise _invalid(f"each item of {path} must be {_KINDS[kind]}")
    return values


def environment(spec: Spec) -> dict[str, str]:
    """Reads the variables. Of two with one name the last counts, since Docker appends its own to the image's."""
    entries = (entry.partition("=") for entry in items(spec, "process.env", str))
    return {name: value for name, equals, value in entries if equals}


def _mount_field(mount: Spec, name: str, kind: type = str) -> Any:
    return get(mount, name, kind, "a mount's ")


def read_request_input(spec: Spec) -> RequestInput:
    """Picks out the parts of a spec that can carry a request."""
    mounts = items(spec, "mounts", dict)
    return RequestInput(
        env=environment(spec),
        mounts=tuple((_mount_field(mount, "source"), _mount_field(mount, "destination")) for mount in mounts),
        annotations={
            name: value for name, value in get(spec, "annotations", dict).items() if isinstance(value, str)
        },
        privileged=_is_privileged(spec),
        has_gpus_flag=_has_gpus_flag(spec, mounts),
    )


def _is_privileged(spec: Spec) -> bool:
    # Before OCI 1.0 the capabilities were one list.
    flat = isinstance(get(spec, "process", dict).get("capabilities"), list)
    return "CAP_SYS_ADMIN" in items(
        spec, "process.capabilities" if flat else "process.capabilities.bounding", str
    )


def _can_nest(spec: Spec) -> bool:
    """Whether the container is set up to run others, as by `--privileged`.

    The kernel lets a user namespace mount procfs only while one is wholly visible (`mount_too_revealing` in
    fs/namespace.c), so engines then mask nothing in it.
    """
    covered = (*items(spec, "linux.maskedPaths", str), *items(spec, "linux.readonlyPaths", str))
    return not any(path.startswith("/proc/") for path in covered) and _is_privileged(spec)


def read_limits(spec: Spec) -> Limits:
    """Reads the limits on the container's resources that bear on a grant."""
    rlimits = (
        entry for entry in items(spec, "process.rlimits", dict) if entry.get("type") == "RLIMIT_NOFILE"
    )
    nofile = next(rlimits, None)
    return Limits(
        # With none in the spec, the container inherits the engine's, as we have.
        open_files=get(nofile, "soft", int, "an rlimit's ") if nofile else os.sysconf("SC_OPEN_MAX"),
        pids=get(spec, "linux.resources.pids.limit", int),
        memory=get(spec, "linux.resources.memory.limit", int),
    )


def _has_gpus_flag(spec: Spec, mounts: list[Spec]) -> bool:
    """Whether dockerd has added the hook by which it serves --gpus (moby, daemon/nvidia_linux.go).

    Podman and CRI-O can be set up to add a hook of that name to every container, so the spec must also be
    Docker's. That shows in a mount such as DATA-ROOT/containers/ID/hostname, which no image can ask for.
    """
    if not any(hook.get("args") == _DOCKERS_HOOK for hook in items(spec, "hooks.prestart", dict)):
        return False
    sources = (_mount_field(mount, "source").split("/") for mount in mounts)
    return any(
        parts[-3:-2] == ["containers"]
        and len(parts[-2]) == 64
        and parts[-1] in ("hostname", "hosts", "resolv.conf")
        for parts in sources
    )


def is_bind(mount: Spec) -> bool:
    return mount.get("type") == "bind" or any(
        option in ("bind", "rbind") for option in mount.get("options") or ()
    )


def read_volumes(spec: Spec) -> list[Volume]:
    """Describes each of the spec's mounts for the planner."""
    volumes = []
    for mount in items(spec, "mounts", dict):
        options = _mount_field(mount, "options", list)
        access = [option for option in options if option in ("ro", "rro", "rw")]
        destination = os.path.normpath("/" + _mount_field(mount, "destination").lstrip("/"))
        # A procfs that shows only processes has no /proc/driver.
        filesystem = "" if "subset=pid" in options else _mount_field(mount, "type")
        source = _mount_field(mount, "source") if is_bind(mount) else ""
        keep_whole = filesystem == "proc" and _can_nest(spec)
        volumes.append(Volume(destination, filesystem, not access or access[-1] == "rw", source, keep_whole))
    return volumes


def has_user_namespace(spec: Spec) -> bool:
    return any(namespace.get("type") == "user" for namespace in items(spec, "linux.namespaces", dict))


def id_map(spec: Spec, kind: str) -> tuple[IdRange, ...]:
    """Reads the map of the container's user namespace. `kind` is uid or gid."""
    path = f"linux.{kind}Mappings"
    fields = ("containerID", "hostID", "size")
    return tuple(
        IdRange(*(get(line, name, int, path + ".") for name in fields)) for line in items(spec, path, dict)
    )
