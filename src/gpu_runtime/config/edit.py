"""Sets keys in a config.yaml of ours. It changes only the text at PyYAML's marks, so comments stay."""

from __future__ import annotations

import contextlib
import sys

import yaml

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config import documents
from gpu_runtime.config.parse import parse_config


def with_values(path: str, data: bytes, values: dict[str, object]) -> bytes:
    """Gives the file with these keys set, or refuses if it would not then mean exactly what is wanted."""
    wanted = parse_config(path, data).values | values
    text = documents.decode_configuration(data).rstrip("\n") + "\n"
    with contextlib.suppress(Refusal, yaml.YAMLError):
        for key, value in values.items():
            text = _with_value(text, key, spell(value))
        if parse_config(path, text.encode()).values == wanted:
            return text.encode()
    lines = ", ".join(f"{key}: {spell(value)}" for key, value in values.items())
    raise Refusal(
        f"{path} is laid out in a way that cannot be edited safely",
        cure=f"Set this in it by hand: {lines}",
        code="configuration.not-editable",
    )


def spell(value: object) -> str:
    """Writes a value as YAML on one line, with quotes only where it needs them."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=sys.maxsize)[1:-2]


def _with_value(text: str, key: str, value: str) -> str:
    """Replaces the key's value. A new key takes the place of its commented default, or joins its section."""
    entries = _entries(yaml.compose(text, yaml.SafeLoader))
    if key in entries:
        label, last = entries[key]
        # A list of `- item` lines ends only at the next key, which would take the comments above that too.
        while isinstance(last, yaml.SequenceNode) and not last.flow_style:
            last = last.value[-1]
        return f"{text[: label.end_mark.index]}: {value}{text[last.end_mark.index :]}"
    section, _, name = key.rpartition(".")
    if section and section not in entries:
        return f"{text}{section}:\n  {name}: {value}\n"
    start, indent = len(text), ""
    if section:
        label, body = entries[section]
        start = text.index("\n", label.end_mark.index) + 1
        indent = " " * (body.start_mark.column if isinstance(body, yaml.MappingNode) else 2)
    above, commented_default, rest = text.partition(f"\n{indent}#{name}:")
    if commented_default:
        return f"{above}\n{indent}{name}: {value}\n" + rest.partition("\n")[2]
    return f"{text[:start]}{indent}{name}: {value}\n{text[start:]}"


def _entries(node: yaml.Node | None, prefix: str = "") -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Gives the nodes of each key and its value, by dotted key."""
    entries = {}
    for label, value in node.value if isinstance(node, yaml.MappingNode) else ():
        entries[prefix + label.value] = label, value
        entries |= _entries(value, f"{prefix}{label.value}.")
    return entries
