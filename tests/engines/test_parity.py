"""A real engine's ways in give what the wrapper gives, but for the differences in `tests.harness.parity`."""

import pytest

from tests.harness import ways_in
from tests.harness.engine_requests import Setup, Way, cdi_device, gpus_flag, named_runtime
from tests.harness.engines import Docker, Podman
from tests.harness.parity import assert_parity, each_case

pytestmark = pytest.mark.node("h100-mig")


@each_case
@pytest.mark.parametrize(
    ("way_in", "way"),
    [
        (ways_in.PRESTART, Way(Setup(Docker, "26"), gpus_flag)),
        (ways_in.CDI, Way(Setup(Docker, "26"), cdi_device)),
        (ways_in.CDI, Way(Setup(Podman, "4.3"), cdi_device)),
    ],
    ids=str,
)
def test_a_way_in_gives_what_the_wrapper_gives(node, engine, way_in, way, case):
    def run(asking, devices, capabilities):
        return engine.run(*asking(engine, devices), "--env", f"NVIDIA_DRIVER_CAPABILITIES={capabilities}")

    assert_parity(way_in, case, run(way.asking, *case), node, lambda *request: run(named_runtime, *request))
