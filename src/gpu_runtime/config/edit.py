"""Sets keys in a config.yaml of ours, keeping its comments."""

from __future__ import annotations

import json
import re

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config import documents
from gpu_runtime.config.parse import parse_config


def with_values(path: str, data: bytes, values: dict[str, object]) -> bytes:
    """Works line by line, and refuses a file that would not then mean exactly what is wanted."""
    wanted = parse_config(path, data).values | values
    text = documents.decode_configuration(data).replace("\r\n", "\n").rstrip("\n") + "\n"
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        text = _with_line(text, section, name, json.dumps(value))
    try:
        if parse_config(path, text.encode()).values == wanted:
            return text.encode()
    except Refusal:
        pass
    lines = ", ".join(f"{key}: {json.dumps(value)}" for key, value in values.items())
    raise Refusal(
        f"{path} is laid out in a way that cannot be edited safely. Set this in it by hand: {lines}"
    )


def _with_line(text: str, section: str, name: str, value: str) -> str:
    start, indent = 0, ""
    if section:
        if not re.search(rf"(?m)^{section}:", text):
            text += f"{section}:\n"
        heading = re.search(rf"(?m)^{section}:.*\n( *)", text)
        assert heading
        start, indent = heading.start(1), heading[1] or "  "
    line = f"{indent}{name}: {value}\n"
    # A live line, with the items of a list below it, or else the commented default.
    for pattern in (rf"(?m)^{indent}{name}:.*\n(?: *- .*\n)*", rf"(?m)^{indent}#{name}:.*\n"):
        if found := re.compile(pattern).search(text, start):
            return text[: found.start()] + line + text[found.end() :]
    return text[:start] + line + text[start:] if section else text + line
