"""Asks cgroup v2's device programs about a device, by running them here: the kernel has no call for that."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable

from gpu_runtime.linux import bpf

_READ_WRITE = 6
_CLASS_BITS, _OPERATION_BITS = 0x07, 0xF0
# All that runc, crun, systemd and our hook use.
_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    bpf.OR: operator.or_,
    bpf.AND: operator.and_,
    bpf.SHIFT_LEFT: lambda value, bits: value << (bits & 63),
    bpf.SHIFT_RIGHT: lambda value, bits: value >> (bits & 63),
    bpf.MOVE: lambda _, value: value,
}
_CONDITIONS: dict[int, Callable[[int, int], object]] = {
    bpf.IF_EQUAL: operator.eq,
    bpf.IF_ANY_BIT: operator.and_,
    bpf.IF_UNEQUAL: operator.ne,
}


@functools.cache
def _decode(program: bytes) -> list[bpf.Instruction]:
    count = len(program) // ctypes.sizeof(bpf.Instruction)
    return list((bpf.Instruction * count).from_buffer_copy(program))


def program_allows(program: bytes, major: int, minor: int) -> bool | None:
    """Whether a program lets this character device be opened. None if it does more than compare numbers."""
    context = {bpf.ACCESS_TYPE: _READ_WRITE << 16 | bpf.CHARACTER_DEVICE, bpf.MAJOR: major, bpf.MINOR: minor}
    instructions, registers, position = _decode(program), [0] * 16, 0
    while position < len(instructions):
        step = instructions[position]
        position += 1
        kind, operation = step.code & _CLASS_BITS, step.code & _OPERATION_BITS
        mask = (1 << (32 if kind in (bpf.ALU32, bpf.JUMP32) else 64)) - 1
        left = registers[step.dst_reg] & mask
        right = (registers[step.src_reg] if step.code & bpf.FROM_REGISTER else step.imm) & mask
        if step.code == bpf.EXIT:
            return bool(registers[0] & 1)
        if step.code == bpf.LOAD_WORD and step.src_reg == 1 and step.off in context:
            registers[step.dst_reg] = context[step.off]
        elif kind in (bpf.ALU32, bpf.ALU64) and operation in _ARITHMETIC:
            registers[step.dst_reg] = _ARITHMETIC[operation](left, right) & mask
        elif step.code == bpf.JUMP and step.off >= 0:
            position += step.off
        elif kind in (bpf.JUMP32, bpf.JUMP64) and operation in _CONDITIONS and step.off >= 0:
            position += step.off if _CONDITIONS[operation](left, right) else 0
        else:
            break
    return None
