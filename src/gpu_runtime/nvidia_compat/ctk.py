"""`nvidia-ctk`: its global flags, and the choice of a subcommand. Those are in the modules `ctk_NAME`."""

from __future__ import annotations

import importlib
from functools import partial
from typing import NamedTuple

from gpu_runtime.base import flags
from gpu_runtime.base.flags import Flag
from gpu_runtime.nvidia_compat import banner, cdi_hook


class Context(NamedTuple):
    """What every subcommand is told."""

    config: str
    """The configuration to read: ours, or the config.toml that was named."""
    toml: str | None
    """The config.toml that --config named, if it did."""
    bin_dir: str
    """Where the launchers are."""


def run(arguments: list[str], config: str, bin_dir: str) -> None:
    known = [*cdi_hook.GLOBAL, Flag("config c", variable="NVIDIA_CTK_CONFIG")]
    usage = "nvidia-ctk [flags] cdi|config|hook|runtime|system"
    values, rest = flags.parse(usage, known, arguments, stop=True)
    if values["version"]:
        print(banner("NVIDIA Container Toolkit CLI"))
        return
    context = Context(values["config"] or config, values["config"], bin_dir)

    def start(name: str, words: list[str]) -> None:
        # Imported only when it is called, since older specs call `hook` several times for each container.
        importlib.import_module(f"{__package__}.ctk_{name}").run(context, words)

    verbs = {name: partial(start, name) for name in ("cdi", "config", "runtime", "system")}
    flags.dispatch("nvidia-ctk", {**verbs, "hook": partial(cdi_hook.run_hook, context.config)}, rest)
