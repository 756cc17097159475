"""Asks the host's package manager who owns a file, and keeps dpkg's diversions.

A diversion makes dpkg unpack, verify and remove a package's file under another name. Ours are local ones, so
they hold whether or not gpu-runtime is itself a package. None of these commands takes dpkg's lock, so they
also work inside a maintainer script.
"""

from __future__ import annotations

import errno
import os
import subprocess

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.linux import files
from gpu_runtime.linux.programs import SYSTEM_PATH, find_programs

PACKAGED_BIN_DIR = "/usr/bin"
_DIVERTED_SUFFIX = ".gpu-runtime-diverted"


def run_tool(name: str, *arguments: str) -> str:
    """Runs one of the system's tools, and gives its output. If it fails, the OSError has its last words."""
    done = subprocess.run(
        [name, *arguments],
        env=os.environ | {"LC_ALL": "C", "PATH": ":".join(SYSTEM_PATH)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        words = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        raise OSError(errno.EIO, words or f"{name} exited with {done.returncode}")
    return os.fsdecode(done.stdout)


def has_dpkg() -> bool:
    """Whether dpkg manages this host. Some hosts have its tools only to build packages."""
    status = files.status_of("/var/lib/dpkg/status")
    return bool(status and status.st_size and find_programs("dpkg-divert", SYSTEM_PATH))


def real_place(path: str) -> str:
    """Spells a path as packages do, without links in its directory."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def owning_package(path: str) -> str:
    """Names the installed package that has a file at `path`, or gives ""."""
    path = real_place(path)
    if os.path.dirname(path) not in SYSTEM_PATH:
        return ""
    try:
        if not has_dpkg():
            return run_tool("rpm", "--query", "--queryformat", "%{NAME}\n", "--file", path).partition("\n")[0]
        lines = run_tool("dpkg-query", "--search", path).splitlines()
    except OSError:
        return ""
    return next((line.partition(": ")[0] for line in lines if "diversion " not in line), "")


def diverted_path(path: str) -> str:
    """Gives the name under which our diversion has dpkg keep the file."""
    return real_place(path) + _DIVERTED_SUFFIX


def diversion_of(path: str) -> str:
    """Gives the name to which anyone has diverted `path`, or ""."""
    path = real_place(path)
    if os.path.dirname(path) not in SYSTEM_PATH or not has_dpkg():
        return ""
    try:
        target = run_tool("dpkg-divert", "--truename", path).removesuffix("\n")
    except OSError as error:
        cause = f"cannot read dpkg's diversions: {reason(error)}"
        raise Refusal(cause, cure="Mend that, and try again.", code="install.unreadable") from error
    return "" if target == path else target


def set_diversion(path: str, *, diverted: bool) -> None:
    """Adds or removes our diversion. It moves no file, since a rename would leave the name empty for a moment."""
    verb = "--add" if diverted else "--remove"
    try:
        run_tool("dpkg-divert", "--local", "--no-rename", "--divert", diverted_path(path), verb, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, f"the diversion of {path}") from error
