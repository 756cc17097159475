"""The rules of a CDI spec, versions 0.3.0 to 1.1.0. A file that breaks one is rejected whole, as engines do."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from gpu_runtime.base import limits
from gpu_runtime.base.errors import quoted

VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
HOOK_NAMES = ("prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop")

_KIND_PART = "[A-Za-z]([A-Za-z0-9_.-]*[A-Za-z0-9])?"
_KIND = re.compile(f"{_KIND_PART}/{_KIND_PART}")
_DEVICE_NAME = re.compile("[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?")


class Field(NamedTuple):
    shape: Any
    """A type, a tuple of the allowed values, a table of fields, or a list holding the shape of each item."""
    since: str = VERSIONS[0]
    required: bool = False
    until: str | None = None


_TEXT, _NUMBER, _TEXTS, _NAME = Field(str), Field(int), Field([str]), Field(str, required=True)
_NODE = {
    "path": _NAME,
    "hostPath": Field(str, "0.5.0"),
    "type": Field(("", "b", "c", "u", "p")),
    "permissions": _TEXT,
    **dict.fromkeys(("major", "minor", "fileMode", "uid", "gid"), _NUMBER),
}
_MOUNT = {"hostPath": _NAME, "containerPath": _NAME, "options": _TEXTS, "type": Field(str, "0.4.0")}
_HOOK = {
    "hookName": Field(HOOK_NAMES, required=True),
    "path": _NAME,
    "args": _TEXTS,
    "env": _TEXTS,
    "timeout": _NUMBER,
}
_RDT = {
    **dict.fromkeys(("closID", "l3CacheSchema", "memBwSchema"), _TEXT),
    **dict.fromkeys(("enableCMT", "enableMBM"), Field(bool, until="1.0.0")),
    "schemata": Field([str], "1.1.0"),
    "enableMonitoring": Field(bool, "1.1.0"),
}
_EDITS = {
    "env": _TEXTS,
    "deviceNodes": Field([_NODE]),
    "mounts": Field([_MOUNT]),
    "hooks": Field([_HOOK]),
    "additionalGids": Field([int], "0.7.0"),
    "intelRdt": Field(_RDT, "0.7.0"),
    "netDevices": Field([{"hostInterfaceName": _NAME, "name": _NAME}], "1.1.0"),
}
_ANNOTATIONS = Field(dict, "0.6.0")
_DEVICE = {"name": _NAME, "annotations": _ANNOTATIONS, "containerEdits": Field(_EDITS, required=True)}
_SPEC = {
    "cdiVersion": _NAME,
    "kind": _NAME,
    "annotations": _ANNOTATIONS,
    "devices": Field([_DEVICE], required=True),
    "containerEdits": Field(_EDITS),
}
_SHAPE_NAMES = {str: "a string (put it in quotes)", int: "a whole number, 0 or more", bool: "true or false"}


def check_spec(document: Any) -> dict[str, Any]:
    """The spec without its empty fields. Raises ValueError, naming the field and the rule."""
    version = document.get("cdiVersion") if isinstance(document, dict) else None
    if not isinstance(version, str) or version.removeprefix("v") not in VERSIONS:
        given = "missing" if version is None else quoted(str(version))
        raise ValueError(f"cdiVersion is {given}, but must be one of {', '.join(VERSIONS)}")
    version = version.removeprefix("v")
    spec: dict[str, Any] = _check(document, _SPEC, "", version)

    if not _KIND.fullmatch(spec["kind"]):
        raise ValueError(f"kind is {quoted(spec['kind'])}, but must have the form vendor.com/class")
    if "." in spec["kind"].partition("/")[2]:
        _need("0.6.0", version, "a dot in the class")
    seen = set()
    for device in spec["devices"]:
        name = device["name"]
        if not _DEVICE_NAME.fullmatch(name):
            raise ValueError(
                f"the device name {quoted(name)} may hold only letters, digits and, inside it, _ - . :"
            )
        if name[0].isdigit():
            _need("0.5.0", version, f"the device name {name}, which starts with a digit,")
        if name in seen:
            raise ValueError(f"there are two devices named {name}")
        seen.add(name)
    for edits in (spec.get("containerEdits", {}), *(device["containerEdits"] for device in spec["devices"])):
        _check_edits(edits)
    return spec


def _need(since: str, version: str, what: str) -> None:
    if VERSIONS.index(version) < VERSIONS.index(since):
        raise ValueError(f"{what} needs cdiVersion {since} or later, but the file has {version}")


def _check(value: Any, shape: Any, where: str, version: str) -> Any:
    if isinstance(shape, dict):
        return _check_table(value, shape, where, version)
    if isinstance(shape, list):
        if not isinstance(value, list) or len(value) > limits.SPEC_LIST_ITEMS:
            raise ValueError(f"{where} must be a list, of at most {limits.SPEC_LIST_ITEMS} items")
        return [_check(item, shape[0], f"{where}[{at}]", version) for at, item in enumerate(value)]
    if isinstance(shape, tuple):
        if value not in shape:
            raise ValueError(f"{where} must be one of {', '.join(filter(None, shape))}")
    elif shape is dict:
        if not isinstance(value, dict) or not all(
            isinstance(each, str) for pair in value.items() for each in pair
        ):
            raise ValueError(f"{where} must map strings to strings")
    elif shape is str and type(value) is int:
        return str(value)  # `name: 0`, which the engines' YAML reader accepts
    elif (
        type(value) is not shape
        or (shape is int and not 0 <= value < 2**63)
        or (shape is str and "\0" in value)
    ):
        raise ValueError(f"{where} must be {_SHAPE_NAMES[shape]}")
    return value


def _check_table(value: Any, fields: dict[str, Field], where: str, version: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be an object")
    prefix = where + "." if where else ""
    # Go's JSON reader, and so every engine, ignores the case of field names.
    names = {name.lower(): name for name in fields}
    checked = {}
    for given, inner in value.items():
        name = names.get(str(given).lower())
        if name is None:
            raise ValueError(
                f"there is no field {quoted(prefix + str(given))} in CDI {VERSIONS[-1]} or earlier"
            )
        if inner is None or inner in ("", [], {}):
            continue
        field = fields[name]
        _need(field.since, version, prefix + name)
        if field.until and VERSIONS.index(version) > VERSIONS.index(field.until):
            raise ValueError(f"{prefix}{name} was removed after cdiVersion {field.until}")
        checked[name] = _check(inner, field.shape, prefix + name, version)
    for name, field in fields.items():
        if field.required and not checked.get(name):
            raise ValueError(f"{prefix}{name} is missing or empty")
    return checked


def _check_edits(edits: dict[str, Any]) -> None:
    for entry in (
        *edits.get("env", ()),
        *(each for hook in edits.get("hooks", ()) for each in hook.get("env", ())),
    ):
        if entry.find("=") < 1:
            raise ValueError(f"the environment entry {quoted(entry)} must have the form NAME=value")
    for node in edits.get("deviceNodes", ()):
        if (access := node.get("permissions", "")) != "none" and access.strip("rwm"):
            raise ValueError(f"the permissions of {quoted(node['path'])} must be letters of rwm, or none")
    name = edits.get("intelRdt", {}).get("closID", "")
    if name in (".", "..") or "/" in name or "\n" in name:
        raise ValueError(f"closID is {quoted(name)}, but must be a plain file name")
