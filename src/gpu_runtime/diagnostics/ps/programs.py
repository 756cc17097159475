"""Asks cgroup v2's device programs about a device, by running them here: the kernel has no call for that."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable

_CHARACTER_DEVICE, _READ_WRITE = 2, 6

_LOAD_WORD, _JUMP, _EXIT = 0x61, 0x05, 0x95
_ALU32, _JUMP64, _JUMP32, _ALU64 = 4, 5, 6, 7
_FROM_REGISTER = 8
# All that runc, crun, systemd and our hook use.
_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    0x40: operator.or_,
    0x50: operator.and_,
    0x60: lambda value, bits: value << (bits & 63),
    0x70: lambda value, bits: value >> (bits & 63),
    0xB0: lambda _, value: value,
}
_CONDITIONS: dict[int, Callable[[int, int], object]] = {
    0x10: operator.eq,
    0x40: operator.and_,
    0x50: operator.ne,
}


def verdict(program: bytes, major: int, minor: int) -> bool | None:
    """Whether it lets this character device be opened. None if it does more than compare numbers."""
    question = {0: _READ_WRITE << 16 | _CHARACTER_DEVICE, 4: major, 8: minor}
    registers = [0] * 16
    position = 0
    while position + 8 <= len(program):
        code, operands, offset, constant = struct.unpack_from("<BBhi", program, position)
        position += 8
        target, source, kind, operation = operands & 15, operands >> 4, code & 7, code & 0xF0
        mask = (1 << (32 if kind in (_ALU32, _JUMP32) else 64)) - 1
        left, right = (
            registers[target] & mask,
            (registers[source] if code & _FROM_REGISTER else constant) & mask,
        )
        if code == _EXIT:
            return bool(registers[0] & 1)
        if code == _LOAD_WORD and source == 1 and offset in question:
            registers[target] = question[offset]
        elif kind in (_ALU32, _ALU64) and operation in _ARITHMETIC:
            registers[target] = _ARITHMETIC[operation](left, right) & mask
        elif code == _JUMP and offset >= 0:
            position += 8 * offset
        elif kind in (_JUMP32, _JUMP64) and operation in _CONDITIONS and offset >= 0:
            position += 8 * offset if _CONDITIONS[operation](left, right) else 0
        else:
            break
    return None
