"""Finds the configuration file that a node is meant to have, and reads it again whenever it changes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_runtime.base.errors import Refusal, listed, quoted
from gpu_runtime.kubernetes.device_plugin.config import Config, parse_config, read_config_file
from gpu_runtime.linux import files

CONFIG_LABEL = "nvidia.com/device-plugin.config"
DEFAULT_KEY = "default"
FALLBACKS = ("named", "single", "empty")
"""The ways to choose a key for a node that names none, as NVIDIA's config-manager calls them."""


def keys_in(directory: str) -> list[str]:
    """Lists the keys of a mounted ConfigMap. The names that begin with two dots are the kubelet's own."""
    names = files.list_names(directory)
    return [name for name in names if not name.startswith("..") and os.path.isfile(f"{directory}/{name}")]


def choose_file(directory: str, key: str, fallbacks: Sequence[str] = FALLBACKS) -> str:
    """Gives the path of `key` in a mounted ConfigMap or, with no key, that of the first fallback that fits.

    The path is empty for no file.
    """
    if not os.path.isdir(directory):
        raise Refusal(
            f"the directory of configurations {directory} does not exist",
            cure="Mount the ConfigMap there.",
            code="configuration.unreadable",
        )
    keys = keys_in(directory)
    fitting = {"empty": ""}
    if DEFAULT_KEY in keys:
        fitting["named"] = DEFAULT_KEY
    if len(keys) == 1:
        fitting["single"] = keys[0]
    chosen = key or next((fitting[name] for name in fallbacks if name in fitting), DEFAULT_KEY)
    if chosen and chosen not in keys:
        raise Refusal(
            f"this node is to have the configuration {quoted(chosen)}, but {directory} has "
            f"{listed(keys, 8) or 'none'}",
            cure=f"Add that key to the ConfigMap, or set the Node's label {CONFIG_LABEL} to one that it has.",
            code="configuration.no-such-key",
        )
    return chosen and os.path.join(directory, chosen)


class Revision(NamedTuple):
    """A configuration file as it was at one moment, and the settings that it gives."""

    text: str
    config: Config

    @property
    def label(self) -> str:
        """What messages call it."""
        return f"the configuration {self.config.config_file or 'with no file'}"


class ConfigSource:
    """Follows one file, or the key of a directory that the Node's label names."""

    def __init__(self, overrides: dict[str, Any]) -> None:
        """`overrides` are the fields of Config from flags and variables, which outlast any change to the file."""
        self.wanted: Revision | None = None
        """None until the file has been read, and while there is a `refusal`."""
        self.refusal: Refusal | None = None
        self.warnings: list[str] = []
        self._overrides = overrides
        self._seen: object = None
        self._read: object = None

    def follow(self, key: str = "") -> None:
        """Reads a changed file once it has stayed the same from one call to the next.

        A file that is being written is empty for a moment, and an empty one is valid.
        """
        before, self._seen = self._seen, self._mark(key)
        if self._read is None or self._seen == before != self._read:
            self.read(key)

    def read(self, key: str = "") -> None:
        """Reads the file now. `key` is the value of the Node's label."""
        self._read = self._mark(key)
        self.wanted, self.refusal, self.warnings = None, None, []
        try:
            path = self._path(key)
            text = read_config_file(path)
            self.wanted = Revision(
                text, parse_config(text, self._overrides | {"config_file": path}, self.warnings)
            )
        except Refusal as refusal:
            self.refusal = refusal

    def _path(self, key: str) -> str:
        if directory := self._overrides.get("config_dir"):
            return choose_file(directory, key or self._overrides.get("default_config", ""))
        return str(self._overrides.get("config_file", ""))

    def _mark(self, key: str) -> object:
        """Gives a value that changes whenever the outcome of `read` may."""
        try:
            path = self._path(key)
        except Refusal as refusal:
            return str(refusal)
        return path, files.stamp(path)
