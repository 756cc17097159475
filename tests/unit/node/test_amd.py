"""Finding AMD's GPUs and their partitions, and describing them in a CDI spec."""

import shutil

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi.generate import general_devices, make_spec
from gpu_runtime.config.load import load_settings
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.vendors import vendors_of
from gpu_runtime.request.model import AMD
from gpu_runtime.simulator import build_node


@pytest.fixture
def host(tmp_path):
    return load_settings(str(build_node(tmp_path / "node", "mi300x").config))


def test_indices_follow_addresses_and_a_spec_names_partitions_alone_and_together(host):
    node = load_node(host, Scope(vendor=AMD), [])
    assert vendors_of(host) == (AMD,)
    assert [(gpu.bus_id, gpu.minor) for gpu in node.gpus] == [
        ("0000:05:00.0", 136),
        *(("0000:27:00.0", minor) for minor in range(128, 136)),
    ]
    assert node.gpus[1].name == "AMD Instinct MI300X (gfx942, CPX/NPS1 partition)"

    spec = make_spec(node, host, general_devices(node), [], vendor=AMD)
    sizes = {one["name"]: len(one["containerEdits"].get("deviceNodes", ())) for one in spec["devices"]}
    assert (sizes["8"], sizes[node.gpus[0].uuid], sizes[node.gpus[8].uuid], sizes["all"]) == (2, 2, 16, 18)
    assert (spec["kind"], set(spec["containerEdits"])) == ("amd.com/gpu", {"env", "deviceNodes"})


@pytest.mark.parametrize(
    ("gone", "code"),
    [("sys/module/amdgpu", "node.no-driver"), ("sys/class/kfd", "node.no-gpu"), ("sys", "node.no-gpu")],
)
def test_a_host_that_lacks_a_part_says_which(host, gone, code):
    shutil.rmtree(f"{host.host_root}/{gone}")
    with pytest.raises(Refusal) as refusal:
        load_node(host, Scope(vendor=AMD), [])
    assert refusal.value.code == code
