"""The rules of a CDI spec, versions 0.3.0 to 1.1.0. A file that breaks one is rejected whole, as engines do."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from voluptuous import Required

from gpu_runtime.base import limits
from gpu_runtime.base.errors import quoted
from gpu_runtime.config import validation
from gpu_runtime.config.validation import Fault, Validator, all_of, boolean, matching, must_be, one_of, rule

VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
HOOK_NAMES = ("prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop")

_KIND_PART = "[A-Za-z]([A-Za-z0-9_.-]*[A-Za-z0-9])?"
_DEVICE_NAME = "[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?"


def check_spec(document: Any) -> dict[str, Any]:
    """Gives the spec without its empty fields. Raises ValueError, naming the field and the rule."""
    version = document.get("cdiVersion") if isinstance(document, dict) else None
    if not isinstance(version, str) or version.removeprefix("v") not in VERSIONS:
        given = "missing" if version is None else quoted(str(version))
        raise ValueError(f"cdiVersion is {given}, but must be one of {', '.join(VERSIONS)}")
    version = version.removeprefix("v")
    spec: dict[str, Any] = validation.check(document, _schema(version))
    if "." in spec["kind"].partition("/")[2] and _is_before(version, "0.6.0"):
        raise ValueError(f"a dot in the class {_needs('0.6.0', version)}")
    names = set()
    for name in (device["name"] for device in spec["devices"]):
        if name[0].isdigit() and _is_before(version, "0.5.0"):
            raise ValueError(f"the device name {name}, which starts with a digit, {_needs('0.5.0', version)}")
        if name in names:
            raise ValueError(f"there are two devices named {name}")
        names.add(name)
    return spec


@functools.cache
def _schema(version: str) -> Validator:
    """Builds the validator of a whole spec of this version."""

    def since(first: str, validator: Validator) -> Validator:
        return _refused(_needs(first, version)) if _is_before(version, first) else validator

    def until(last: str, validator: Validator) -> Validator:
        return _refused(f"was removed after cdiVersion {last}") if _is_before(last, version) else validator

    number, strings = validation.integer(), _list(_string)
    env = _list(all_of(_string, rule("of the form NAME=value", lambda entry: entry.find("=") > 0)))
    annotations = since("0.6.0", _string_map)
    node: dict[Any, Validator] = {
        Required("path"): _string,
        "hostPath": since("0.5.0", _string),
        "type": one_of("b", "c", "u", "p"),
        "permissions": matching("none|[rwm]*", "letters of rwm, or none"),
        **dict.fromkeys(("major", "minor", "fileMode", "uid", "gid"), number),
    }
    mount = {
        Required("hostPath"): _string,
        Required("containerPath"): _string,
        "options": strings,
        "type": since("0.4.0", _string),
    }
    hook = {
        Required("hookName"): one_of(*HOOK_NAMES),
        Required("path"): _string,
        "args": strings,
        "env": env,
        "timeout": number,
    }
    intel_rdt = {
        "closID": all_of(_string, matching(r"(?!\.\.?$)[^/\n]+", "a plain file name")),
        **dict.fromkeys(("l3CacheSchema", "memBwSchema"), _string),
        **dict.fromkeys(("enableCMT", "enableMBM"), until("1.0.0", boolean)),
        "schemata": since("1.1.0", strings),
        "enableMonitoring": since("1.1.0", boolean),
    }
    net_device = {Required("hostInterfaceName"): _string, Required("name"): _string}
    edits = {
        "env": env,
        "deviceNodes": _list(_object(node)),
        "mounts": _list(_object(mount)),
        "hooks": _list(_object(hook)),
        "additionalGids": since("0.7.0", _list(number)),
        "intelRdt": since("0.7.0", _object(intel_rdt)),
        "netDevices": since("1.1.0", _list(_object(net_device))),
    }
    name = matching(_DEVICE_NAME, "a device name, of letters, digits and, inside it, _ - . :")
    device = {
        Required("name"): all_of(_string, name),
        "annotations": annotations,
        Required("containerEdits"): all_of(_object(edits), rule("at least one edit", bool)),
    }
    spec = {
        Required("cdiVersion"): _string,
        Required("kind"): matching(f"{_KIND_PART}/{_KIND_PART}", "of the form vendor.com/class"),
        "annotations": annotations,
        Required("devices"): _list(_object(device)),
        "containerEdits": _object(edits),
    }
    return _object(spec)


def _object(fields: Mapping[Any, Validator]) -> Validator:
    """Accepts an object as the engines' reader, Go's, does: a name in any case, and an empty field as absent."""
    names = {str(field).lower(): str(field) for field in fields}

    def tidy(value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {
            names.get(str(given).lower(), str(given)): inner
            for given, inner in value.items()
            if inner not in (None, "", [], {}) or str(given).lower() not in names
        }

    return all_of(tidy, validation.table(fields))


def _list(item: Validator) -> Validator:
    return validation.list_of(item, limits.SPEC_LIST_ITEMS)


def _string(value: object) -> str:
    """Accepts any scalar as a string, spelt as the engines do (sigs.k8s.io/yaml, `convertToJSONableObject`)."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return _float_text(value)
    if not isinstance(value, (str, int)) or "\0" in str(value):
        raise must_be("a string", value)
    return str(value)


def _float_text(value: float) -> str:
    """Spells a number as Go's FormatFloat(value, 'g', -1, 32): in the fewest digits that tell a float32."""
    single = ctypes.c_float(value).value
    digits = next((n for n in range(1, 9) if ctypes.c_float(float(f"{single:.{n}g}")).value == single), 9)
    if abs(single) >= 1e6:
        return f"{single:.{digits - 1}e}"
    return f"{float(f'{single:.{digits}g}'):.9g}"


def _string_map(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise must_be("a map of strings to strings", value)
    return {_string(key): _string(inner) for key, inner in value.items()}


def _refused(why: str) -> Validator:
    def refuse(value: object) -> None:
        raise Fault(why)

    return refuse


def _is_before(version: str, other: str) -> bool:
    return VERSIONS.index(version) < VERSIONS.index(other)


def _needs(first: str, version: str) -> str:
    return f"needs cdiVersion {first} or later, but the file has {version}"
