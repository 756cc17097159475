"""What each way in must give a container, and the only differences between the ways that are meant.

The wrapper is the reference. Any other way gives the same device nodes and the same libraries, with nothing left
out of the comparison, except as DIFFERENCES says.
"""

from typing import NamedTuple

import pytest

from tests.harness.inspection import MODESET_NODE, view_of
from tests.harness.ways_in import CDI, CONTAINER_CLI, DEVICE_PLUGIN, PRESTART, WRAPPER


class Difference(NamedTuple):
    """How a way in departs from the wrapper."""

    why: str = ""
    capabilities: str | None = None  # it gives what the wrapper gives for these, whichever were asked for
    more_nodes: frozenset = frozenset()


DIFFERENCES = {
    WRAPPER: Difference(),
    PRESTART: Difference(),
    CONTAINER_CLI: Difference(),
    CDI: Difference(
        "a spec is written before any container has said which capabilities it wants",
        capabilities="all",
    ),
    DEVICE_PLUGIN: Difference(
        "the kubelet does not tell the plugin a container's capabilities, so passDeviceSpecs names every control node",
        more_nodes=frozenset({MODESET_NODE, "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}),
    ),
}


class Case(NamedTuple):
    """A request on the `h100-mig` node, whose GPU 0 is whole and whose GPU 1 is partitioned."""

    devices: str
    capabilities: str


CASES = [
    Case("0", "compute,utility"),
    Case("0", "compute,utility,graphics,display,video"),
    pytest.param(Case("1:0", "compute,utility"), marks=pytest.mark.exhaustive),
    pytest.param(Case("0", "utility"), marks=pytest.mark.exhaustive),
    pytest.param(Case("0", "utility,graphics"), marks=pytest.mark.exhaustive),
]
ALL = pytest.param(
    Case("all", "compute,utility"), marks=pytest.mark.exhaustive
)  # not for the plugin, which has ids
each_case = pytest.mark.parametrize("case", [*CASES, ALL], ids=" ".join)


def libraries_of(container):
    """Every library file and link in a container, and every line of its linker cache."""
    files = container.sh("find /usr /etc -name '*.so*' ! -type d").splitlines()
    return {*files, *container.sh("ldconfig -p").splitlines()[1:]}


def assert_parity(way, case, container, node, run_by_wrapper):
    """Check a container that came by `way`, against one that `run_by_wrapper(devices, capabilities)` starts."""
    difference = DIFFERENCES[way]
    reference = run_by_wrapper(case.devices, difference.capabilities or case.capabilities)
    expected = view_of(reference, node)
    assert all(expected.nodes.values()) and expected.listed, "the reference itself has no working GPU"
    paths = expected.nodes.keys() | difference.more_nodes
    expected = expected._replace(nodes=dict.fromkeys(paths, True))

    actual = view_of(container, node)
    differing = sorted(actual.nodes.items() ^ expected.nodes.items())
    assert not differing, f"by {way} these nodes differ: {differing}; it has {sorted(actual.nodes)}"
    assert actual == expected, f"by {way} the container has\n  {actual}\ninstead of\n  {expected}"

    libraries, expected_libraries = libraries_of(container), libraries_of(reference)
    lacks, gains = sorted(expected_libraries - libraries), sorted(libraries - expected_libraries)
    assert not lacks and not gains, f"by {way} the container lacks {lacks}, and gains {gains}"
