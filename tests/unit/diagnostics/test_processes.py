"""The reader of procfs that doctor and ps share, and the search for a process's device cgroup."""

import os
import subprocess

import pytest

from gpu_runtime.linux.cgroups import cgroup_directories
from gpu_runtime.linux.mounts import MountInfo
from gpu_runtime.linux.processes import last_value, list_processes


def test_a_process_is_read_whatever_its_name_until_it_is_a_zombie(tmp_path):
    program = tmp_path / "a) Z (b"
    program.symlink_to("/bin/sh")
    command = [program, "-c", "echo; read _", "sh", "--root=/a", "--root", "/b"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"A": "b=c"}) as child:
        child.stdout.readline()
        [process] = [found for found in list_processes() if found.pid == child.pid]
        assert (process.name, process.parent, process.uid()) == (program.name, os.getpid(), os.getuid())
        assert (process.variable("A"), last_value(process.arguments(), "--root")) == ("b=c", "/b")
        assert process.is_running() and not process.is_nested()

        child.stdin.close()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not process.is_running()


@pytest.mark.parametrize(
    ("memberships", "expected"),
    [
        ("0::/a:b\n", [(2, "/unified/a:b")]),
        ("4:cpu,devices:/pods/a\n3:pids:/x\n0::/a\n", [(1, "/devices/a"), (2, "/unified/a")]),
        ("4:devices:/elsewhere\n0::/../a\n", []),
    ],
    ids=["v2", "hybrid", "out of sight"],
)
def test_the_device_cgroup_is_found_below_its_mount(tmp_path, memberships, expected):
    (tmp_path / "cgroup").write_text(memberships)
    mounts = [
        (1, MountInfo("/pods", "/devices", "cgroup", ["devices"], False)),
        (2, MountInfo("/", "/unified", "cgroup2", [], False)),
    ]

    assert cgroup_directories(str(tmp_path), mounts) == expected
