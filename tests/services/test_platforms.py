"""The Kubernetes services on WSL2 and Jetson."""

import pytest

from tests.harness.waiting import wait_for_value
from tests.services.kubelet import GPU


@pytest.mark.matrix
@pytest.mark.parametrize(
    "path",
    [
        pytest.param("/dev/nvgpu/igpu0/ctrl", marks=pytest.mark.node("orin"), id="orin"),
        pytest.param("/dev/nvgpu/igpu0/ctrl", marks=pytest.mark.node("orin-jetpack5"), id="jetpack5"),
        pytest.param("/dev/nvidia0", marks=pytest.mark.node("thor-dgpu"), id="thor"),
        pytest.param("/dev/dxg", marks=pytest.mark.node("wsl2"), id="wsl2"),
    ],
)
def test_gpus_are_offered_and_allocated(node, kubelet, start, path):
    start("--pass-device-specs")
    assert [(one.ID, one.health) for one in kubelet.lists[GPU][-1]] == [
        (gpu.uuid, "Healthy") for gpu in node.gpus
    ]
    response = kubelet.allocate([node.gpus[0].uuid])
    assert response.envs == {"NVIDIA_VISIBLE_DEVICES": node.gpus[0].uuid}
    assert path in [device.container_path for device in response.devices]


@pytest.mark.exhaustive
@pytest.mark.node("wsl2", gpu_count=2)
def test_the_dra_driver_names_gpus_without_minors_by_their_indices(site):
    site.start()
    wait_for_value(lambda: sorted(site.api.devices()), ["gpu-0", "gpu-1"])
