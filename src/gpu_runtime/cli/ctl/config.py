"""`gpu-runtime-ctl config`: shows, checks and converts the configuration."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_table, print_warnings
from gpu_runtime.config.keys import FORMAT_VERSION, KEYS
from gpu_runtime.config.load import (
    NVIDIA_CONFIG,
    PACKAGE_DEFAULTS,
    find_config,
    package_defaults,
    read_config,
    settings_with,
)
from gpu_runtime.config.parse import Parsed, is_nvidia_toml, parse_config
from gpu_runtime.install.takeover import convert_config


def config(
    file: Annotated[Path | None, typer.Argument(help="A file to read, in place of the one in force.")] = None,
    convert: Annotated[
        bool, typer.Option("--convert", help="Print NVIDIA's config.toml, or FILE, as a config.yaml of ours.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the settings in force, and their sources.

    Fails if the file is not valid. If NVIDIA's toolkit on this host ignores capabilities and requirements,
    --convert also turns on the two settings that keep its jobs working, and says so.

    \b
    Examples:
      gpu-runtime-ctl config
      gpu-runtime-ctl config new.yaml
      gpu-runtime-ctl config --convert > config.yaml
    """
    path = str(file.absolute()) if file else find_config()
    if convert and not file and not is_nvidia_toml(path):
        path = NVIDIA_CONFIG
        if not Path(path).exists():
            raise Refusal(
                f"there is no {path} to convert",
                cure="Name the file: `gpu-runtime-ctl config --convert FILE`.",
                code="configuration.nothing-to-convert",
            )
    if not convert:
        _show(path, parse_config(path, read_config(path)) if path else Parsed({}, {}, []), as_json)
        return
    data, warnings = convert_config(path)
    if as_json:
        print_json(_document(parse_config("config.yaml", data)))
    else:
        print(data.decode(), end="")
    print_warnings(warnings)


def _show(path: str, parsed: Parsed, as_json: bool) -> None:
    """Prints every setting, with its value and where that comes from."""
    settings = settings_with(parsed.fields)
    packaged, entries = package_defaults(), {}
    for key, (field, _) in KEYS.items():
        value = getattr(settings, field)
        from_file = key in parsed.values and parsed.values[key] == value
        entries[key] = {
            "value": value,
            "source": path if from_file else PACKAGE_DEFAULTS if field in packaged else "default",
            "key": parsed.spelled.get(key),
        }
    if as_json:
        print_json({"file": path or None, "settings": entries, "notes": parsed.notes})
        return
    print(f"Configuration: {path or 'none, so the defaults apply'}")
    print_table(
        ("KEY", "VALUE", "FROM"),
        [(key, _plain(entry["value"]), _source(key, entry)) for key, entry in entries.items()],
    )
    print_warnings(parsed.notes)


def _plain(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value) or "none"


def _source(key: str, entry: dict[str, Any]) -> str:
    """Names the file that sets a key, with the key's name there if that differs."""
    if entry["source"] in ("default", PACKAGE_DEFAULTS):
        return str(entry["source"])
    name = Path(entry["source"]).name
    return name if entry["key"] == key else f"{name}: {entry['key']}"


def _document(parsed: Parsed) -> dict[str, Any]:
    """Lays the values out as our file does, in sections and in the order of the table of settings."""
    document: dict[str, Any] = {"version": FORMAT_VERSION}
    for key in KEYS:
        if key in parsed.values:
            section, _, name = key.rpartition(".")
            place = document.setdefault(section, {}) if section else document
            place[name] = parsed.values[key]
    return document
