"""AMD_VISIBLE_DEVICES: its grammar, and who may ask by it."""

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.model import RequestInput
from gpu_runtime.request.read import read_requested


def read(value, settings=None, **given):
    return read_requested(RequestInput({"AMD_VISIBLE_DEVICES": value}, **given), settings or Settings(), [])


def keys(requested):
    return [device_id.key for request in requested.others for device_id in request.ids]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("ALL", ["all"]),
        ("1,all", ["all"]),
        ("0-2, 5,\t1\r\n", ["0", "1", "2", "5"]),
        ("3-3", ["3"]),
        ("0X378041E1ADA6015", ["gpu-0378041e1ada6015"]),
        ("378041e1ada6015,GPU-0378041e1ada6015", ["gpu-0378041e1ada6015"]),
        ("123456789", ["gpu-0000000123456789"]),
        ("0:C1:00.0", ["0000:c1:00.0"]),
        ("", []),
        ("none", []),
        ("0,void", []),
    ],
)
def test_the_ways_to_name_gpus(value, expected):
    requested = read(value)
    assert (keys(requested), requested.request, requested.is_empty) == (expected, None, not expected)


@pytest.mark.parametrize(
    "value", ["3-1", "-1", "1-", "0-1-2", "0x", "0x" + "f" * 17, "abc", "any", "0:1", "٣", "amd.com/gpu=0"]
)
def test_anything_else_is_refused(value):
    with pytest.raises(Refusal) as refusal:
        read(value)
    assert refusal.value.code == "request.bad-id"


@pytest.mark.parametrize("value", ["0-999999999999", "0-3000,0-3000"])
def test_ranges_have_a_limit(value):
    with pytest.raises(Refusal) as refusal:
        read(value)
    assert refusal.value.code == "request.too-long"


def test_only_privilege_vouches_for_the_variable_where_the_environment_is_not_trusted():
    strict = Settings(accept_env_when_unprivileged=False, accept_engine_requests=True)
    assert keys(read("0", strict, privileged=True)) == ["0"]
    for requested in (read("0", strict), read("0", strict, has_gpus_flag=True)):
        assert requested.is_empty and requested.was_withheld


def test_a_device_plugins_cdi_names_replace_the_images_variable():
    requested = read("all", annotations={"cdi.k8s.io/plugin": "amd.com/gpu=1"})
    assert (requested.cdi_names, requested.others) == (("amd.com/gpu=1",), ())


def test_each_of_swarms_variables_goes_to_its_vendor():
    env = {"DOCKER_RESOURCE_AMD_GPU": "0xef39dad16afb86ad", "DOCKER_RESOURCE_LAMDA": "1"}
    settings = Settings(swarm_variables=tuple(env))
    requested = read_requested(RequestInput(env | {"AMD_VISIBLE_DEVICES": "all"}), settings, [])
    assert keys(requested) == ["gpu-ef39dad16afb86ad"]
    assert [device_id.key for device_id in requested.request.ids] == ["1"]
