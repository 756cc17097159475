"""The check that rootless users can record their holds. Without those, `any` gives their GPUs to others too."""

from __future__ import annotations

import os
import shlex
import shutil
import stat
from collections.abc import Iterator

from gpu_runtime.diagnostics.doctor.finding import Finding, ok, warning
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.linux import files
from gpu_runtime.node import holds

_ROOTLESS_ENGINES = ("podman", "dockerd-rootless.sh", "containerd-rootless.sh")
# An operator may keep the directory to one group.
_USERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_CONSEQUENCE = "rootless containers cannot ask for `any`, and the GPUs that they name count as free"


def check_user_holds(host: Host) -> Iterator[Finding]:
    """Checks the directory of users' holds. It says nothing where there is neither that nor a rootless engine."""
    directory = files.under(host.settings.host_root, holds.USERS_DIR)
    cure, command = holds.users_directory_cure(directory), f"findmnt --target {shlex.quote(directory)}"
    if not os.path.isdir(directory):
        if any(map(shutil.which, _ROOTLESS_ENGINES)):
            yield _missing(host, directory)
    elif not ((mode := os.stat(directory).st_mode) & _USERS_WRITE and mode & stat.S_ISVTX):
        harm = "users can remove each other's holds" if mode & _USERS_WRITE else _CONSEQUENCE
        cause = f"{directory} has the mode {stat.S_IMODE(mode):o}, not 1777, so {harm}"
        yield warning("sharing.user-holds-mode", cause, cure, command)
    elif not os.path.ismount(directory):
        cause = f"{directory} is no filesystem of its own, so any user can fill the one that it is on"
        yield warning("sharing.user-holds-unbounded", cause, cure, command)
    elif not (space := os.statvfs(directory)).f_bavail or (space.f_files and not space.f_favail):
        cure = "Remove the files that are no holds, or mount it with more room."
        command = f"ls -l {shlex.quote(directory)}"
        yield warning("sharing.user-holds-full", f"{directory} is full, so {_CONSEQUENCE}", cure, command)
    else:
        yield ok("sharing.ok", f"rootless containers record their holds in {directory}")


def _missing(host: Host, directory: str) -> Finding:
    """Reports the missing directory. That is a fault only if the settings show that the server is shared."""
    cause = f"there is no {directory}, so {_CONSEQUENCE}"
    if host.settings.sharing_policy == "exclusive" or host.settings.indices_as_counts:
        return warning("sharing.user-holds-missing", cause, holds.users_directory_cure(directory))
    return ok("sharing.root-only", cause)
