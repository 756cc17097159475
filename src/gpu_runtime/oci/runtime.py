"""The low-level runtime: finding it, and becoming it."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.linux import files
from gpu_runtime.linux.programs import find_programs, is_ours

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# Engines that bring their own runtimes keep them off the PATH.
_ENGINE_DIRS = ("/usr/libexec/crio", "/var/lib/rancher/k3s/data/current/bin", "/var/lib/rancher/rke2/bin")


def find_runtime(names: tuple[str, ...]) -> str:
    """Finds the first of `names` that is installed, passing over any that leads back to us."""
    found = [
        path
        for directories in ((), _ENGINE_DIRS)
        for name in names
        for path in find_programs(name, directories)
    ]
    for path in found:
        if not is_ours(path):
            return path
    ourselves = f" ({found[0]} is gpu-runtime itself)" if found else ""
    raise Refusal(
        f"found no low-level runtime among {', '.join(names)}{ourselves}",
        cure="Install runc, or give its path in `runtimes` in the configuration.",
        code="runtime.not-found",
    )


def is_gvisor(names: tuple[str, ...]) -> bool:
    """Whether the low-level runtime is runsc, whose containers have a /proc of its own making.

    It runs hooks where the rootfs has no procfs, and dies if one fails (runsc/cmd/sandboxsetup/gofer_mount.go).
    """
    named = any(os.path.basename(name) == "runsc" for name in names)
    return named and os.path.basename(find_runtime(names)) == "runsc"


def become_runtime(path: str, arguments: list[str]) -> NoReturn:
    """Execs the runtime with the environment and signal handling that we were given, which Python changes."""
    import _signal  # type: ignore[import-not-found]

    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        entries = (entry.partition(b"=") for entry in files.read_bytes("/proc/self/environ").split(b"\0"))
        env = {name: value for name, equals, value in entries if name and equals}
    except OSError:
        env = dict(os.environb)
    try:
        os.execve(path, [path, *arguments], env)
    except OSError as error:
        raise Refusal(
            f"cannot run the low-level runtime {reason(error)}",
            cure="Reinstall it, or change `runtimes`.",
            code="runtime.cannot-run",
        ) from error
