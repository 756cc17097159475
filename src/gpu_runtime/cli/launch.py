"""What the installed launchers call. They outlive upgrades, so this command line is a stored format.

    1 wrapper CONFIG RUNTIME ARGUMENT...
    1 hook    CONFIG ARGUMENT...
    1 refresh CONFIG WATCHED RECORD LAST [PREFERRED-RUNTIME]
    1 command CONFIG NAME BIN-DIR ARGUMENT...

The first argument is the format's version, and CONFIG the configuration that the launcher remembers, if any.
A launcher that has one of NVIDIA's names puts `as-nvidia` before `wrapper`, `hook` and `refresh`.
"""

from __future__ import annotations

import gc
import os
import sys
from _frozen_importlib_external import SourceFileLoader, spec_from_file_location

from gpu_runtime.cli import hide_interrupts


class _UnbufferedLoader(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.read()


class _OwnModuleFinder:
    """Goes straight to the file of each of our modules, of which a start imports some seventy.

    Python's own finders try every kind of module, and list each directory, which costs a start milliseconds.
    They still get whatever is not found here. `importlib` has the same two names, but is slow to import.
    """

    @staticmethod
    def find_spec(name: str, directories: list[str] | None, _target: object = None) -> object:
        if directories and name.startswith("gpu_runtime."):
            stem = f"{directories[0]}/{name.rpartition('.')[2]}"
            for path, below in ((f"{stem}.py", None), (f"{stem}/__init__.py", [stem])):
                if os.access(path, os.F_OK):
                    loader = _UnbufferedLoader(name, path)
                    return spec_from_file_location(
                        name, path, loader=loader, submodule_search_locations=below
                    )
        return None


def main() -> None:
    """Hands over to the job that the launcher names, importing only that."""
    hide_interrupts()
    gc.disable()  # this process lasts milliseconds
    sys.meta_path.insert(0, _OwnModuleFinder)  # type: ignore[arg-type]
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
