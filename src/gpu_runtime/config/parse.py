"""Turns a configuration file, ours or NVIDIA's, into checked values."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.config import documents, incumbent
from gpu_runtime.config.keys import FORMAT_VERSION, KEYS, SECTIONS, nearest


class Parsed(NamedTuple):
    values: dict[str, object]
    """By our key."""
    spelled: dict[str, str]
    """For each of those, the key as the file has it."""
    notes: list[str]
    """What the file sets that has no effect here."""


def is_incumbent(path: str) -> bool:
    """Whether the name is that of NVIDIA's file, or of a copy such as config.toml.bak."""
    name = os.path.basename(path).lower()
    return ".toml" in name and not name.endswith((".yaml", ".yml"))


def parse_config(path: str, data: bytes) -> Parsed:
    notes: list[str] = []
    values: dict[str, object] = {}
    spelled: dict[str, str] = {}
    try:
        found = incumbent.translate(data, notes) if is_incumbent(path) else _own_keys(data)
        for key, spelling, value in found:
            if key in values:
                raise ValueError(f"{key} is set twice; keep one")
            try:
                values[key] = KEYS[key][1](value)
            except ValueError as error:
                raise ValueError(f"{spelling} must be {error}, but it is {_described(value)}") from None
            spelled[key] = spelling
    except ValueError as error:
        damage = documents.pasting_damage(data)
        cause = str(error).rstrip(".") + (f"; {damage}" if damage else "")
        raise Refusal(
            f"the configuration {path} is not valid: {cause}. "
            "Correct it, then check it with `gpu-runtime-ctl config`."
        ) from None
    return Parsed(values, spelled, notes)


def _described(value: object) -> str:
    """With its type, since "false" in quotes looks like just what was asked for."""
    if value is None or value == "":
        return "empty"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    if isinstance(value, (int, float)):
        return f"the number {value}"
    return "a section" if isinstance(value, dict) else quoted(str(value))


def _own_keys(data: bytes) -> Iterator[tuple[str, str, object]]:
    document = documents.load_yaml(documents.decode_configuration(data))
    if document is None:
        return
    if not isinstance(document, dict):
        raise ValueError("it must hold lines of the form `key: value`, with a space after the colon")
    version = document.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(
            f"it has version {quoted(str(version))}, and this release reads version {FORMAT_VERSION}"
        )
    for name, value in document.items():
        if name not in SECTIONS:
            entries = {str(name): value}
        elif value is None or isinstance(value, dict):
            entries = {f"{name}.{inner}": each for inner, each in (value or {}).items()}
        else:
            raise ValueError(f"{name} must be a section, with its keys indented below it")
        for key, each in entries.items():
            if key not in KEYS:
                suggestion = nearest(key, [*KEYS, *sorted(SECTIONS), "version"])
                hint = f" (did you mean {suggestion}?)" if suggestion else ""
                raise ValueError(f"there is no key {quoted(key)}{hint}")
            yield key, key, each
