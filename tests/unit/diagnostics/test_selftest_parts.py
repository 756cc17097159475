"""selftest's comparison with nvidia-smi, its verdict, and what its report leaves out."""

import pytest

from gpu_runtime.diagnostics.doctor.finding import Finding
from gpu_runtime.diagnostics.selftest import Outcome, conclude
from gpu_runtime.diagnostics.selftest.nvidia_smi import differences, listed_uuids
from gpu_runtime.diagnostics.selftest.report import Redactor
from gpu_runtime.node.model import Driver, Gpu, Node

UUID = "GPU-5c89852c-d268-c3f3-1b07-005d5ae1dc3f"
GPU = Gpu(0, 3, UUID, "0000:3b:00.0", "NVIDIA L4", compute_capability="8.9", memory=23034 << 20)
NODE = Node(Driver("550.90.07", (), ()), "12.4", (GPU,), None, (), "")
LISTING = f"GPU 0: NVIDIA L4 (UUID: {UUID})\n"
ROW = f"0, {UUID}, 00000000:3B:00.0, NVIDIA L4, 550.90.07, 23034, 8.9\n"


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("", "", None),
        ("23034", "23035", None),
        ("23034", "[Insufficient Permissions]", None),
        ("23034", "[N/A]", None),
        (", 8.9", "", None),
        ("\n", "\nWARNING: infoROM is corrupted at gpu 0000:3B:00.0\n", None),
        ("23034", "22000", "memory.total is 22000 to nvidia-smi, and 23034 to us"),
        ("00000000:3B", "00000001:3B", "pci.bus_id"),
        ("8.9", "9.0", "compute_cap"),
        (ROW, "", "describes 0 GPUs"),
    ],
)
def test_only_a_real_difference_from_nvidia_smi_counts(old, new, difference):
    found = list(differences(NODE, LISTING, ROW.replace(old, new)))
    assert [difference in text for text in found] == ([True] if difference else [])


def test_a_mig_device_that_we_missed_is_a_difference():
    listing = LISTING + f"  MIG 3g.20gb Device 0: (UUID: MIG-{UUID}/2/0)\n"

    assert listed_uuids(listing) == [UUID, f"MIG-{UUID}/2/0"]
    assert len(list(differences(NODE, listing, ROW))) == 1


@pytest.mark.parametrize(
    ("statuses", "exit_status"),
    [
        ({"host.kernel": "ok", "cdi.kernel": "ok", "nvidia-smi": "skipped"}, 0),
        ({"host.kernel": "ok", "cdi.kernel": "ok", "cdi.confined": "failure"}, 1),
        ({"host.kernel": "ok", "cdi.kernel": "skipped"}, 3),
        ({"host.kernel": "ok", "discovery": "failure"}, 1),
        ({"host.kernel": "skipped", "cdi.confined": "ok"}, 1),
    ],
)
def test_only_a_kernel_in_a_container_with_no_failure_exits_0(statuses, exit_status):
    outcomes = [Outcome(step, Finding(step, status, ""), 0) for step, status in statuses.items()]
    assert conclude(outcomes)[0] == exit_status


def test_the_report_has_stand_ins_for_uuids_and_host_names():
    stand_in = "00000000-0000-4000-8000-000000000001"
    report = {
        UUID: [f"MIG-{UUID}/2/0", UUID[4:].replace("-", "")],
        "v": "(ann@lab7) gpu.example.org gpu gpus",
    }

    assert Redactor("gpu.example.org").redact(report) == {
        f"GPU-{stand_in}": [f"MIG-GPU-{stand_in}/2/0", stand_in.replace("-", "")],
        "v": "(builder@host) host host gpus",
    }
