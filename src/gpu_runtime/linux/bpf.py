"""Reads and replaces the BPF programs that decide, on cgroup v2, which devices a cgroup may use.

The structs and numbers are those of the kernel's uapi headers linux/bpf.h and linux/bpf_common.h. A struct
stops at the last field that we use, and the kernel takes the rest as zero.
"""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import addressof, c_char, c_int16, c_int32, c_uint8, c_uint32, c_uint64

from gpu_runtime.linux import syscalls
from gpu_runtime.linux.machine import ARCH

_SYS_BPF = 280 if ARCH == "aarch64" else 321
_ATTR_BYTES = 128
_PROG_LOAD, _PROG_ATTACH, _PROG_DETACH, _GET_FD_BY_ID, _GET_INFO, _PROG_QUERY = 5, 8, 9, 13, 15, 16
_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI, _REPLACE = 2, 4
_QUERY_EFFECTIVE = 1
_MOST_PROGRAMS = 64

# A program finds a `struct bpf_cgroup_dev_ctx` in register 1. These are the offsets of its fields.
ACCESS_TYPE, MAJOR, MINOR = 0, 4, 8
# The low half of access_type. The high half says what is to be done with the device.
CHARACTER_DEVICE = 2

# An opcode is the sum of a class, an operation, and FROM_REGISTER unless its operand is a constant.
ALU32, JUMP64, JUMP32, ALU64 = 0x04, 0x05, 0x06, 0x07
OR, AND, SHIFT_LEFT, SHIFT_RIGHT, MOVE = 0x40, 0x50, 0x60, 0x70, 0xB0
IF_EQUAL, IF_ANY_BIT, IF_UNEQUAL = 0x10, 0x40, 0x50
FROM_REGISTER = 0x08
LOAD_WORD, JUMP, EXIT = 0x61, 0x05, 0x95


class Instruction(ctypes.Structure):
    """`struct bpf_insn`."""

    _fields_ = (
        ("code", c_uint8),
        ("dst_reg", c_uint8, 4),
        ("src_reg", c_uint8, 4),
        ("off", c_int16),
        ("imm", c_int32),
    )


class _LoadAttr(ctypes.Structure):
    _fields_ = (
        ("prog_type", c_uint32),
        ("insn_cnt", c_uint32),
        ("insns", c_uint64),
        ("license", c_uint64),
        ("log_level", c_uint32),
        ("log_size", c_uint32),
        ("log_buf", c_uint64),
        ("kern_version", c_uint32),
        ("prog_flags", c_uint32),
        ("prog_name", c_char * 16),
    )


class _AttachAttr(ctypes.Structure):
    _fields_ = (
        ("target_fd", c_uint32),
        ("attach_bpf_fd", c_uint32),
        ("attach_type", c_uint32),
        ("attach_flags", c_uint32),
        ("replace_bpf_fd", c_uint32),
    )


class _QueryAttr(ctypes.Structure):
    _fields_ = (
        ("target_fd", c_uint32),
        ("attach_type", c_uint32),
        ("query_flags", c_uint32),
        ("attach_flags", c_uint32),
        ("prog_ids", c_uint64),
        ("prog_cnt", c_uint32),
    )


class _IdAttr(ctypes.Structure):
    _fields_ = (("prog_id", c_uint32),)


class _InfoAttr(ctypes.Structure):
    _fields_ = (("bpf_fd", c_uint32), ("info_len", c_uint32), ("info", c_uint64))


class _ProgInfo(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("id", c_uint32),
        ("tag", c_uint8 * 8),
        ("jited_prog_len", c_uint32),
        ("xlated_prog_len", c_uint32),
        ("jited_prog_insns", c_uint64),
        ("xlated_prog_insns", c_uint64),
    )


def _bpf(command: int, attr: ctypes.Structure) -> int:
    """Calls bpf(2), and leaves the kernel's answers in `attr`.

    The call gets a longer copy, because newer kernels write answers beyond the fields that we declare.
    """
    padded = ctypes.create_string_buffer(bytes(attr), _ATTR_BYTES)
    result = syscalls.system_call("bpf", _SYS_BPF, command, padded, _ATTR_BYTES)
    ctypes.memmove(addressof(attr), padded, ctypes.sizeof(attr))
    return result


def allow_prefix(devices: list[tuple[int, int]]) -> bytes:
    """Builds code that allows these character devices, and for others falls through with register 1 intact."""
    body = [
        Instruction(LOAD_WORD, dst_reg=2, src_reg=1, off=MAJOR),
        Instruction(ALU64 | SHIFT_LEFT, dst_reg=2, imm=20),  # a minor has 20 bits
        Instruction(LOAD_WORD, dst_reg=3, src_reg=1, off=MINOR),
        Instruction(ALU64 | OR | FROM_REGISTER, dst_reg=2, src_reg=3),
    ]
    for major, minor in devices:
        body.append(Instruction(JUMP64 | IF_UNEQUAL, dst_reg=2, imm=major << 20 | minor, off=2))
        body += [Instruction(ALU64 | MOVE, dst_reg=0, imm=1), Instruction(EXIT)]
    head = [
        Instruction(LOAD_WORD, dst_reg=2, src_reg=1, off=ACCESS_TYPE),
        Instruction(ALU64 | AND, dst_reg=2, imm=0xFFFF),
        Instruction(JUMP64 | IF_UNEQUAL, dst_reg=2, imm=CHARACTER_DEVICE, off=len(body)),
    ]
    return b"".join(map(bytes, head + body))


def attached_programs(cgroup: str) -> tuple[bytes, ...]:
    """Reads the programs that govern a cgroup, inherited ones too. That takes CAP_SYS_ADMIN."""
    directory = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    programs = []
    try:
        _, ids = _query(directory, _QUERY_EFFECTIVE)
        for program_id in ids:
            programs.append(_bpf(_GET_FD_BY_ID, _IdAttr(program_id)))
        return tuple(map(_instructions_of, programs))
    finally:
        for fd in (directory, *programs):
            os.close(fd)


def allow_devices(cgroup: str, devices: list[tuple[int, int]]) -> None:
    """Replaces each of a cgroup's programs by one that first allows these devices, since each has a veto."""
    directory = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    to_close = [directory]
    try:
        flags, ids = _query(directory, 0)
        for program_id in ids:
            old = _bpf(_GET_FD_BY_ID, _IdAttr(program_id))
            to_close.append(old)
            new = _load(allow_prefix(devices) + _instructions_of(old))
            to_close.append(new)
            _replace(directory, old, new, flags)
    finally:
        for fd in to_close:
            os.close(fd)


def _query(cgroup: int, query_flags: int) -> tuple[int, list[int]]:
    """Gives the flags with which a cgroup's programs are attached, and their ids."""
    ids = (c_uint32 * _MOST_PROGRAMS)()
    query = _QueryAttr(cgroup, _ATTACH_CGROUP_DEVICE, query_flags, prog_ids=addressof(ids), prog_cnt=len(ids))
    _bpf(_PROG_QUERY, query)
    return query.attach_flags, ids[: query.prog_cnt]


def _instructions_of(program: int) -> bytes:
    def filled_in(info: _ProgInfo) -> _ProgInfo:
        _bpf(_GET_INFO, _InfoAttr(program, ctypes.sizeof(info), addressof(info)))
        return info

    size = filled_in(_ProgInfo()).xlated_prog_len
    code = ctypes.create_string_buffer(size)
    info = filled_in(_ProgInfo(xlated_prog_len=size, xlated_prog_insns=addressof(code)))
    if not size or not info.xlated_prog_insns:
        raise PermissionError(errno.EPERM, "the kernel hides the attached program (net.core.bpf_jit_harden)")
    return code.raw


def _load(code: bytes) -> int:
    instructions = ctypes.create_string_buffer(code, len(code))
    licence = ctypes.create_string_buffer(b"Apache")
    attr = _LoadAttr(
        prog_type=_TYPE_CGROUP_DEVICE,
        insn_cnt=len(code) // ctypes.sizeof(Instruction),
        insns=addressof(instructions),
        license=addressof(licence),
        prog_name=b"gpu_runtime",
    )
    return _bpf(_PROG_LOAD, attr)


def _replace(cgroup: int, old: int, new: int, flags: int) -> None:
    """Attaches `new` in place of `old`, so that at no moment is the cgroup without a filter."""
    if flags & _ALLOW_MULTI:
        try:
            _bpf(_PROG_ATTACH, _AttachAttr(cgroup, new, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI | _REPLACE, old))
            return
        except OSError as error:
            if error.errno != errno.EINVAL:  # before Linux 5.6
                raise
    # Without ALLOW_MULTI this replaces. With it, both programs must agree until the old one has gone.
    _bpf(_PROG_ATTACH, _AttachAttr(cgroup, new, _ATTACH_CGROUP_DEVICE, flags))
    if flags & _ALLOW_MULTI:
        _bpf(_PROG_DETACH, _AttachAttr(cgroup, old, _ATTACH_CGROUP_DEVICE))
