"""Turns a configuration file, ours or NVIDIA's, into checked values."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.config import documents, nvidia_toml
from gpu_runtime.config.keys import FORMAT_VERSION, KEYS
from gpu_runtime.config.validation import check, table, text

_SECTIONS = sorted({key.partition(".")[0] for key in KEYS if "." in key})
# `version` and the sections are gone by the time this is used. They are here to be suggested for a typo.
_VALUES = table(dict.fromkeys([*_SECTIONS, "version"], text) | {key: KEYS[key].validator for key in KEYS})
_SECTION = table({}, allow_unknown=True)


class Parsed(NamedTuple):
    """What a configuration file sets."""

    values: dict[str, Any]
    """By our key."""
    spelled: dict[str, str]
    """For each of those, the key as the file has it."""
    notes: list[str]
    """What the file sets that has no effect here."""

    @property
    def fields(self) -> dict[str, Any]:
        """The values by their field of Settings."""
        return {KEYS[key].field: value for key, value in self.values.items()}


def is_nvidia_toml(path: str) -> bool:
    """Whether the name is that of NVIDIA's file, or of a copy such as config.toml.bak."""
    name = os.path.basename(path).lower()
    return ".toml" in name and not name.endswith((".yaml", ".yml"))


def parse_config(path: str, data: bytes) -> Parsed:
    """Parses and checks the content of a file, in the format that its name tells."""
    try:
        content = documents.decode_configuration(data)
        if is_nvidia_toml(path):
            return Parsed(*nvidia_toml.translate(content))
        values = check(_by_dotted_key(documents.load_yaml(content)), _VALUES)
        return Parsed(values, {key: key for key in values}, [])
    except ValueError as error:
        raise Refusal(
            f"the configuration {path} is not valid: {str(error).rstrip('.')}",
            cure="Correct it, then check it with `gpu-runtime-ctl config`.",
            code="configuration.invalid",
        ) from error


def _by_dotted_key(document: object) -> dict[str, object]:
    """Checks a document's version, and flattens its sections into keys such as `features.imex`."""
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ValueError("it must hold lines of the form `key: value`, with a space after the colon")
    version = str(document.pop("version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise ValueError(f"it has version {quoted(version)}, and this release reads version {FORMAT_VERSION}")
    values = {str(key): value for key, value in document.items() if key not in _SECTIONS}
    for section in _SECTIONS:
        if document.get(section) is not None:
            for name, value in check(document[section], _SECTION, section).items():
                if f"{section}.{name}" in values:
                    raise ValueError(f"{section}.{name} is set twice; keep one")
                values[f"{section}.{name}"] = value
    return values
