"""Renders the `sh` launchers from the templates in hooks/."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import gpu_runtime
from gpu_runtime.base.errors import Refusal
from gpu_runtime.config import load
from gpu_runtime.config.settings import Settings
from gpu_runtime.install import shortcut
from gpu_runtime.linux import files
from gpu_runtime.linux.programs import SYSTEM_PATH, find_programs, is_ours
from gpu_runtime.linux.python import python_command
from gpu_runtime.oci import cmdline
from gpu_runtime.oci.editor import RECORD
from gpu_runtime.request.sources import MOUNT_DIR

WRAPPER = "gpu-runtime"
HOOK = "gpu-runtime-hook"
# Each with its template.
NVIDIA_NAMES = {
    **dict.fromkeys((f"nvidia-container-runtime{mode}" for mode in ("", ".cdi", ".legacy")), WRAPPER),
    "nvidia-container-runtime-hook": HOOK,
    **dict.fromkeys(("nvidia-cdi-hook", "nvidia-ctk", "nvidia-container-cli"), "nvidia-command"),
}


class Launcher(NamedTuple):
    name: str
    text: str
    mtime_ns: int | None


def has_nvidia_names(bin_dir: str) -> bool:
    """Whether `--replace-nvidia` has been used there. Docker gets the hook's name without it."""
    return any(
        is_ours(os.path.join(bin_dir, name)) for name, source in NVIDIA_NAMES.items() if source != HOOK
    )


def template(name: str) -> str:
    package = Path(gpu_runtime.__file__).parent
    # A wheel carries hooks/ inside the package.
    directory = package / "_hooks" if (package / "_hooks").is_dir() else package.parents[1] / "hooks"
    return (directory / name).read_text()


def _system_program(name: str) -> str:
    found = find_programs(name, SYSTEM_PATH) or find_programs(name)
    if not found:
        raise Refusal(f"the launchers need {name}, which is not installed. Install it.")
    return found[0]


def _patterns(flags: tuple[str, ...], suffix: str = "") -> str:
    return " | ".join(f"{'-' if len(flag) == 1 else '--'}{flag}{suffix}" for flag in flags)


def render_launchers(config: str, settings: Settings, nvidia_dir: str = "") -> list[Launcher]:
    """With `nvidia_dir`, also those that take the names of NVIDIA's commands in that directory."""
    searched = config in ("", load.SYSTEM_CONFIG, load.INCUMBENT_CONFIG) and not os.environ.get(load.VARIABLE)
    quoted = {
        "REMEMBERED_CONFIG": "" if searched else config,
        "INSTALLED_CONFIG": config,
        "SYSTEM_CONFIG": load.SYSTEM_CONFIG,
        "INCUMBENT_CONFIG": load.INCUMBENT_CONFIG,
        "SHORTCUT": shortcut.shortcut(settings),
        "STATE_DIR": settings.state_dir,
        "RECORD_NAME": shortcut.RECORD_NAME,
        "ENTRY_MODULE": str(Path(gpu_runtime.__file__).parent / "cli/launch.py"),
        "GREP": _system_program("grep"),
        "ENV": _system_program("env"),
        "MOUNT_MARKER": os.path.basename(MOUNT_DIR),
        "GRANT_MARKER": RECORD,
    }
    values = {
        **{name: shlex.quote(value) for name, value in quoted.items()},
        "PYTHON": shlex.join([*python_command("gpu_runtime.cli.launch"), "1"]),
        "INTERPRETER": shlex.quote(python_command("")[0]),
        "CREATING_VERBS": " | ".join(cmdline.CREATING_VERBS),
        "GLOBAL_VALUE_FLAGS": _patterns(cmdline.GLOBAL_VALUE_FLAGS),
        "GLOBAL_WHOLE_FLAGS": f"{_patterns(cmdline.GLOBAL_SWITCHES)} | {_patterns(cmdline.GLOBAL_VALUE_FLAGS, '=*')}",
        "VERB_VALUE_FLAGS": _patterns(cmdline.VERB_VALUE_FLAGS),
        "VERB_WHOLE_FLAGS": f"{_patterns(cmdline.VERB_SWITCHES)} | {_patterns(cmdline.VERB_VALUE_FLAGS, '=*')}",
    }
    status = files.status_of(config)

    def render(name: str, source: str, **more: str) -> Launcher:
        text = re.sub("@([A-Z_]+)@", lambda found: (values | more)[found[1]], template(f"{source}.sh.in"))
        return Launcher(name, text, status and status.st_mtime_ns)

    launchers = [render(name, name) for name in (WRAPPER, HOOK)]
    for name, source in NVIDIA_NAMES.items() if nvidia_dir else ():
        python = values["PYTHON"] + " as-nvidia" * (source in (WRAPPER, HOOK))
        launchers.append(render(name, source, PYTHON=python, NAME=name, BIN_DIR=shlex.quote(nvidia_dir)))
    return launchers
