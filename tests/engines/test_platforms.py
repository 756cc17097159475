"""Docker's --gpus on WSL2 and Jetson. NVIDIA's hook refuses it on a Jetson."""

import pytest

from tests.harness.engine_requests import Setup
from tests.harness.engines import Docker
from tests.harness.probe import PERMITTED


@pytest.mark.parametrize(
    "path",
    [
        pytest.param("/dev/nvgpu/igpu0/ctrl", marks=pytest.mark.node("orin"), id="orin"),
        pytest.param("/dev/dxg", marks=pytest.mark.node("wsl2"), id="wsl2"),
    ],
)
@pytest.mark.parametrize("default", [False, True], ids=["hook", "wrapper"])
def test_the_gpus_flag_serves_an_ordinary_user(node, engine_for, path, default):
    container = engine_for(Setup(Docker, "26", default=default)).run("--gpus", "all", "--user", "1000")
    assert container.open_device(path) in PERMITTED
    assert node.gpus[0].uuid in container.sh("nvidia-smi -L")
