"""The DRA driver makes MIG devices for claims, and destroys them afterwards."""

import itertools
import os
import random
import signal

import grpc
import pytest

from tests.harness.mig_trap import TRAP
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.private, pytest.mark.node("a100-40gb")]
DYNAMIC = ("--dynamic-mig=true", "--reconcile-interval=1")
SMALL, MEDIUM, LARGE = "gpu-0-mig-1g5gb-19-6", "gpu-0-mig-2g10gb-14-4", "gpu-0-mig-3g20gb-9-0"


def instances(node, index=0):
    return sorted((one.profile, one.first_memory_slice) for one in node.gpus[index].gpu_instances)


def minors_of(site, claim):
    (device,) = site.spec(claim)["devices"]
    nodes = device["containerEdits"]["deviceNodes"]
    return tuple(sorted(each["minor"] for each in nodes if "nvidia-cap" in each["path"]))


def consumption(device):
    return {name: each["value"] for name, each in device["consumesCounters"][0]["counters"].items()}


def test_a_claim_gets_a_new_instance_beside_an_administrators_which_stays(node, site):
    node.set_mig(0, ["2g.10gb"])
    (theirs,) = node.gpus[0].mig_devices
    site.start(*DYNAMIC)
    wait_for(lambda: len(site.api.specs()) == 2)
    fixed, *partitions = site.api.devices().values()
    assert (fixed["attributes"]["uuid"], "consumesCounters" in fixed) == ({"string": theirs.uuid}, False)
    assert [each["name"].removeprefix("gpu-0-mig-") for each in partitions] == [
        *(f"1g5gb-19-{start}" for start in (6, 5, 4, 3, 2)),
        *(f"1g5gb-me-20-{start}" for start in (6, 5, 4, 3, 2)),
        *("1g10gb-15-6", "1g10gb-15-4", "1g10gb-15-2", "2g10gb-14-4", "2g10gb-14-2", "3g20gb-9-4"),
    ]
    assert consumption(site.api.devices()[MEDIUM]) == {
        **{
            "memory": "9856Mi",
            "multiprocessors": "28",
            "copy-engines": "2",
            "decoders": "1",
            "encoders": "0",
        },
        **{"jpeg-engines": "0", "ofa-engines": "0", "memory-slice-4": "1", "memory-slice-5": "1"},
    }
    writes = site.api.writes

    claim, static = site.api.allocate(MEDIUM), site.api.allocate(fixed["name"])
    assert [answer.error for answer in site.prepare(claim, static, claim)] == [""] * 3
    assert instances(node) == [("2g.10gb", 0), ("2g.10gb", 4)]
    assert minors_of(site, claim) == node.gpus[0].mig_devices[1].cap_minors
    assert "because of 2g.10gb at slice 4" in site.refusal(site.api.allocate("gpu-0-mig-3g20gb-9-4"))

    assert site.unprepare(claim, static) == ["", ""]
    assert (node.gpus[0].mig_devices, instances(node)) == ((theirs,), [("2g.10gb", 0)])
    assert site.api.writes == writes


@pytest.mark.exhaustive
def test_a_prepare_that_fails_leaves_no_instance(node, site):
    site.start(*DYNAMIC)
    assert "admin access" in site.refusal(site.api.allocate(SMALL, adminAccess=True))
    claim = site.api.allocate(SMALL, LARGE)
    node.set_unsupported(0, ["compute-instances"])
    assert "cannot create the MIG device" in site.refusal(claim)
    assert instances(node) == site.leftovers() == []


@pytest.mark.exhaustive
def test_a_busy_instance_lets_its_pod_end_and_is_withheld_until_it_can_go(node, site):
    driver, claim = site.start(*DYNAMIC), site.api.allocate(LARGE)
    assert site.refusal(claim) == ""
    node.set_busy(0, 4711, 0)

    assert site.unprepare(claim) == [""]

    wait_for(lambda: LARGE not in site.api.devices() and driver.said("in use by process 4711"))
    assert SMALL in site.api.devices() and "gpu-0-mig-1g5gb-19-3" not in site.api.devices()
    node.set_busy(0, None, 0)
    wait_for(lambda: len(site.api.devices()) == 25 and not instances(node))


@pytest.mark.exhaustive
def test_a_fault_of_an_instance_withdraws_it_and_all_that_would_overlap_it(node, site):
    site.start(*DYNAMIC)
    assert site.refusal(site.api.allocate(MEDIUM)) == ""
    (device,) = node.gpus[0].mig_devices
    # Until the driver watches the new instance, which the label shows, its XID counts against the whole GPU.
    wait_for(lambda: site.api.labels().get("nvidia.com/mig-2g.10gb.count"))

    node.inject_xid(0, 48, device.gpu_instance, device.compute_instance)
    wait_for(lambda: MEDIUM not in site.api.devices())
    left = site.api.devices().values()
    assert len(left) == 17
    assert not any({"memory-slice-4", "memory-slice-5"} & consumption(each).keys() for each in left)


@pytest.mark.exhaustive
@pytest.mark.node("h100-mig")
def test_a_hopper_is_whole_or_split_as_claims_ask(node, site):
    site.api.minor_version = 35
    site.start(*DYNAMIC, "--include=0", "--include=1")
    wait_for(lambda: len(site.api.specs()) == 3)  # GPU 1's devices, and GPU 0's apart from its counters
    name = f"gpu-{node.gpus[0].minor}"
    assert sum(each.startswith(name) for each in site.api.devices()) == 26
    whole, part = site.api.allocate(name), site.api.allocate(f"{name}-mig-1g10gb-19-6")

    assert site.refusal(whole) == ""
    assert "still prepared for the claim" in site.refusal(part) and not node.gpus[0].mig_enabled
    assert site.unprepare(whole) == [""]
    assert site.refusal(part) == "" and instances(node) == [("1g.10gb", 6)]
    assert "still in MIG mode" in site.refusal(whole)
    assert site.unprepare(part) == [""] and not node.gpus[0].mig_enabled
    assert site.refusal(whole) == ""

    node.inject_xid(0, 79)
    wait_for(lambda: not any(each.startswith(name) for each in site.api.devices()))


@pytest.mark.exhaustive
@pytest.mark.node("h100-mig")
def test_where_the_server_drops_counters_only_what_exists_is_ever_offered(node, site):
    site.api.has_counters = False
    driver = site.start(*DYNAMIC)
    assert site.api.uuids() == {device.uuid for gpu in node.gpus for device in gpu.mig_devices or [gpu]}
    assert site.api.writes == 1
    wait_for(lambda: driver.said("DRAPartitionableDevices"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("afterwards", "riskiest"), [("nothing", 4), ("retry", 2), ("lookalike", 1)])
def test_a_kill_leaks_nothing_and_destroys_nothing_of_an_administrators(node, site, afterwards, riskiest):
    """After the kill, the kubelet forgets the claim, or retries, or an administrator takes the free placement.

    With GPU_RUNTIME_TEST_STARTS, the driver is killed at each step in turn.
    """
    trap = site.root / "trap"
    prelude = TRAP.format(str(trap))
    node.set_mig(0, ["1g.5gb"])
    driver = site.start(*DYNAMIC, prelude=prelude)
    for step in itertools.count() if "GPU_RUNTIME_TEST_STARTS" in os.environ else [riskiest]:
        claim, theirs = site.api.allocate("gpu-0-mig-3g20gb-9-4"), node.gpus[0].mig_devices
        trap.write_text(str(step))
        try:
            assert site.refusal(claim) == "" and site.unprepare(claim) == [""]
            print(f"killed at {step} steps")
            assert step >= 10
            break
        except grpc.RpcError:
            assert driver.process.wait(30) == -signal.SIGKILL
        if is_taken := afterwards == "lookalike" and len(instances(node)) == 1:
            node.set_mig(0, ["1g.5gb", "3g.20gb"])
            theirs = node.gpus[0].mig_devices
        driver = site.start(*DYNAMIC, prelude=prelude)
        if afterwards == "retry":
            assert site.refusal(claim) == ""
            assert minors_of(site, claim) == node.gpus[0].mig_devices[1].cap_minors
        if afterwards != "nothing" or site.leftovers():
            assert site.unprepare(claim) == [""]
        wait_for(lambda: not list(site.state.parent.glob("partitions/*.json")))
        assert (node.gpus[0].mig_devices, len(instances(node))) == (theirs, len(theirs)), step
        if is_taken:
            node.set_mig(0, ["1g.5gb"])


@pytest.mark.exhaustive
def test_random_claims_never_overlap_and_one_that_fits_is_never_refused(node, site):
    """Unlike a scheduler, it also asks for devices whose counters are taken."""
    site.start(*DYNAMIC)
    chance, held = random.Random(17), {}
    needs = {
        name: {
            key
            for key, value in consumption(device).items()
            if "slice" in key or (key, value) == ("ofa-engines", "1")
        }
        for name, device in site.api.devices().items()
    }
    for _ in range(int(os.environ.get("GPU_RUNTIME_TEST_STARTS", "8"))):
        if held and chance.random() < 0.35:
            assert site.unprepare(held.pop(chance.choice(sorted(held)))) == [""]
        else:
            name = chance.choice(sorted(needs))
            claim, fits = site.api.allocate(name), not any(needs[name] & needs[other] for other in held)
            assert (site.refusal(claim) == "") == fits, (name, sorted(held))
            held |= {name: claim} if fits else {}
        assert sorted(start for _, start in instances(node)) == sorted(int(name[-1]) for name in held)
        assert {minors_of(site, claim) for claim in held.values()} == {
            device.cap_minors for device in node.gpus[0].mig_devices
        }
