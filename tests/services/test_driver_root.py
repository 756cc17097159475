"""A service whose --driver-root alone names the driver writes specs that start real containers.

The spec's hook plans again from the host's configuration, so the spec has to tell it the root.
"""

import pytest

from tests.harness.inspection import assert_driver_works

pytestmark = pytest.mark.private

ELSEWHERE = {"driver-root": "/nonexistent"}


@pytest.fixture
def roots(node, launcher):
    return f"--driver-root={node.driver_root}", f"--nvidia-cdi-hook-path={launcher.hook}"


@pytest.fixture
def check_container(node, launcher, run_container):
    def check_container(spec_dir, cdi_id):
        launcher.configure({"cdi-spec-dirs": [str(spec_dir)], "cdi-allowed-kinds": ["*"], **ELSEWHERE})
        container = run_container(env={"NVIDIA_VISIBLE_DEVICES": cdi_id})
        assert_driver_works(container, node)

    return check_container


def test_the_device_plugins_spec(node, kubelet, start, workdir, roots, check_container):
    start("--device-list-strategy=cdi-cri", *roots, settings=ELSEWHERE)
    [device] = kubelet.allocate([node.gpus[0].uuid]).cdi_devices
    check_container(workdir / "cdi", device.name)


def test_a_claims_spec(node, site, roots, check_container):
    site.configure(ELSEWHERE)
    site.start(*roots)
    [answer] = site.prepare(site.api.allocate(f"gpu-{node.gpus[0].minor}"))
    check_container(site.cdi, answer.devices[0].cdi_device_ids[0])
