"""Runs a program with another directory as its /dev/shm. The arguments are that directory, and the command.

It is a process of its own, because the supervisor has threads, and so may run no code between fork and exec.
"""

import os
import sys

from gpu_runtime.linux import syscalls

_MS_SLAVE = 0x80000


def main() -> None:
    try:
        syscalls.unshare(syscalls.CLONE_NEWNS)
        syscalls.mount("", "/", flags=syscalls.MS_REC | _MS_SLAVE)
        syscalls.mount(sys.argv[1], "/dev/shm", flags=syscalls.MS_BIND)
        os.execv(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.exit(str(error))
