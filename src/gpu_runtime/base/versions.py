"""Dotted version numbers, such as 550.163.01 and 12.4."""

from __future__ import annotations


def is_number(text: str) -> bool:
    """Whether the text is only ASCII digits, and few enough for `int`."""
    return text.isascii() and text.isdigit() and len(text) <= 18


def parse_version(text: str) -> tuple[int, ...] | None:
    """Gives numbers that compare as versions do, so that 12.0 equals 12, or None if it is no version."""
    parts = text.split(".")
    if not all(is_number(part) for part in parts):
        return None
    numbers = [int(part) for part in parts]
    while len(numbers) > 1 and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)
