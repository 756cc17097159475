"""A service follows the label nvidia.com/mig.config."""

import json

import pytest

from tests.harness.waiting import wait_for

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

    claim = site.api.allocate("gpu-0-mig-3g20gb-9-0")
    assert site.refusal(claim) == ""
    site.api.patch_node(labels={"nvidia.com/mig.config": "all-disabled"})
    wait_for(lambda: f"the claim default/{claim.name}" in str(site.api.events_of("MigLayoutPending")))
    assert (state(site), len(node.gpus[0].mig_devices)) == ("pending", 2)
    assert site.unprepare(claim) == [""]
    wait_for(lambda: state(site) == "success" and list(site.api.devices()) == ["gpu-0"])
