"""Starts the command that a launcher of that name stands for."""

from __future__ import annotations

import os
import sys

from gpu_runtime.base.failure import as_refusal
from gpu_runtime.base.flags import HelpWanted
from gpu_runtime.config.load import find_config


def run(name: str, bin_dir: str, arguments: list[str], remembered_config: str) -> None:
    """Runs one of NVIDIA's commands, and exits with one line that starts with its name if it fails."""
    os.umask(0o022)
    try:
        config = find_config(remembered_config)
        # Each is imported only when it is called, since hooks run several times for each container.
        if name == "nvidia-container-cli":
            from gpu_runtime.nvidia_compat import container_cli

            container_cli.run(arguments, config)
        elif name == "nvidia-cdi-hook":
            from gpu_runtime.nvidia_compat import cdi_hook

            cdi_hook.run(arguments, config)
        else:
            from gpu_runtime.nvidia_compat import ctk

            ctk.run(arguments, config, bin_dir)
    except HelpWanted as wanted:
        print(wanted)
    except Exception as error:
        sys.exit(f"{name}: {as_refusal(error)}")
