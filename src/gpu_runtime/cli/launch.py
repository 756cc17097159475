"""What the installed launchers call. They outlive upgrades, so this command line is a stored format.

    1 wrapper CONFIG RUNTIME ARGUMENT...
    1 hook    CONFIG ARGUMENT...
    1 refresh CONFIG WATCHED RECORD LAST
    1 command CONFIG NAME BIN-DIR ARGUMENT...

The first argument is the format's version, and CONFIG the configuration that the launcher remembers, if any.
A launcher that has one of NVIDIA's names puts `as-nvidia` before `wrapper`, `hook` and `refresh`.
"""

from __future__ import annotations

import gc
import sys


def main() -> None:
    """Hands over to the job that the launcher names, importing only that."""
    gc.disable()  # this process lasts milliseconds
    as_nvidia = sys.argv[2] == "as-nvidia"
    version, (job, config, *rest) = sys.argv[1], sys.argv[2 + as_nvidia :]
    if version != "1":
        sys.exit("gpu-runtime: this launcher is from a later release. Run `gpu-runtime-ctl install` again.")
    if job == "wrapper":
        from gpu_runtime.cli import wrapper

        wrapper.run(rest[1:], config, rest[0], as_nvidia=as_nvidia)
    elif job == "hook":
        from gpu_runtime.cli import hook

        hook.run(rest, config, as_nvidia=as_nvidia)
    elif job == "command":
        from gpu_runtime.nvidia_compat import main as nvidia

        nvidia.run(rest[0], rest[1], rest[2:], config)
    else:
        from gpu_runtime.install.fast_path import refresh

        print(refresh(config, *rest))
