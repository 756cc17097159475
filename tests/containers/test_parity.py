"""The ways in give the same nodes and libraries, but for the differences in `tests.harness.parity`.

The test of the same name in tests/engines covers real engines, and that in tests/services the device plugin.
"""

import pytest

from tests.harness import ways_in
from tests.harness.inspection import view_of, view_with
from tests.harness.launchers import install_launcher
from tests.harness.parity import assert_parity, each_case, libraries_of

pytestmark = pytest.mark.node("h100-mig")

OTHER_WAYS = {
    ways_in.PRESTART: ways_in.by_hook,
    ways_in.CDI: ways_in.by_cdi,
    ways_in.CONTAINER_CLI: ways_in.by_container_cli,
}


@pytest.fixture
def launcher(node, runtime, _build_once):
    """An installation that is ready for every way in."""

    def build(directory):
        launcher = install_launcher(directory, node, runtime.path)
        ways_in.publish_cdi_spec(launcher)
        ways_in.take_nvidias_names(launcher)
        return launcher

    return _build_once((__name__, node.root, runtime.path), build)


@pytest.fixture
def run_by_wrapper(launcher, runtime, run_container):
    return lambda *request: run_container(**ways_in.by_wrapper(launcher, runtime, *request))


@each_case
@pytest.mark.parametrize("way", OTHER_WAYS)
def test_a_way_in_gives_what_the_wrapper_gives(
    node, launcher, runtime, run_container, run_by_wrapper, way, case
):
    container = run_container(**OTHER_WAYS[way](launcher, runtime, *case))

    assert_parity(way, case, container, node, run_by_wrapper)


def test_the_comparison_sees_what_capabilities_add(node, run_by_wrapper):
    plain, full = run_by_wrapper("0", "compute,utility"), run_by_wrapper("0", "all")

    assert view_of(plain, node) == view_with(node, [0])
    assert view_of(full, node) == view_with(node, [0], graphics=True, display=True)
    assert any("libGLX_nvidia" in line for line in libraries_of(full) - libraries_of(plain))
