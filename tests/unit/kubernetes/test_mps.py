"""What the plugin's file and a claim's configuration ask of MPS."""

import json

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.claims import ClaimRef, PreparedClaim
from gpu_runtime.kubernetes.common.mps.orders import MpsRoot, Order
from gpu_runtime.kubernetes.device_plugin.config import parse_config
from gpu_runtime.kubernetes.device_plugin.live_config import changed_gpus
from gpu_runtime.kubernetes.device_plugin.mps import keep_orders, orders_for
from gpu_runtime.kubernetes.device_plugin.prefer import Chooser
from gpu_runtime.kubernetes.device_plugin.resources import make_resources
from gpu_runtime.kubernetes.dra.claim_config import orders_of
from gpu_runtime.node.model import Gpu
from gpu_runtime.plan.image import Image, Volume
from gpu_runtime.plan.mps import hides_shared_memory

GPUS = tuple(
    Gpu(
        index,
        index,
        f"GPU-{index}",
        f"0000:0{index}:00.0",
        "A100",
        compute_capability="8.0",
        memory=40960 << 20,
    )
    for index in range(2)
)


def sharing(strategy="mps", **entry):
    entry = {"name": "gpu", "replicas": 3} | entry
    return parse_config(json.dumps({"sharing": {strategy: {"resources": [entry]}}}), {}, [])


def test_each_shared_gpu_is_divided_among_its_replicas_rounding_down():
    orders = orders_for(make_resources(GPUS, sharing(devices=[1]), []))
    assert orders == {"GPU-1": Order("gpu-device-plugin", ("GPU-1",), 0, 33, (13653,))}


@pytest.mark.parametrize(
    ("change", "replicas", "words"),
    [
        ({}, 49, "can have 48"),
        ({"compute_capability": "7.0"}, 17, "can have 16"),
        ({"mig_enabled": True}, 2, "MIG"),
    ],
)
def test_what_mps_cannot_share_is_refused(change, replicas, words):
    with pytest.raises(Refusal, match=words):
        make_resources((GPUS[0]._replace(**change),), sharing(replicas=replicas), [])


def test_a_gpu_that_fails_to_answer_keeps_its_daemon(tmp_path):
    root, orders = MpsRoot(str(tmp_path)), orders_for(make_resources(GPUS, sharing(), []))
    keep_orders(root, orders, GPUS)
    gpus = (GPUS[0], GPUS[1]._replace(uuid="", memory=0, fault="no answer"))
    keep_orders(root, orders_for(make_resources(gpus, sharing(), [])), gpus)
    assert (root.read_orders(), len(list(tmp_path.glob("orders/*")))) == (orders, 2)
    keep_orders(root, {}, gpus)
    assert list(root.read_orders()) == ["GPU-1"]


def test_a_change_from_time_slicing_to_mps_has_to_wait_for_pods():
    assert changed_gpus(GPUS, sharing("timeSlicing"), sharing()) == list(GPUS)


def test_a_containers_replicas_are_on_a_gpu_that_has_enough():
    (devices,) = make_resources(GPUS, sharing(), []).values()
    chooser = Chooser(devices, {}, "distributed", one_gpu=True)
    assert chooser.choose(list(devices)[2:], [], 2) == ["GPU-1::0", "GPU-1::1"]


def claim_orders(*sharings):
    kind = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
    configs = {f"gpu-{index}": kind | {"sharing": each} for index, each in enumerate(sharings)}
    uuids = {name: name.upper() for name in configs}
    return orders_of(PreparedClaim(ClaimRef("default", "claim", "u"), "", "", (), uuids, configs))


def mps(**fields):
    return {"strategy": "MPS", "mpsConfig": fields}


def test_devices_with_equal_settings_have_one_daemon():
    limited = mps(defaultPinnedDeviceMemoryLimit="1G", defaultPerDevicePinnedMemoryLimit={"GPU-3": "1.5Gi"})
    short = {"timeSlicingConfig": {"interval": "Short"}, "mpsConfig": None}
    orders = claim_orders(
        limited, None, short, limited, mps(multiUser=True, defaultActiveThreadPercentage=None)
    )
    assert {name: order[1:] for name, order in orders.items()} == {
        "u.0": (("GPU-0", "GPU-3"), 0, 100, (953, 1536), False),
        "u.2": (("GPU-2",), 1, 100, (), False),
        "u.3": (("GPU-4",), 0, 100, (0,), True),
    }


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"strategy": "mps"}, "one of TimeSlicing, MPS"),
        ({"mpsConfig": {}}, "its strategy is TimeSlicing"),
        ({"strategy": "MPS", "timeSlicingConfig": {}}, "its strategy is MPS"),
        ({"timeSlicingConfig": {"interval": "long"}}, "one of Default, Short"),
        (mps(defaultActiveThreadPercentage=101), "from 0 to 100"),
        (mps(defaultPerDevicePinnedMemoryLimit={"1": "1Gi"}), "not among its 1"),
        (mps(defaultPerDevicePinnedMemoryLimit=["1Gi"]), "defaultPerDevicePinnedMemoryLimit"),
        *(
            (mps(defaultPinnedDeviceMemoryLimit=quantity), "a quantity from 1Mi")
            for quantity in ("1000Ki", "10GB", "-1Gi", "", "1e99999", "-1e99999", "1Gi\nquit", True, [])
        ),
    ],
)
def test_a_mistake_in_a_claim_is_refused(given, words):
    with pytest.raises(Refusal, match=words):
        claim_orders(given)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2}', '{"version": 1, "service": "a", "uuids": ["-r"]}']
)
def test_an_order_that_cannot_be_read_is_told_from_one_that_is_gone(tmp_path, text):
    root = MpsRoot(str(tmp_path))
    root.place("a", Order("test", ("GPU-0",)))
    (tmp_path / "orders/a.json").write_text(text)
    assert "cannot be read" in root.read_orders()["a"]


@pytest.mark.parametrize(
    ("pipe", "shm", "is_hidden"),
    [
        (MpsRoot("/r").pipe_on_host("a"), MpsRoot("/r").shm_on_host("a"), False),
        (MpsRoot("/r").pipe_on_host("a"), "/var/lib/kubelet/pods/1/volumes/shm", True),
        ("/tmp/nvidia-mps", "/var/lib/kubelet/pods/1/volumes/shm", False),
    ],
)
def test_only_a_client_of_our_daemons_is_warned_of_its_own_shared_memory(pipe, shm, is_hidden):
    volumes = {path: Volume(path, "bind", True, source) for path, source in (("/p", pipe), ("/dev/shm", shm))}
    assert hides_shared_memory(Image(volumes=volumes, env={"CUDA_MPS_PIPE_DIRECTORY": "/p"})) == is_hidden
