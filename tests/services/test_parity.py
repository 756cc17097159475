"""The nodes that the plugin names, and a container that is given them, against `tests.harness.parity`."""

import os

import pytest

from tests.harness.inspection import view_with
from tests.harness.parity import CASES, assert_parity
from tests.harness.specs import asking_for
from tests.harness.waiting import wait_for
from tests.harness.ways_in import DEVICE_PLUGIN
from tests.services.kubelet import GPU

pytestmark = pytest.mark.node("h100-mig")


def adding_devices(devices):
    """An edit that adds the plugin's nodes to a spec, as the kubelet has the engine do."""

    def edit(spec):
        for device in devices:
            number = os.stat(device.host_path).st_rdev
            numbers = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
            spec["linux"].setdefault("devices", []).append({"path": device.container_path, **numbers})
            spec["linux"]["resources"]["devices"].append(
                {"allow": True, "access": device.permissions, **numbers}
            )

    return edit


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_a_way_in_gives_what_the_wrapper_gives(node, kubelet, start, run_container, case):
    gpu = node.gpus[int(case.devices[0])]
    migs = gpu.mig_devices[:1]
    resource, uuid = (f"nvidia.com/mig-{migs[0].profile}", migs[0].uuid) if migs else (GPU, gpu.uuid)
    start(flags={"migStrategy": "mixed", "plugin": {"passDeviceSpecs": True}})
    wait_for(lambda: resource in kubelet.capacity())

    response = kubelet.allocate([uuid], resource)
    env = asking_for(response.envs["NVIDIA_VISIBLE_DEVICES"], case.capabilities)
    container = run_container(env=env, edit=adding_devices(response.devices))

    named = sorted(device.container_path for device in response.devices)
    assert named == sorted(view_with(node, [gpu.index], migs, display=True).nodes)
    assert_parity(
        DEVICE_PLUGIN, case, container, node, lambda *request: run_container(env=asking_for(*request))
    )
