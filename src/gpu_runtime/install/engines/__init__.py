"""Reading and editing the configuration of Docker, containerd, CRI-O and Podman.

Nothing here writes: an edit is a value, which `install.transaction` carries out.
"""

from gpu_runtime.install.engines.edit import configure, unconfigure
from gpu_runtime.install.engines.model import Change, Edit, Runtime, Setup, Wanted
from gpu_runtime.install.engines.read import (
    ENGINES,
    config_files,
    default_path,
    programs_in,
    read_setup,
    restart_command,
)

__all__ = [
    "ENGINES",
    "Change",
    "Edit",
    "Runtime",
    "Setup",
    "Wanted",
    "config_files",
    "configure",
    "default_path",
    "programs_in",
    "read_setup",
    "restart_command",
    "unconfigure",
]
