"""The health monitor with its real child, and the file of faults."""

import json
import time

import pytest
from structlog.testing import capture_logs

from gpu_runtime.node.health.faults import FaultFile, FaultStore, boot_id
from gpu_runtime.node.health.monitor import Monitor, Targets
from gpu_runtime.node.health.policy import Policy
from gpu_runtime.node.model import Gpu

POLICY = Policy(quiet_period=600, poll_interval=0.05)
RELAY_BUG = """
nvmlEventSetCreate, nvmlEventTypeXidCriticalError = object, 8
nvmlDeviceRegisterEvents = lambda *_: None
nvmlEventSetWait_v2 = lambda *_: behave("bug")
"""


@pytest.fixture
def watch(tmp_path):
    """Watches one GPU until the monitor has something to say, and gives its faults and its problem."""
    faults = FaultStore(POLICY, FaultFile([str(tmp_path)], "/"), lambda: None)
    monitor = Monitor(POLICY, faults, lambda: None)

    def watch(uuid):
        monitor.thread.start()
        monitor.watch(Targets(("libc.so.6",), (Gpu(0, 0, uuid, "", ""),), 60), 0)
        deadline = time.monotonic() + 60
        while not (faults.faults or monitor.problem) and time.monotonic() < deadline:
            time.sleep(0.01)
        return [fault.reason for fault in faults.faults.values()], monitor.problem

    with capture_logs():
        yield watch
        monitor.watch(Targets(), 60)


@pytest.mark.parametrize(("uuid", "reason"), [("error15", "error 15"), ("SIGSEGV", "NVML crashed (SIGSEGV)")])
def test_a_failed_probe_is_the_gpus_fault(nvml, watch, uuid, reason):
    nvml()
    assert watch(uuid) == ([reason], "")


@pytest.mark.parametrize(
    ("uuid", "also", "words"),
    [("bug", "", "report this as a bug"), ("a", RELAY_BUG, "KeyError"), ("SIGKILL", "", "killed by SIGKILL")],
    ids=["in a probe", "in the thread of XIDs", "killed"],
)
def test_our_bug_or_a_kill_is_no_gpus_fault(nvml, watch, uuid, also, words):
    nvml(also=also)
    faults, problem = watch(uuid)
    assert faults == [] and words in problem


def test_faults_are_written_in_the_stored_format_and_read_back(tmp_path):
    FaultFile([str(tmp_path)], "/").write({"GPU-a": 79})
    stored = json.loads((tmp_path / "gpu-faults.json").read_text())
    assert stored == {"version": 1, "boot_id": boot_id("/"), "xids": {"GPU-a": 79}}
    assert FaultFile([str(tmp_path)], "/").read() == {"GPU-a": 79}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Expecting value"),
        ("[]", "must be a section"),
        ('{"version": 2}', "version must be 1"),
        ('{"version": 1, "boot_id": "b"}', "xids is missing"),
        ('{"version": 1, "boot_id": "b", "xids": {"GPU-a": "x"}}', "xids.GPU-a must be a whole number"),
    ],
)
def test_a_damaged_file_of_faults_costs_a_warning_that_names_the_cause(tmp_path, write, text, words):
    write("gpu-faults.json", text)
    with capture_logs() as log:
        assert FaultFile([str(tmp_path)], "/").read() == {}
    [warning] = log
    assert words in warning["message"]
