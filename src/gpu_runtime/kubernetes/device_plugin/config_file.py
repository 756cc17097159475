"""Reads the configuration file of NVIDIA's plugin, and says what in it has no effect."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, quoted, reason
from gpu_runtime.config import documents
from gpu_runtime.kubernetes.common.selection import Selection
from gpu_runtime.kubernetes.device_plugin import values
from gpu_runtime.kubernetes.device_plugin.config import Share
from gpu_runtime.kubernetes.device_plugin.options import OPTIONS
from gpu_runtime.linux import files

T = TypeVar("T")

_SLICING = "sharing.timeSlicing"
_SHARE_KEYS = ("name", "replicas", "rename", "devices")
_KEYS = (
    "version",
    *(option.key for option in OPTIONS if option.key),
    "devices.include",
    "devices.exclude",
    f"{_SLICING}.renameByDefault",
    f"{_SLICING}.failRequestsGreaterThanOne",
    f"{_SLICING}.resources",
    "sharing.mps",
    "resources",
    # For the program that labels nodes, which shares the file.
    "flags.gfd",
    "flags.useNodeFeatureAPI",
)
_SECTIONS = ("flags", "flags.plugin", "imex", "devices", "sharing", _SLICING)
# YAML reads a bare 1:0 as sixty, which would name another device.
_BARE_MIG_INDEX = re.compile(r"(?m)(?:^\s*-\s|[\[,])\s*([1-9][0-9]*:[0-5]?[0-9])\s*(?:[,\]#]|$)")


def checked(name: str, value: object, parse: Callable[[object], T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        actual = "missing" if value is None else quoted(str(value))
        raise ValueError(f"{name} must be {error}, but it is {actual}") from None


def read_file(path: str, warnings: list[str]) -> dict[str, Any]:
    """Fields of Config."""
    try:
        data = files.read_bytes(path, limits.CONFIG_BYTES)
    except OSError as error:
        raise Refusal(
            f"cannot read the configuration {reason(error)}. Restore it, or name another with --config-file."
        ) from None
    try:
        return _fields(data, warnings)
    except ValueError as error:
        damage = documents.pasting_damage(data)
        raise Refusal(
            f"the configuration {path} is not valid: {error}{f'; {damage}' if damage else ''}. "
            "Correct it, then check it with `gpu-device-plugin --check-config`."
        ) from None


def _fields(data: bytes, warnings: list[str]) -> dict[str, Any]:
    found = dict(_walk(documents.load_yaml(data), "", warnings))
    if bare := _BARE_MIG_INDEX.search(re.sub(r"#.*", "", documents.decode(data))):
        raise ValueError(f'YAML reads {bare[1]} as a number; write "{bare[1]}", in quotes')
    if found.get("version", "v1") != "v1":
        raise ValueError(f"it has version {quoted(str(found['version']))}, and this release reads v1")
    if "sharing.mps" in found:
        raise ValueError(f"sharing.mps asks for MPS, which is not supported yet; use {_SLICING}")
    if found.get("resources"):
        warnings.append(f"the key resources is ignored, as by NVIDIA's plugin. Use {_SLICING}.resources.")

    def get(key: str, parse: Callable[[object], T], default: T) -> T:
        return checked(key, found[key], parse) if key in found else default

    fields = {each.field: get(each.key, each.parse, None) for each in OPTIONS if each.key in found}
    fields["selection"] = Selection(
        get("devices.include", values.device_names, None), get("devices.exclude", values.device_names, ())
    )
    if _SLICING in found:
        entries = found.get(f"{_SLICING}.resources")
        if not entries or not isinstance(entries, list):
            raise ValueError(f"{_SLICING}.resources must be a list of entries, each with name and replicas")
        rename = get(f"{_SLICING}.renameByDefault", values.boolean, False)
        fields["one_replica_each"] = get(f"{_SLICING}.failRequestsGreaterThanOne", values.boolean, False)
        fields["shares"] = tuple(
            _share(f"{_SLICING}.resources[{number}]", entry, rename, warnings)
            for number, entry in enumerate(entries)
        )
    return fields


def _walk(section: object, place: str, warnings: list[str]) -> Iterator[tuple[str, object]]:
    if section is None:
        return
    if not isinstance(section, dict):
        raise ValueError(f"{place or 'it'} must hold lines of the form `key: value`")
    for name, value in section.items():
        key = f"{place}.{name}".removeprefix(".")
        if key not in (*_KEYS, *_SECTIONS):
            warnings.append(_unknown(key))
        elif value is not None:
            yield key, value
            if key in _SECTIONS:
                yield from _walk(value, key, warnings)


def _unknown(key: str) -> str:
    places = [*_KEYS, *_SECTIONS, *(f"{_SLICING}.resources[].{name}" for name in _SHARE_KEYS)]
    by_name: dict[str, list[str]] = {}
    for place in places:
        by_name.setdefault(place.rpartition(".")[2].lower(), []).append(place)
    nearest = difflib.get_close_matches(key.rpartition(".")[2].lower(), by_name, 1, 0.7)
    cure = f"Did you mean {' or '.join(by_name[nearest[0]])}?" if nearest else "Remove it."
    return f"the key {quoted(key)} is unknown, and is ignored. {cure}"


def _share(place: str, entry: object, rename_by_default: bool, warnings: list[str]) -> Share:
    if not isinstance(entry, dict):
        raise ValueError(f"{place} must have the keys name and replicas")
    warnings += [_unknown(f"{place}.{key}") for key in entry if key not in _SHARE_KEYS]
    name = checked(f"{place}.name", entry.get("name"), values.resource_name)
    offered_as = entry.get("rename") or (f"{name}.shared" if rename_by_default else name)
    return Share(
        name,
        checked(f"{place}.rename", offered_as, values.resource_name),
        checked(f"{place}.replicas", entry.get("replicas"), _replicas),
        checked(f"{place}.devices", entry.get("devices"), _shared_devices),
    )


def _replicas(value: object) -> int:
    if type(value) is not int or value < 2:
        raise ValueError("a whole number of at least 2")
    return value


def _shared_devices(value: object) -> tuple[str, ...] | int | None:
    if value in (None, "all"):
        return None
    if type(value) is int and value > 0:
        return value
    try:
        return values.device_names(value)
    except ValueError as error:
        raise ValueError(f"all, a count above 0, or {error}") from None
