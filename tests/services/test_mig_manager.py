"""A service follows the label nvidia.com/mig.config."""

import json
import os

import pytest

from gpu_runtime.config.load import load_settings
from gpu_runtime.node.mig import locks
from tests.harness.waiting import wait_for, wait_for_value

pytestmark = [pytest.mark.private, pytest.mark.exhaustive, pytest.mark.node("a100-40gb")]


def state(site):
    return site.api.labels().get("nvidia.com/mig.config.state")


def test_a_failure_is_explained_and_a_mended_file_or_an_ended_claim_lets_it_go_on(node, site):
    def write(count):
        entry = {"devices": "all", "mig-enabled": True, "mig-devices": {"3g.20gb": count}}
        (site.root / "l.yaml").write_text(json.dumps({"version": "v1", "mig-configs": {"ours": [entry]}}))

    write(3)
    site.api.patch_node(labels={"nvidia.com/mig.config": "ours"})
    site.start("--mig-manager=true", f"--mig-config-file={site.root}/l.yaml")
    wait_for(lambda: state(site) == "failed" and "do not fit" in str(site.api.events_of("MigLayoutFailed")))
    write(2)
    wait_for(lambda: state(site) == "success" and len(site.api.devices()) == 2)
    wait_for(lambda: "It changed GPU 0." in str(site.api.events_of("MigLayoutApplied")))

    claim = site.api.allocate("gpu-0-mig-3g20gb-9-0")
    assert site.refusal(claim) == ""
    site.api.patch_node(labels={"nvidia.com/mig.config": "all-disabled"})
    wait_for(lambda: f"the claim default/{claim.name}" in str(site.api.events_of("MigLayoutPending")))
    assert (state(site), len(node.gpus[0].mig_devices)) == ("pending", 2)
    assert site.unprepare(claim) == [""]
    wait_for(lambda: state(site) == "success" and list(site.api.devices()) == ["gpu-0"])


# A pod gets each device just as the manager withdraws it.
LATE_POD = """
from gpu_runtime.kubernetes.common import mig_manager as manager
from gpu_runtime.node.mig import locks
manager._WITHDRAWAL_SECONDS = 0
manager.MigManager._pods = lambda _, state: {
    uuid.lower(): ["a late pod"] for uuid in locks.withdrawn(state.settings)
}
"""


def test_a_pod_that_comes_after_the_plan_keeps_its_device(node, site):
    node.set_mig(0, ["7g.40gb"])
    before = node.gpus
    site.api.patch_node(labels={"nvidia.com/mig.config": "all-1g.5gb"})
    site.start("--mig-manager=true", prelude=LATE_POD)
    wait_for(lambda: "in use by a late pod" in str(site.api.events_of("MigLayoutPending")))
    assert node.gpus == before


def test_the_driver_prepares_no_withdrawn_device_and_clears_away_half_written_specs(node, site):
    node.set_mig(0, ["7g.40gb"])
    site.cdi.mkdir()
    abandoned, recent = site.cdi / ".gpu-runtime-tmp-old", site.cdi / ".gpu-runtime-tmp-new"
    abandoned.touch()
    recent.touch()
    os.utime(abandoned, (0, 0))
    site.start()
    wait_for(lambda: not abandoned.exists())
    assert recent.exists()

    (gpu,), claim = node.gpus, site.api.allocate(*site.api.devices())
    with locks.withdrawing(load_settings(str(node.config)), gpu, [gpu.mig_devices[0].uuid]):
        assert "MIG layout is changing" in site.refusal(claim)
    assert site.refusal(claim) == ""


def test_the_plugin_lists_only_the_withdrawn_device_as_unhealthy(node, kubelet, start):
    node.set_mig(0, ["3g.20gb", "3g.20gb"])
    (gpu,) = node.gpus
    start("--mig-strategy=single")
    with locks.withdrawing(load_settings(str(node.config)), gpu, [gpu.mig_devices[0].uuid]):
        wait_for_value(kubelet.unhealthy, {gpu.mig_devices[0].uuid})
    wait_for_value(kubelet.unhealthy, set())
