"""`any`, holds and `sharing.policy`, with real containers. `tests/engines/test_sharing.py` adds the engines."""

import json
import os
import signal

import pytest

from gpu_runtime.node.holds import ADOPTED, ROOTS_DIR, USERS_DIR, read_holds
from tests.harness.inspection import listed_uuids, open_gpus
from tests.harness.nvidia_spec import nvidia_spec
from tests.harness.specs import asking_for
from tests.harness.waiting import wait_for_value
from tests.harness.ways_in import (
    by_cdi,
    by_container_cli,
    by_hook,
    by_wrapper,
    cdi_spec_path,
    publish_cdi_spec,
    take_nvidias_names,
)

MATCH = "GPU_RUNTIME_MATCH"
A100 = {MATCH: "memory>=40GiB"}

pytestmark = pytest.mark.node("mixed")


def held(node):
    """The indices of the GPUs in each hold that is in force."""
    return [[gpu.index for gpu in node.gpus if gpu.uuid in hold.uuids] for hold in read_holds(str(node.root))]


@pytest.fixture
def explain(launcher):
    """`explain(devices, NAME=VALUE...)` gives the indices that would be granted, or else the refusal."""

    def explain(devices, **variables):
        env = [f"--env={name}={value}" for name, value in (asking_for(devices) | variables).items()]
        report = json.loads(launcher.ctl("explain", "--json", *env).stdout)
        return report["refusal"] or [gpu["index"] for gpu in report["gpus"]]

    return explain


def test_any_gives_the_smallest_free_gpus_and_a_killed_container_frees_its_own(node, run_container, refuse):
    small = run_container(env=asking_for("any:2"))
    assert open_gpus(small, node) == {0, 2}
    assert small.sh("echo $NVIDIA_VISIBLE_DEVICES").strip() == f"{node.gpus[0].uuid},{node.gpus[2].uuid}"
    large = run_container(env=asking_for("any"))
    assert open_gpus(large, node) == {1}

    message = refuse(env=asking_for("any")).message
    assert "asks for 1 free GPU, but 3 match, and none of them is free" in message
    assert f"GPU 0, GPU 2 are held by container '{small.id}' of root since 20" in message
    assert f"GPU 1 is held by container '{large.id}'" in message

    os.kill(large.state()["pid"], signal.SIGKILL)
    wait_for_value(lambda: held(node), [[0, 2]])
    assert open_gpus(run_container(env=asking_for("any") | A100), node) == {1}


@pytest.mark.every_runtime
@pytest.mark.matrix
@pytest.mark.private
@pytest.mark.parametrize("by_way", [by_hook, by_wrapper, by_cdi, by_container_cli])
def test_a_container_holds_its_gpu_by_every_way_in(node, launcher, runtime, run_container, by_way):
    if by_way is by_cdi:
        publish_cdi_spec(launcher)
    if by_way is by_container_cli:
        take_nvidias_names(launcher)
    container = run_container(**by_way(launcher, runtime, "1"))
    [hold] = read_holds(str(node.root))
    assert (hold.uuids, hold.pid) == ((node.gpus[1].uuid,), container.state()["pid"])
    container.delete()
    assert held(node) == []


@pytest.mark.exhaustive
@pytest.mark.every_runtime
@pytest.mark.private
@pytest.mark.node("rtx3050")
def test_a_container_holds_the_gpu_of_a_spec_that_nvidias_toolkit_wrote(node, launcher, run_container):
    path = cdi_spec_path(launcher)
    path.parent.mkdir()
    path.write_text(nvidia_spec(node, take_nvidias_names(launcher)))

    run_container(env=asking_for("nvidia.com/gpu=0", "utility"))
    assert held(node) == []
    container = run_container(env=asking_for("nvidia.com/gpu=0"))
    [hold] = read_holds(str(node.root))
    assert (hold.uuids, hold.pid) == ((node.gpus[0].uuid,), container.state()["pid"])


@pytest.mark.exhaustive
@pytest.mark.private
@pytest.mark.parametrize("by_way", [by_hook, by_container_cli])
def test_a_hook_can_choose_too(node, launcher, runtime, run_container, by_way):
    take_nvidias_names(launcher)
    run_container(env=asking_for("0"))
    assert open_gpus(run_container(**by_way(launcher, runtime, "any")), node) == {2}
    assert held(node) == [[0], [2]]


def test_a_monitor_a_dry_run_and_a_failed_create_hold_nothing(
    node, launcher, run_container, make_bundle, refuse
):
    run_container(env=asking_for("all", "utility"))
    dry_run = launcher.run("--dry-run", "--bundle", make_bundle(env=asking_for("any") | A100).path)
    assert "would grant GPU 1" in dry_run.stderr
    refuse(env=asking_for("any"), args=["/no/such/program"])
    assert held(node) == []


@pytest.mark.exhaustive
def test_a_restart_prefers_the_same_gpu(node, run_container):
    first, second = (run_container(env=asking_for("any")) for _ in range(2))
    before = open_gpus(second, node)
    first.delete()
    second.delete()
    # Docker makes a new bundle, and bare runc uses the old one again.
    again = run_container(env=asking_for("any"), name=second.id)
    assert open_gpus(again, node) == before
    again.delete()
    run_container(env=asking_for(str(*before)))
    assert open_gpus(run_container(second.bundle), node) == {0, 2} - before


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("devices", "variables", "expected"),
    [
        ("any", {"NVIDIA_REQUIRE_BRAND": "brand!=geforce"}, ["1"]),
        ("any:3", {}, ["0", "1", "2"]),
        ("runtime.nvidia.com/gpu=any", A100, ["1"]),
        ("any:2", {MATCH: "name=*RTX*"}, ["0", "2"]),
        ("0", A100, ["0"]),
    ],
)
def test_explain_shows_the_choice(node, explain, devices, variables, expected):
    assert explain(devices, **variables) == expected
    assert held(node) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("devices", "variables", "code", "words"),
    [
        ("any:2", A100, "devices.no-match", "1 matches: this node has 2 x NVIDIA GeForce RTX 3050 (8192MiB"),
        ("any", {MATCH: "profile=1g.10gb"}, "devices.no-match", "but 0 match"),
        ("any", {"NVIDIA_REQUIRE_CUDA": "cuda>=99"}, "requirements.unmet", "cuda>=99"),
        ("nvidia.com/gpu=any", {}, "devices.cannot-choose", "is static"),
    ],
)
def test_what_can_never_be_met_says_so(explain, devices, variables, code, words):
    refusal = explain(devices, **variables)
    assert refusal["code"] == code and words in refusal["message"]


@pytest.mark.exhaustive
@pytest.mark.node("dgx-a100")
def test_two_gpus_are_the_best_connected_free_pair(node, run_container):
    run_container(env=asking_for("1,3,4"))
    # Of the free pairs, only 5-6 and 6-7 have four NVLinks.
    assert open_gpus(run_container(env=asking_for("any:2")), node) in ({5, 6}, {6, 7})


@pytest.mark.exhaustive
@pytest.mark.node("h100-mig")
def test_a_profile_chooses_among_mig_devices_and_plain_any_among_whole_gpus(
    node, run_container, refuse, explain
):
    env, gpu = asking_for("any") | {MATCH: "profile=1g.10gb"}, node.gpus[1]
    seen = [listed_uuids(run_container(env=env)) - {gpu.uuid} for _ in range(2)]
    assert sorted(map(list, seen)) == sorted([mig.uuid] for mig in gpu.mig_devices[2:])
    assert "2 match, and none of them is free" in refuse(env=env).message
    assert explain("any", **{MATCH: "profile=*,memory>=30GiB"}) in (["1:0"], ["3:0"])
    assert explain("any:2") == ["0", "2"]
    assert explain("any:3")["code"] == "devices.no-match"


@pytest.mark.exhaustive
@pytest.mark.private
def test_indices_as_counts_passes_over_failed_and_drained_gpus(node, launcher, explain):
    node.set_fault(0, "lost")
    assert explain("0")["code"] == "devices.failed"
    launcher.configure({"sharing": {"indices-as-counts": True}})
    assert (explain("0"), explain("0,1"), explain("1")) == (["2"], ["1", "2"], ["1"])
    assert explain("0", NVIDIA_DRIVER_CAPABILITIES="utility")["code"] == "devices.failed"

    assert launcher.ctl("drain", "2", "--reason", "new fan").returncode == 0
    assert explain("0") == ["1"]
    message = explain("0,1")["message"]
    assert "indices-as-counts" in message and "new fan" in message and "lost" in message


@pytest.mark.private
@pytest.mark.matrix
@pytest.mark.parametrize("by_way", [by_wrapper, by_hook, by_cdi])
def test_exclusive_refuses_a_named_gpu_that_is_held(node, launcher, runtime, run_container, refuse, by_way):
    if by_way is by_cdi:
        publish_cdi_spec(launcher)
    launcher.configure({"sharing": {"policy": "exclusive"}})
    first = run_container(**by_way(launcher, runtime, "1"))

    message = refuse(**by_way(launcher, runtime, "0,1")).message
    assert f"exclusive, and GPU 1 is held by container '{first.id}'" in message
    assert open_gpus(run_container(**by_way(launcher, runtime, "1", "utility")), node) == {1}
    assert held(node) == [[1]]


@pytest.mark.exhaustive
@pytest.mark.private
def test_doctor_and_selftest_do_not_take_a_busy_server_for_a_broken_one(launcher, run_container, workdir):
    def statuses(command, *flags):
        report = json.loads(launcher.ctl(command, "--json", *flags).stdout)
        return {finding["id"]: finding["status"] for finding in report["findings"]}

    def selftests_verdict():
        return launcher.ctl("selftest").stdout.splitlines()[-1]

    when_idle = selftests_verdict()
    launcher.configure({"sharing": {"policy": "exclusive", "indices-as-counts": True}})
    run_container(env=asking_for("any:2"))
    assert statuses("doctor", "--run")["probe.ok"] == "ok"

    run_container(env=asking_for("any"))
    assert statuses("doctor", "--run")["probe.skipped"] == "skipped"
    assert selftests_verdict() == when_idle


@pytest.mark.exhaustive
def test_by_default_a_named_gpu_is_shared_and_is_free_when_all_have_ended(node, run_container):
    first, second = run_container(env=asking_for("any") | A100), run_container(env=asking_for("1"))
    assert open_gpus(second, node) == {1}
    first.delete()
    assert held(node) == [[1]]


@pytest.mark.exhaustive
@pytest.mark.private
def test_a_container_from_before_holds_were_kept_counts(node, run_container):
    run_container(env=asking_for("0"))
    run_container(env=asking_for("2", "utility"))
    for path in node.root.glob(f"{ROOTS_DIR[1:]}/*"):
        path.unlink()

    assert open_gpus(run_container(env=asking_for("any:2")), node) == {1, 2}
    assert held(node) == [[0], [1, 2]] and (node.root / ADOPTED[1:]).exists()


@pytest.mark.exhaustive
@pytest.mark.private
@pytest.mark.rootless
@pytest.mark.every_runtime
def test_an_ordinary_user_needs_the_users_directory(node, caller, run_container, refuse):
    assert open_gpus(run_container(env=asking_for("1")), node) == {1}
    assert "Users other than root need that directory" in refuse(env=asking_for("any")).message

    directory = node.root / USERS_DIR[1:]
    directory.mkdir(parents=True)
    directory.chmod(0o1777)
    container = run_container(env=asking_for("any:2"))
    [hold] = read_holds(str(node.root))
    assert (hold.uid, hold.pid) == (caller.uid, container.state()["pid"])
    assert open_gpus(container, node) == {0, 2}
