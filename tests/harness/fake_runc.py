"""A stand-in for runc that starts nothing, and reports the process that it was handed."""

from collections import defaultdict
from typing import NamedTuple

from tests.harness.compiler import compile_program


class Handover(NamedTuple):
    """The process as the launcher handed it over."""

    program: str
    arguments: list[str]
    environment: dict[str, str]
    cwd: str
    parent: int
    descriptors: set[int]
    ignored_signals: set[int]
    peak_kib: int


def build_fake_runc(path):
    return compile_program("fake_runc.c", path)


def read_handover(result):
    """What the fake runc reported, from the completed call that should have reached it."""
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("peak_kib="), f"not the fake runc's report alone: {result.stdout[:200]!r}"
    values = defaultdict(list)
    for record in result.stdout.split("\0")[:-1]:
        key, _, value = record.partition("=")
        values[key].append(value)
    return Handover(
        program=values["program"][0],
        arguments=values["argument"],
        environment=dict(variable.split("=", 1) for variable in values["variable"]),
        cwd=values["cwd"][0],
        parent=int(values["parent"][0]),
        descriptors=set(map(int, values["descriptor"])),
        ignored_signals=set(map(int, values["ignored"])),
        peak_kib=int(values["peak_kib"][0]),
    )
