"""One real cluster for all of these tests. `scripts/fetch-engines` and `scripts/fetch-kubernetes` get it.

Each test finds it with no pod and no plugin, on the simulated node that the markers `node` and `private`
choose.
"""

import pytest

from tests.harness import cgroups
from tests.harness.cluster import Cluster
from tests.harness.machines import Machine
from tests.harness.plugin_image import build_plugin_image
from tests.harness.worker import need_programs

_TIMING = "seconds "


@pytest.fixture(scope="session")
def _shared_cluster(in_sandbox, session_dir, image):
    from gpu_runtime.simulator import build_node

    need_programs()
    directory = session_dir / "cluster"
    directory.mkdir()
    machine = Machine(directory, cgroups.host_version())
    try:
        machine.use_node(build_node(directory / "first-node"))
        yield Cluster(machine, image)
    finally:
        machine.close()


@pytest.fixture
def cluster(_shared_cluster, node):
    _shared_cluster.use_node(node)
    yield _shared_cluster
    _shared_cluster.clear()


@pytest.fixture(scope="session")
def plugin_image(in_sandbox, session_dir, image):
    return build_plugin_image(image, session_dir / "plugin-image")


@pytest.fixture
def report_seconds(request):
    """For a time that is worth seeing, but that a busy machine would make flaky as an assertion."""
    return lambda what, seconds: request.node.user_properties.append((_TIMING + what, round(seconds, 1)))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for name, seconds in report.user_properties:
            if name.startswith(_TIMING):
                terminalreporter.write_line(f"{seconds} {name}")
