"""Which GPUs a request names, and that the kernel keeps a container from all the others."""

import errno

import pytest

from tests.harness.inspection import CONTROL_NODES
from tests.harness.probe import PERMITTED
from tests.harness.specs import asking_for


def nodes_of(gpus):
    return CONTROL_NODES | {f"/dev/nvidia{gpu.minor}" for gpu in gpus}


def cap_nodes_of(mig):
    return {f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in mig.cap_minors}


def partitioned_gpu(node):
    return next(gpu for gpu in node.gpus if len(gpu.mig_devices) > 1)


def assert_confined_to(container, granted, node):
    for gpu in node.gpus:
        if gpu == granted:
            assert container.open_device(gpu) in PERMITTED
            assert container.make_and_open_device(node.majors["nvidia"], gpu.minor) in PERMITTED
        else:
            assert container.open_device(gpu) == errno.ENOENT
            assert container.make_and_open_device(node.majors["nvidia"], gpu.minor) == errno.EPERM


@pytest.mark.every_runtime
@pytest.mark.every_cgroup
def test_only_the_granted_gpu_opens_even_after_an_update(node, run_container, cgroup):
    granted = next(gpu for gpu in node.gpus if gpu.index != gpu.minor)
    container = run_container(env=asking_for(str(granted.index)))
    assert_confined_to(container, granted, node)

    # Version 2 may have no controllers to set, but an empty update still replaces the device filter.
    container.update({"cpu": {"shares": 512}} if cgroup == "v1" else {})

    assert_confined_to(container, granted, node)
    for path in CONTROL_NODES:
        assert container.open_device(path) in PERMITTED, path


@pytest.mark.parametrize(
    ("value", "indices"),
    [
        ("all", range(8)),
        ("none", []),
        ("3", [3]),
        ("0,2", [0, 2]),
        ("0, 1,", [0, 1]),
        ("0,0", [0]),
        ("{gpus[5].uuid}", [5]),
        ("{gpus[6].uuid},1,6", [1, 6]),
    ],
)
def test_a_request_gets_exactly_the_gpus_that_it_names(node, run_container, value, indices):
    value = value.format(gpus=node.gpus)
    container = run_container(env=asking_for(value))

    assert container.nvidia_nodes() == nodes_of(node.gpus[index] for index in indices)
    assert container.dlopen("libcuda.so.1").driver_version == node.driver_version
    assert container.sh('printf %s "$NVIDIA_VISIBLE_DEVICES"') == value


@pytest.mark.parametrize("env", [{}, asking_for(""), asking_for("void")], ids=["unset", "empty", "void"])
def test_a_container_that_asks_for_nothing_gets_nothing(node, run_container, env):
    container = run_container(env=env)

    assert container.nvidia_nodes() == set()
    assert container.dlopen("libcuda.so.1") is None
    assert container.make_and_open_device(node.majors["nvidia"], node.gpus[0].minor) == errno.EPERM


def test_the_users_value_beats_the_images(node, run_container):
    container = run_container(env=["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=2"])
    assert container.nvidia_nodes() == nodes_of([node.gpus[2]])


def test_nvidia_smi_lists_only_the_granted_gpus(node, run_container):
    listing = run_container(env=asking_for("1,4")).sh("nvidia-smi -L")
    assert [gpu.index for gpu in node.gpus if gpu.uuid in listing] == [1, 4]


def test_each_node_has_one_rule_and_no_rule_has_a_wildcard(run_container):
    linux = run_container(env=asking_for("0,7")).bundle.spec["linux"]

    allowed = [(rule["type"], rule["major"], rule["minor"]) for rule in linux["resources"]["devices"][1:]]
    assert sorted(allowed) == sorted(
        (node["type"], node["major"], node["minor"]) for node in linux["devices"]
    )
    assert len(allowed) == len(CONTROL_NODES) + 2
    assert linux["resources"]["devices"][0] == {"allow": False, "access": "rwm"}


def test_the_uvm_nodes_have_the_major_that_the_driver_was_given(node, run_container):
    numbers = run_container(env=asking_for("0")).sh("stat -c %t:%T /dev/nvidia-uvm /dev/nvidia-uvm-tools")
    assert numbers.split() == [f"{node.majors['nvidia-uvm']:x}:{minor}" for minor in (0, 1)]


@pytest.mark.node("h100-mig")
@pytest.mark.every_cgroup
@pytest.mark.parametrize("form", ["{gpu.index}:{mig.index}", "{mig.uuid}"])
def test_a_mig_device_gets_its_parent_and_its_own_two_caps(node, run_container, form):
    gpu = partitioned_gpu(node)
    sibling, mig = gpu.mig_devices[:2]
    container = run_container(env=asking_for(form.format(gpu=gpu, mig=mig)))

    assert len(cap_nodes_of(mig)) == 2
    assert container.nvidia_nodes() == nodes_of([gpu]) | cap_nodes_of(mig)
    assert_confined_to(container, gpu, node)
    for path in cap_nodes_of(mig):
        assert container.open_device(path) in PERMITTED
    for minor in sibling.cap_minors:
        assert container.make_and_open_device(node.majors["nvidia-caps"], minor) == errno.EPERM


@pytest.mark.node("h100-mig")
def test_whole_gpus_and_mig_devices_can_be_mixed(node, run_container):
    whole = next(gpu for gpu in node.gpus if not gpu.mig_devices)
    parent = partitioned_gpu(node)
    container = run_container(env=asking_for(f"{whole.index},{parent.index}:0"))

    assert container.nvidia_nodes() == nodes_of([whole, parent]) | cap_nodes_of(parent.mig_devices[0])
