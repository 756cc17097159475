"""Turns a configuration file, ours or NVIDIA's, into checked values."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.config import documents, nvidia_toml
from gpu_runtime.config.keys import DNS_LABEL, FORMAT_VERSION, KEYS
from gpu_runtime.config.validation import check, rule, table

_SECTIONS = sorted({key.partition(".")[0] for key in KEYS if "." in key})
_VALUES = table(
    {
        # A section's name is left after flattening only if it holds something else than keys.
        **dict.fromkeys(_SECTIONS, rule("a section, with its keys indented below it", lambda _: False)),
        "version": str,  # It is checked first. Here it can be suggested for a typo.
        **{name: key.validator for name, key in KEYS.items()},
    }
)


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
        values = _own_values(documents.load_yaml(content))
        return Parsed(values, {key: key for key in values}, _impossible_namespaces(values))
    except ValueError as error:
        raise Refusal(
            f"the configuration {path} is not valid: {str(error).rstrip('.')}",
            cure=f"Correct it, then check it with `gpu-runtime-ctl config {shlex.quote(path)}`.",
            code="configuration.invalid",
        ) from error


def _impossible_namespaces(values: dict[str, Any]) -> list[str]:
    """Notes the exempt namespaces that no cluster can have. They are no error, since release 0.1 accepted them."""
    return [
        f"kubernetes.exempt-namespaces lists {quoted(name)}, which exempts nothing: no namespace can have that name. "
        + (
            "For one DaemonSet, use kubernetes.exempt-workloads"
            if "/" in name
            else "Name each in full, in lower case"
        )
        for name in values.get("kubernetes.exempt-namespaces", ())
        if not re.fullmatch(DNS_LABEL, name)
    ]


def valid_part(data: bytes) -> Parsed:
    """Gives the valid keys of a config.yaml that is refused as a whole, so that doctor can go on.

    If it is not even YAML, they are those above the line at which it stops being so.
    """
    values: dict[str, Any] = {}
    with contextlib.suppress(ValueError):
        for key, value in _by_dotted_key(_load_start(documents.decode_configuration(data).split("\n"))):
            with contextlib.suppress(KeyError, ValueError):
                values[key] = check(value, KEYS[key].validator)
    return Parsed(values, {key: key for key in values}, [])


def _load_start(lines: list[str]) -> object:
    """Parses as many of the first lines as are YAML. An open bracket is noticed only some lines later."""
    while True:
        try:
            return documents.load_yaml("\n".join(lines))
        except documents.LineError as error:
            lines = lines[: min(error.line, len(lines)) - 1]


def _own_values(document: object) -> dict[str, Any]:
    """Checks a document of our own format, and gives its values by dotted key."""
    if document is not None and not isinstance(document, dict):
        raise ValueError("it must hold lines of the form `key: value`, with a space after the colon")
    values = {}
    for key, value in _by_dotted_key(document):
        if key in values:
            raise ValueError(f"{key} is set twice; keep one")
        values[key] = value
    version = str(values.pop("version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise ValueError(f"it has version {quoted(version)}, and this release reads version {FORMAT_VERSION}")
    return dict(check(values, _VALUES))


def _by_dotted_key(document: object) -> Iterator[tuple[str, object]]:
    """Flattens a document's sections into keys such as `features.imex`."""
    for name, value in document.items() if isinstance(document, dict) else ():
        if name in _SECTIONS and (value is None or isinstance(value, dict)):
            yield from ((f"{name}.{key}", inner) for key, inner in (value or {}).items())
        else:
            yield str(name), value
