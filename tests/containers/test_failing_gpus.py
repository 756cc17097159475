"""NVML that is slow, hangs, crashes or loses a GPU."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpu_runtime.linux.files import link_target
from tests.harness import kernel, leaks
from tests.harness.caller import Caller
from tests.harness.fake_runc import read_handover
from tests.harness.launchers import CTL
from tests.harness.specs import asking_for, gpu_minors
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.private, pytest.mark.node("h100-mig")]

# Only where NVML is made to hang. It also has to cover the start of Python on a busy machine.
SHORT_TIMEOUT = {"nvml-timeout": 2}


@pytest.fixture
def attempt(node, fake_runc_launcher, make_bundle):
    """Gives the indices of the GPUs that were granted, or the refusal."""

    def attempt(devices):
        bundle = make_bundle(env=asking_for(devices))
        result = fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id)
        if result.returncode:
            assert result.stderr.startswith("gpu-runtime: ") and result.stderr.count("\n") == 1
            return result.stderr
        read_handover(result)
        return {gpu.index for gpu in node.gpus if gpu.minor in gpu_minors(bundle.spec, node)}

    return attempt


def let_an_hour_pass(launcher):
    for path in launcher.state_dir.iterdir():
        os.utime(path, (time.time() - 3600,) * 2)


def nvml_children():
    return [pid for pid, command in leaks.processes().items() if "nvml.child" in command]


def at_once(attempt, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(attempt, requests))


@pytest.mark.parametrize(
    "fault", ["lost", pytest.param("hang", marks=pytest.mark.exhaustive), "crash", "unlisted"]
)
@pytest.mark.matrix
def test_one_failed_gpu_stops_only_those_who_ask_for_it(node, fake_runc_launcher, attempt, fault):
    failed, before = node.gpus[2], leaks.processes()
    fake_runc_launcher.configure(SHORT_TIMEOUT if fault == "hang" else {})
    node.set_fault(2, fault)

    assert attempt("0") == {0}
    assert attempt("3") == attempt("3:0") == {3}
    for name in ("0,2", failed.uuid):
        assert f"GPU 2 at {failed.bus_id} has failed" in attempt(name)
    assert attempt("all") == {0, 1, 3}
    warnings = [record["message"] for record in fake_runc_launcher.records() if record["event"] == "warning"]
    assert sum(f"leaves out GPU 2 at {failed.bus_id}" in warning for warning in warnings) == 1
    leaks.assert_no_process_since(before)


def test_gpus_that_had_answered_outlast_one_that_takes_nvml_with_it(node, attempt):
    def is_stuck():
        # Between counting its start and reaching the GPU that hangs, NVML never sleeps.
        started = node.nvml_init_count()
        return started and any(") S " in Path(f"/proc/{pid}/stat").read_text() for pid in nvml_children())

    node.set_fault(2, "hang")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(attempt, "0")
        wait_for(is_stuck)
        node.set_fault(None, "lost")
        node.set_fault(2, "crash")

    assert run.result() == {0}
    assert f"GPU 3 at {node.gpus[3].bus_id} has failed: NVML did not start again" in attempt("3")


@pytest.mark.node("rtx3050")
def test_all_is_refused_when_no_gpu_is_left(node, attempt):
    node.set_fault(0, "lost")
    assert node.gpus[0].bus_id in attempt("all")


def test_only_a_request_for_a_failed_gpu_asks_about_it_again(node, fake_runc_launcher, attempt):
    node.set_fault(2, "lost")
    assert "has failed" in attempt("2")
    node.set_fault(2, None)
    asked = node.nvml_init_count()
    assert "has failed" in attempt("2")

    let_an_hour_pass(fake_runc_launcher)
    assert attempt("0") == {0}
    assert node.nvml_init_count() == asked
    assert attempt("1:0") == {1}
    assert attempt("2") == {2}


def test_list_brings_the_news_of_a_failure_and_of_a_recovery(node, fake_runc_launcher, attempt):
    def faults():
        return [
            bool(gpu["fault"]) for gpu in json.loads(fake_runc_launcher.ctl("list", "--json").stdout)["gpus"]
        ]

    assert attempt("2") == {2}
    node.set_fault(2, "lost")
    assert faults() == [False, False, True, False]
    assert "has failed" in attempt("2")

    node.set_fault(2, None)
    assert not any(faults())
    assert attempt("2") == {2}


def test_a_mig_request_leaves_other_gpus_alone(node, fake_runc_launcher, attempt):
    assert attempt("0") == {0}
    node.set_fault(1, "crash")
    asked = node.nvml_init_count()

    assert attempt("3:0") == {3}
    assert node.nvml_init_count() == asked + 1
    assert attempt(node.gpus[3].mig_devices[0].uuid) == {3}
    assert f"GPU 1 at {node.gpus[1].bus_id} has failed" in attempt("1:0")


@pytest.mark.parametrize(("fault", "words"), [("lost", "GPU is lost"), ("crash", "NVML crashed (SIGSEGV)")])
def test_nvml_that_does_not_start_is_named_and_tried_again(node, attempt, fault, words):
    node.set_fault(None, fault)
    assert words in attempt("0")

    node.set_fault(None, None)
    assert attempt("0") == {0}


def test_starts_do_not_queue_behind_nvml_that_hangs(node, fake_runc_launcher, attempt):
    fake_runc_launcher.configure(SHORT_TIMEOUT)
    node.set_fault(None, "hang")
    before = leaks.processes()

    for refusal in at_once(attempt, "0123"):
        assert "no answer within 2 s" in refusal
    assert node.nvml_init_count() <= 1
    leaks.assert_no_process_since(before)

    node.set_fault(None, None)
    let_an_hour_pass(fake_runc_launcher)
    assert attempt("0") == {0}


def test_nor_do_they_queue_when_the_hang_cannot_be_recorded(node, fake_runc_launcher, attempt):
    fake_runc_launcher.configure({"nvml-timeout": 3600})
    fake_runc_launcher.state_dir.mkdir(exist_ok=True)
    kernel.mount("tmpfs", fake_runc_launcher.state_dir, "size=4k,mode=755")
    (fake_runc_launcher.state_dir / "filler").write_bytes(bytes(4096))
    node.set_fault(None, "hang")

    def waiting():
        links = (f"/proc/{pid}/fd/{fd}" for pid in leaks.processes() for fd in range(16))
        return sum((link_target(link) or "").endswith("gpus.lock") for link in links)

    with ThreadPoolExecutor(3) as pool:
        try:
            runs = [pool.submit(attempt, name) for name in "023"]
            wait_for(lambda: waiting() == 3 and node.nvml_init_count() == 1)
            [first] = nvml_children()
            os.kill(first, signal.SIGKILL)
            wait_for(lambda: len(nvml_children()) == 2, lambda: "the other two take turns")
        finally:
            node.set_fault(None, None)
            kernel.unmount(fake_runc_launcher.state_dir)
    assert sum("killed by SIGKILL" in run.result() for run in runs) == 1


@pytest.mark.exhaustive
def test_whole_gpus_start_from_the_cache_while_nvml_hangs_for_mig(node, fake_runc_launcher, attempt):
    assert attempt("0") == {0}
    fake_runc_launcher.configure(SHORT_TIMEOUT)
    node.set_fault(None, "hang")

    assert "no answer" in attempt("1:0")
    asked = node.nvml_init_count()
    assert "no answer" in attempt("3:0")
    assert attempt("0,2") == {0, 2}
    assert node.nvml_init_count() == asked


@pytest.mark.node("dgx-a100")
@pytest.mark.exhaustive
def test_slow_nvml_is_started_once_for_all_and_never_by_a_warm_start(node, attempt):
    node.set_delay(0.1)
    assert at_once(attempt, "0123") == [{0}, {1}, {2}, {3}]

    node.set_delay(2)
    assert attempt("7") == {7}
    assert attempt("all") == set(range(8))
    assert node.nvml_init_count() == 1


@pytest.mark.parametrize("moment", ["as it is born", "once it hangs"])
def test_nvml_does_not_outlive_a_start_that_is_killed(node, fake_runc_launcher, make_bundle, moment):
    node.set_fault(None, "hang")
    bundle, before = make_bundle(env=asking_for("0")), leaks.processes()
    with subprocess.Popen(
        [fake_runc_launcher.path, "create", "--bundle", bundle.path, bundle.id], env={}
    ) as start:
        try:
            wait_for(node.nvml_init_count if moment == "once it hangs" else nvml_children)
        finally:
            start.kill()
    try:
        leaks.assert_no_process_since(before)
    finally:
        node.set_fault(None, None)


def test_an_engine_may_ignore_its_children(node, fake_runc_launcher, make_bundle):
    fake_runc_launcher.configure({"linker-cache": "merge"})
    bundle = make_bundle(env=asking_for("0"))
    node.set_fault(2, "crash")

    # The launcher's shell may restore the signal, so this is the entry point that pip installs.
    result = Caller().run(
        CTL.with_name("gpu-runtime"),
        *("create", "--bundle", bundle.path, bundle.id),
        env={"GPU_RUNTIME_CONFIG": str(fake_runc_launcher.config)},
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
    )

    read_handover(result)
    assert gpu_minors(bundle.spec, node) == {node.gpus[0].minor}


def test_all_still_gives_the_healthy_gpus_when_nvml_then_stops_starting(node, fake_runc_launcher, attempt):
    node.set_mig(1, None)
    node.set_mig(3, None)
    node.set_fault(2, "lost")
    assert attempt("all") == {0, 1, 3}

    let_an_hour_pass(fake_runc_launcher)
    node.set_fault(None, "crash")

    assert attempt("all") == {0, 1, 3}
