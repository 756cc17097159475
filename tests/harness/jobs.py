"""Callers whose device cgroup denies some devices, as Slurm's ConstrainDevices makes one for each job."""

import os
import shlex
import tempfile
from pathlib import Path

import pytest

from gpu_runtime.linux import bpf
from tests.harness import cgroups


def denying(devices, version=None, owner=0):
    """The words that run a command in a new cgroup, which denies these (major, minor) pairs and allows the rest.

    The user `owner` can enter it too. It goes with the sandbox.
    """
    version = version or cgroups.host_version()
    controller = "devices" if version == "v1" else ""
    parents = [found.own for found in cgroups.hierarchies() if found.controllers == controller]
    if not parents:
        pytest.skip(f"this host has no cgroup {version}")
    cgroup = Path(tempfile.mkdtemp(prefix="job", dir=parents[0]))
    cgroup.chmod(0o755)
    # On version 2, a move also needs the right to write to the common ancestor, which is the sandbox's own.
    for directory in (cgroup, *([cgroup.parent] if version == "v2" and owner else [])):
        os.chown(directory / "cgroup.procs", owner, -1)
    if version == "v1":
        for major, minor in devices:
            (cgroup / "devices.deny").write_text(f"c {major}:{minor} rwm")
    else:
        _attach_filter(cgroup, devices)
    return ["sh", "-ec", f'echo 0 >{shlex.quote(str(cgroup))}/cgroup.procs; exec "$@"', "job"]


def job_with(node, indices, version=None, owner=0):
    """The same, for a job that holds the GPUs with these indices on the host."""
    others = [gpu for gpu in node.gpus if gpu.index not in indices]
    return denying([(node.majors["nvidia"], gpu.minor) for gpu in others], version, owner)


def _attach_filter(cgroup, devices):
    def verdict(allowed):
        return [bpf.Instruction(bpf.ALU64 | bpf.MOVE, imm=allowed), bpf.Instruction(bpf.EXIT)]

    code = [
        bpf.Instruction(bpf.LOAD_WORD, dst_reg=2, src_reg=1, off=bpf.MAJOR),
        bpf.Instruction(bpf.LOAD_WORD, dst_reg=3, src_reg=1, off=bpf.MINOR),
    ]
    for major, minor in devices:
        code.append(bpf.Instruction(bpf.JUMP64 | bpf.IF_UNEQUAL, dst_reg=2, imm=major, off=3))
        code += [bpf.Instruction(bpf.JUMP64 | bpf.IF_UNEQUAL, dst_reg=3, imm=minor, off=2), *verdict(0)]
    program = bpf._load(b"".join(map(bytes, code + verdict(1))))
    directory = os.open(cgroup, os.O_RDONLY)
    bpf._bpf(
        bpf._PROG_ATTACH, bpf._AttachAttr(directory, program, bpf._ATTACH_CGROUP_DEVICE, bpf._ALLOW_MULTI)
    )
    os.close(directory)
    os.close(program)
