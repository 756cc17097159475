"""The settings for commands that only look, and that are most needed when the configuration is broken."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.load import find_config, load_settings, read_config, settings_with
from gpu_runtime.config.parse import Parsed, parse_config, valid_part
from gpu_runtime.config.settings import Settings


def parse_despite_errors(config: str) -> tuple[Parsed, Refusal | None]:
    """Parses the file. Of an invalid one it keeps the valid keys, or a typo would also hide the driver."""
    data = b""
    try:
        data = read_config(config) if config else b""
        return parse_config(config, data), None
    except Refusal as refusal:
        return valid_part(data), refusal


def settings_despite_errors(warnings: list[str]) -> Settings:
    """Gives the settings in force or, with a warning, those of the valid keys of a broken configuration."""
    config = find_config()
    try:
        return load_settings(config)
    except Refusal as refusal:
        warnings.append(f"{refusal} Until then GPU containers are refused. This report uses its valid keys.")
        return settings_with(parse_despite_errors(config)[0].fields)
