"""GPUs and packages that the simulator's usual nodes do not have, found as a start finds them."""

import pynvml
import pytest

from gpu_runtime.config.load import settings_with
from gpu_runtime.diagnostics.doctor import gpus as checks
from gpu_runtime.diagnostics.doctor.host import read_host
from gpu_runtime.node.driver.discover import discover_driver
from gpu_runtime.node.model import Accelerator
from gpu_runtime.node.nvml import client
from gpu_runtime.node.nvml.gpus import describe_again, describe_all
from gpu_runtime.plan.select import index_by_name, requirement_subjects
from gpu_runtime.simulator import build_node
from tests.unit.plan.nodes import NODE


def discover(node):
    settings = settings_with(dict.fromkeys(("host_root", "driver_root", "dev_root"), str(node.root)))
    return settings, discover_driver(settings, node.driver_version)[0]


def test_a_gpu_at_another_pci_function_keeps_its_place_in_procfs_and_sysfs(tmp_path):
    node = build_node(tmp_path / "node", "h100-mig")
    for parent in ("proc/driver/nvidia/gpus", "sys/bus/pci/devices"):
        (node.root / parent / "0000:9d:00.0").rename(node.root / parent / "0000:9d:00.3")
    gpus = describe_all(*discover(node)).gpus
    assert (len(gpus), gpus[2].bus_id, gpus[2].numa_node) == (4, "0000:9d:00.3", 1)
    # Users know it by the name that nvidia-smi prints, too.
    assert {index_by_name(gpus)[f"0000:9d:00.{function}"].name for function in (0, 3)} == {"2"}
    node.set_fault(0, "lost")
    assert describe_again(*discover(node), gpus[2:3]).gpus == gpus[2:3]


def test_gpus_that_share_a_slot_are_told_apart_by_their_minors(nvml, settings, driver, write, tmp_path):
    nvml("a", "b", also="nvmlDeviceGetPciInfo = lambda handle: SimpleNamespace(domain=0, bus=0, device=0)")
    listed = tmp_path / "proc/driver/nvidia/gpus"
    (listed / "0000:01:00.0").rename(listed / "0000:00:00.1")
    by_name = index_by_name(describe_all(settings, driver).gpus)
    assert [by_name[f"0000:00:00.{function}"].uuid for function in (0, 1)] == ["a", "b"]


def test_a_gpu_with_no_memory_of_its_own_and_no_events_still_works(tmp_path):
    node = build_node(tmp_path / "node")
    node.set_unsupported(0, ["memory", "events"])
    settings, driver = discover(node)
    [gpu] = describe_all(settings, driver).gpus
    assert (gpu.memory, gpu.fault) == (0, "")
    watch = client.Child(
        "watch", client.question_about([gpu]) | {"interval": 60}, client.nvml_libraries(driver)
    )
    try:
        message = next(message for message in watch.messages(60, 60) if "gpu" in message)
    finally:
        watch.close()
    assert message == {"gpu": gpu.uuid, "no_events": "Not Supported"}


@pytest.mark.parametrize("brand", ["DLA", "VGAMEDEV", "NPU"])
def test_a_new_brand_is_named_but_meets_requirements_as_unknown(nvml, settings, driver, brand):
    nvml("a", also=f"nvmlDeviceGetBrand = lambda handle: {getattr(pynvml, f'NVML_BRAND_NVIDIA_{brand}')}")
    [gpu] = describe_all(settings, driver).gpus
    [facts] = requirement_subjects(NODE, (Accelerator(gpu),)).values()
    assert (gpu.brand, facts.brand) == (brand.lower(), "unknown")


def test_debians_glx_module_is_put_in_xorgs_module_path(tmp_path):
    _, driver = discover(build_node(tmp_path / "node", layout="debian"))
    sources = {file.path: file.source for file in driver.files}
    source = sources["/usr/lib/xorg/modules/extensions/libglxserver_nvidia.so"]
    assert source.endswith(f"/usr/lib/nvidia/current/libglxserver_nvidia.so.{driver.version}")


@pytest.mark.parametrize(
    ("states", "daemon", "expected", "words"),
    [
        ([None, None], None, "fabric.ok", "not needed"),
        (["degraded", None], None, "fabric.ok", "not needed"),
        (["registered", "registered"], None, "fabric.ok", "registered 2 GPUs"),
        (["in-progress", "not-started"], None, "fabric.not-registered", "GPU 1 (it is still waiting)"),
        (["registered", "failed"], None, "fabric.not-registered", "fabric: GPU 1 (Unknown Error)"),
        (["in-progress", "registered"], "nv-fabricmanage", "fabric.not-registered", "GPU 0"),
        (["in-progress", "in-progress"], "bash", "fabric.not-running", "1 NVSwitch chip"),
    ],
)
def test_doctor_asks_each_gpu_about_its_fabric(tmp_path, write, states, daemon, expected, words):
    """With a `daemon`, the node has a switch on its PCI bus, and that one process."""
    node = build_node(tmp_path / "node", "h100-mig", gpu_count=2)
    for index, state in enumerate(states):
        node.set_fabric(index, state)
    if daemon:
        for name, text in {"vendor": "0x10de", "device": "0x22a3", "class": "0x068000"}.items():
            write(f"node/sys/bus/pci/devices/0000:c4:00.0/{name}", text)
        write("node/proc/1/stat", f"1 ({daemon}) S 0" + " 0" * 48)
        (node.root / "proc/1/ns").mkdir()
        (node.root / "proc/1/ns/mnt").symlink_to("mnt:[1]")
    host = read_host(str(node.config))
    _, host.driver = discover(node)
    host.gpus = describe_all(host.settings, host.driver).gpus
    [finding] = checks.check_fabric(host)
    assert finding.id == expected and words in finding.cause
