"""`nvidia-ctk`."""

from __future__ import annotations

import importlib
from functools import partial
from typing import NamedTuple

from gpu_runtime.base import flags
from gpu_runtime.base.flags import Flag
from gpu_runtime.nvidia_compat import banner, cdi_hook


class Context(NamedTuple):
    config: str
    """Ours, or the config.toml that was named."""
    toml: str | None
    bin_dir: str


def run(arguments: list[str], config: str, bin_dir: str) -> None:
    known = [*cdi_hook.GLOBAL, Flag("config c", variable="NVIDIA_CTK_CONFIG")]
    values, rest = flags.parse(
        "nvidia-ctk [flags] cdi|config|hook|runtime|system", known, arguments, stop=True
    )
    if values["version"]:
        print(banner("NVIDIA Container Toolkit CLI"))
        return
    context = Context(values["config"] or config, values["config"], bin_dir)

    def start(name: str, words: list[str]) -> None:
        # Only now, since older specs call `hook` several times for each container.
        importlib.import_module(f"{__package__}.ctk_{name}").run(context, words)

    verbs = {name: partial(start, name) for name in ("cdi", "config", "runtime", "system")}
    flags.dispatch("nvidia-ctk", {**verbs, "hook": partial(cdi_hook.run_hook, context.config)}, rest)
