"""Runs a command in the host's mount namespace. It is a program of its own, since a process with threads cannot."""

from __future__ import annotations

import os
import sys

from gpu_runtime.base.errors import reason
from gpu_runtime.linux import syscalls

HOST_ROOT = "/proc/1/root"
HOST_NAMESPACE = "/proc/1/ns/mnt"


def main() -> None:
    try:
        syscalls.setns(os.open(HOST_NAMESPACE, os.O_RDONLY), syscalls.CLONE_NEWNS)
        os.execv(sys.argv[1], sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[1]} on the host: {reason(error)}")
