"""Requests as real images and charts spell them."""

import pytest

from gpu_runtime.config.settings import Settings
from gpu_runtime.plan.select import select_accelerators
from gpu_runtime.request.model import RequestInput
from gpu_runtime.request.read import read_requested
from gpu_runtime.request.sources import MOUNT_DIR
from tests.unit.plan.nodes import NODE

ALL = {"NVIDIA_VISIBLE_DEVICES": "all"}


def read(env, mounted=(), **settings):
    mounts, warnings = tuple(("/dev/null", f"{MOUNT_DIR}/{name}") for name in mounted), []
    given = RequestInput(env, mounts, privileged=True)
    return read_requested(given, Settings(**settings), warnings), warnings


@pytest.mark.parametrize("image", [ALL, {"CUDA_VERSION": "9.0"}])
@pytest.mark.parametrize("value", ["void", " VOID"])
def test_void_capabilities_are_as_if_unset(image, value):
    assert read(image | {"NVIDIA_DRIVER_CAPABILITIES": value}) == read(image)


@pytest.mark.parametrize("version", ["v11.6", "11.6-rc1", "v11.6.2+build.5"])
def test_an_old_images_version_may_be_any_semantic_version(version):
    requested, _ = read({"CUDA_VERSION": version})
    assert requested.request.requirements == (("CUDA_VERSION", "cuda>=11.6"),)


def test_a_term_that_is_ignored_is_named():
    _, [warning] = read(ALL | {"NVIDIA_REQUIRE_CUDA": "cuda>=9 brand=tesla,cudaa>=13"})
    assert "'cudaa>=13' of NVIDIA_REQUIRE_CUDA is ignored" in warning


@pytest.mark.parametrize(
    ("mounted", "ids", "names"),
    [
        (["0", "cdi/nvidia.com/gpu=all", "1"], ["all"], ()),
        (["0", "cdi/nvidia.com/gpu/1:0", "cdi/nvidia.com/gpu=none"], ["0", "1:0"], ()),
        (["0", "cdi/example.com/card=a"], ["0"], ("example.com/card=a",)),
        (["0", "cdi/nvidia.com/gpu=gpu1"], ["0"], ("nvidia.com/gpu=gpu1",)),
    ],
)
def test_ids_and_cdi_names_can_be_mixed(mounted, ids, names):
    requested, _ = read({}, mounted, accept_volume_mounts=True)
    assert ([device_id.key for device_id in requested.request.ids], requested.cdi_names) == (ids, names)


@pytest.mark.parametrize(
    ("name", "value", "configured", "is_named"),
    [
        ("DOCKER_RESOURCE_NVIDIA-GPU", "GPU-aa", ("DOCKER_RESOURCE_GPU",), True),
        ("DOCKER_RESOURCE_CARD", "GPU-aa", (), True),
        ("DOCKER_RESOURCE_NVIDIA-GPU", "GPU-aa", ("DOCKER_RESOURCE_NVIDIA-GPU",), False),
        ("DOCKER_RESOURCE_SSD", "sda", (), False),
    ],
)
def test_a_swarm_variable_that_is_not_configured_is_named(name, value, configured, is_named):
    _, warnings = read(ALL | {name: value}, swarm_variables=configured)
    assert [name in warning and "requests.swarm-variables" in warning for warning in warnings] == [
        True
    ] * is_named


@pytest.mark.parametrize(
    ("devices", "more", "is_warned"),
    [
        ("1", {}, True),
        ("0,1", {}, True),
        ("1,1:0", {}, False),
        ("all", {}, False),
        ("1", {"NVIDIA_MIG_CONFIG_DEVICES": "all"}, False),
    ],
)
def test_a_gpu_in_mig_mode_with_no_mig_device_is_warned_of(devices, more, is_warned):
    requested, warnings = read({"NVIDIA_VISIBLE_DEVICES": devices} | more)
    select_accelerators(requested.request, NODE, warnings)
    expected = (
        "GPU 1 is in MIG mode, so CUDA cannot use it as a whole. Ask for one of 1:0 (3g.40gb), 1:1 (1g.10gb)."
    )
    assert warnings == [expected] * is_warned
