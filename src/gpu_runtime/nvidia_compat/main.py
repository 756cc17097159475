"""Starts the command that a launcher of that name stands for."""

from __future__ import annotations

import os
import sys

from gpu_runtime.base.failure import as_refusal
from gpu_runtime.base.flags import HelpWanted
from gpu_runtime.config.load import find_config


def run(name: str, bin_dir: str, arguments: list[str], remembered_config: str) -> None:
    os.umask(0o022)
    try:
        if name == "nvidia-container-cli":
            from gpu_runtime.nvidia_compat import container_cli

            container_cli.run(arguments, find_config(remembered_config))
        elif name == "nvidia-cdi-hook":
            from gpu_runtime.nvidia_compat import cdi_hook

            cdi_hook.run(arguments, find_config(remembered_config))
        else:
            from gpu_runtime.nvidia_compat import ctk

            ctk.run(arguments, find_config(remembered_config), bin_dir)
    except HelpWanted as wanted:
        print(wanted)
    except Exception as error:
        sys.exit(f"{name}: {as_refusal(error)}")
