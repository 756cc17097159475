"""Writes settings into the documented sample, which makes a config.yaml that explains itself."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpu_runtime.config import edit
from gpu_runtime.config.keys import KEYS
from gpu_runtime.config.parse import Parsed
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.programs import find_programs

_HERE = Path(__file__).parent
# Older stock files list it first.
_OLD_RUNTIME = "docker-runc"


def chosen_values(parsed: Parsed) -> dict[str, Any]:
    """Gives the values of a config.toml that are not our defaults. The stock file spells many defaults out."""
    return {key: value for key, value in parsed.values.items() if not _is_default(key, value)}


def _is_default(key: str, value: Any) -> bool:
    default = getattr(Settings(), KEYS[key].field)
    if key == "requests.allowed-capabilities":
        return set(value) == set(default)  # NVIDIA's order is not ours.
    if key == "runtimes" and not find_programs(_OLD_RUNTIME):
        return value in (default, (_OLD_RUNTIME, *default))
    return bool(value == default)


def documented(values: dict[str, Any], remarks: Iterable[str]) -> bytes:
    """Gives the sample with these keys set, below a comment of the remarks."""
    # A wheel carries the sample inside the package.
    carried = _HERE / "_sample.yaml"
    sample = carried if carried.exists() else _HERE.parents[2] / "config/config.yaml"
    return edit.with_values("config.yaml", as_comment(remarks) + sample.read_bytes(), values)


def as_comment(remarks: Iterable[str]) -> bytes:
    """Makes a paragraph of comments. A remark may hold a path, and so characters that YAML allows nowhere."""
    lines = ("".join(char if char.isprintable() else "?" for char in remark) for remark in remarks)
    return "".join(f"# {line}\n" for line in lines).encode() + b"\n"
