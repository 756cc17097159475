"""Where a real driver holds the usual major, the simulator takes another, and the tests' checks must follow."""

import errno
from pathlib import Path

import pytest

from gpu_runtime.simulator import build_node
from tests.harness import kernel
from tests.harness.inspection import assert_has_exactly, held_gpus
from tests.harness.specs import asking_for, gpu_minors

pytestmark = pytest.mark.private

USUAL_MAJOR = 195


@pytest.fixture
def node(workdir, in_sandbox, build_tools):
    """A node that was built while /proc/devices listed a real driver."""
    heading, _, rest = Path("/proc/devices").read_text().partition("\n")
    (workdir / "devices").write_text(f"{heading}\n{USUAL_MAJOR} nvidia\n{rest}")
    kernel.bind(workdir / "devices", "/proc/devices")
    try:
        return build_node(workdir / "node", "dgx-a100")
    finally:
        kernel.unmount("/proc/devices")


def test_the_checks_find_a_gpu_under_another_major(node, run_container):
    container = run_container(env=asking_for("3"))

    assert node.majors["nvidia"] != USUAL_MAJOR
    assert gpu_minors(container.bundle.spec, node) == {node.gpus[3].minor}
    assert held_gpus(container, node) == {3}
    assert_has_exactly(container, node, [3])
    assert container.make_and_open_device(USUAL_MAJOR, node.gpus[3].minor) == errno.EPERM
