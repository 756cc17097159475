from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_table, print_warnings
from gpu_runtime.config.keys import FORMAT_VERSION, KEYS
from gpu_runtime.config.load import INCUMBENT_CONFIG, find_config, read_config, settings_with
from gpu_runtime.config.parse import Parsed, is_incumbent, parse_config


def config(
    file: Annotated[Path | None, typer.Argument(help="A file to read, in place of the one in force.")] = None,
    convert: Annotated[
        bool, typer.Option("--convert", help="Print NVIDIA's config.toml, or FILE, as a config.yaml of ours.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the settings in force, and where each comes from. Fails if the file is not valid.

    \b
    Examples:
      gpu-runtime-ctl config
      gpu-runtime-ctl config new.yaml
      gpu-runtime-ctl config --convert > config.yaml
    """
    path = str(file.absolute()) if file else find_config()
    if convert and not file and not is_incumbent(path):
        path = INCUMBENT_CONFIG
        if not Path(path).exists():
            raise Refusal(
                f"there is no {path} to convert. Name the file: `gpu-runtime-ctl config --convert FILE`."
            )
    parsed = parse_config(path, read_config(path)) if path else Parsed({}, {}, [])
    if convert:
        if as_json:
            print_json(_document(parsed))
            print_warnings(parsed.notes)
        else:
            print(_as_yaml(path, parsed), end="")
        return

    settings = settings_with({KEYS[key][0]: value for key, value in parsed.values.items()})
    entries = {}
    for key, (field, _) in KEYS.items():
        value = getattr(settings, field)
        from_file = key in parsed.values and parsed.values[key] == value
        entries[key] = {
            "value": value,
            "source": path if from_file else "default",
            "key": parsed.spelled.get(key),
        }
    if as_json:
        print_json({"file": path or None, "settings": entries, "notes": parsed.notes})
        return
    print(f"Configuration: {path or 'none, so the defaults apply'}")
    print_table(
        ("KEY", "VALUE", "FROM"),
        [(key, _plain(each["value"]), _source(key, each)) for key, each in entries.items()],
    )
    print_warnings(parsed.notes)


def _plain(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value) or "none"


def _source(key: str, entry: dict[str, Any]) -> str:
    name = Path(entry["source"]).name
    return name if entry["source"] == "default" or entry["key"] == key else f"{name}: {entry['key']}"


def _document(parsed: Parsed) -> dict[str, Any]:
    document: dict[str, Any] = {"version": FORMAT_VERSION}
    for key in filter(parsed.values.__contains__, KEYS):
        section, _, name = key.rpartition(".")
        value = parsed.values[key]
        (document.setdefault(section, {}) if section else document)[name] = (
            list(value) if isinstance(value, tuple) else value
        )
    return document


def _as_yaml(path: str, parsed: Parsed) -> str:
    lines = "\n".join([f"Converted from {path}.", *parsed.notes]).splitlines()
    return "".join(f"# {line}\n" for line in lines) + yaml.safe_dump(_document(parsed), sort_keys=False)
