"""What no simulation can settle: that we read NVIDIA's driver rightly, and that CUDA works with our grant."""

import errno
import json
import re

import pytest

from tests.harness.ways_in import BY_OUR_WAYS

UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f-]{36}")
GPU_MAJOR = 195

every_entrance = pytest.mark.parametrize("entrance", BY_OUR_WAYS)


@pytest.fixture
def report(launcher):
    result = launcher.ctl("list", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def chosen(report):
    """The last GPU that can compute, and the device to ask for: that GPU, or a MIG device of it."""
    usable = [gpu for gpu in report["gpus"] if gpu["mig_devices"] or not (gpu["mig_enabled"] or gpu["fault"])]
    assert usable, "every GPU has failed, or has MIG on with no device"
    return usable[-1], (usable[-1]["mig_devices"] or usable)[-1]


def test_discovery_agrees_with_nvidia_smi(host, report):
    fields = "index,uuid,pci.bus_id,name,driver_version,compute_cap,memory.total"
    lines = host.nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits")
    rows = [line.split(", ") for line in lines]

    assert [(int(index), uuid, bus[-12:].lower(), *rest) for index, uuid, bus, *rest, _ in rows] == [
        (
            gpu["index"],
            gpu["uuid"],
            gpu["bus_id"][-12:],
            gpu["name"],
            report["driver_version"],
            gpu["compute_capability"],
        )
        for gpu in report["gpus"]
    ]
    for (*_, mebibytes), gpu in zip(rows, report["gpus"], strict=True):
        # A GPU that shares the system's memory reports none.
        assert abs((int(mebibytes) if mebibytes.isdigit() else 0) - (gpu["memory_bytes"] >> 20)) <= 1
    assert UUID.findall("\n".join(host.nvidia_smi("-L"))) == [
        device["uuid"] for gpu in report["gpus"] for device in (gpu, *gpu["mig_devices"])
    ]


@every_entrance
def test_cuda_allocates_on_the_granted_gpu_and_reaches_no_other(
    launcher, runtime, run_container, cuda_image, report, chosen, entrance
):
    gpu, device = chosen
    container = run_container(image=cuda_image, **entrance(launcher, runtime, device["uuid"]))

    assert container.sh("allocate") == "1\n"
    assert set(UUID.findall(container.sh("nvidia-smi -L"))) == {gpu["uuid"], device["uuid"]}
    for other in report["gpus"]:
        refused = container.make_and_open_device(GPU_MAJOR, other["minor"]) == errno.EPERM
        assert refused == (other is not gpu)


@every_entrance
def test_the_driver_alone_reaches_no_gpu(launcher, runtime, run_container, cuda_image, report, entrance):
    container = run_container(image=cuda_image, **entrance(launcher, runtime, "none"))

    assert "CUDA error" in container.run("allocate").output
    assert {container.make_and_open_device(GPU_MAJOR, gpu["minor"]) for gpu in report["gpus"]} == {
        errno.EPERM
    }
