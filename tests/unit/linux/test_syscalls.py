"""The system calls that we make by number, or with structs of our own packing."""

import errno
import os
import resource
import subprocess

import pytest

from gpu_runtime.linux import bpf, syscalls
from gpu_runtime.linux.files import read_text
from tests.harness.prerequisites import lacking


def holds_in_a_child(check):
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.usefixtures("library")  # for the compiler
def test_the_numbers_are_those_of_this_architectures_headers():
    ours = {"SYS_bpf": bpf._SYS_BPF, "SYS_mount_setattr": syscalls._SYS_MOUNT_SETATTR}
    ours |= {
        name: value for name, value in vars(syscalls).items() if name.startswith(("CLONE_", "MS_", "RLIMIT_"))
    }
    headers = ("sys/syscall.h", "linux/sched.h", "linux/mount.h", "asm/resource.h")
    source = [f"#include <{header}>" for header in headers]
    source += [f'_Static_assert({name} == {value}, "{name}");' for name, value in ours.items()]
    command = ["cc", "-fsyntax-only", "-x", "c", "-"]
    assert subprocess.run(command, input="\n".join(source), text=True, capture_output=True).stderr == ""


def test_errno_comes_through(tmp_path):
    assert syscalls.access_error(str(tmp_path), os.R_OK) == 0
    assert syscalls.access_error(str(tmp_path / "absent"), os.R_OK) == errno.ENOENT
    with pytest.raises(OSError, match="Bad file descriptor"):
        syscalls.setns(999, syscalls.CLONE_NEWNS)


def test_a_limit_is_lowered():
    def check():
        syscalls.lower_limit(syscalls.RLIMIT_FSIZE, 5 << 32)
        return resource.getrlimit(resource.RLIMIT_FSIZE) == (5 << 32, 5 << 32)

    assert holds_in_a_child(check)


def test_one_capability_is_kept():
    if os.geteuid():
        lacking("dropping capabilities takes root")

    def check():
        syscalls.keep_only_capability(syscalls.CAP_DAC_OVERRIDE)
        status = read_text("/proc/self/status")
        return all(f"Cap{name}:\t0000000000000002" in status for name in ("Prm", "Eff", "Bnd"))

    assert holds_in_a_child(check)
