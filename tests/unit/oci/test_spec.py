import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.oci.spec import read_request_input


def test_the_last_value_of_a_variable_wins():
    assert read_request_input({"process": {"env": ["A=all", "BARE", "A=0", "B=x=y"]}}).env == {
        "A": "0",
        "B": "x=y",
    }


@pytest.mark.parametrize(
    ("capabilities", "privileged"),
    [
        (None, False),
        ({"bounding": ["CAP_SYS_ADMIN"]}, True),
        ({"bounding": ["CAP_MKNOD"], "effective": ["CAP_SYS_ADMIN"]}, False),
        (["CAP_SYS_ADMIN"], True),
    ],
)
def test_privileged_means_sys_admin_in_the_bounding_set(capabilities, privileged):
    assert read_request_input({"process": {"capabilities": capabilities}}).privileged is privileged


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"process": []}, "process must be an object"),
        ({"process": {"env": "A=1"}}, "process.env must be a list"),
        ({"process": {"env": [1]}}, "each item of process.env must be a string"),
        ({"mounts": [{"source": 1}]}, "a mount's source must be a string"),
    ],
)
def test_a_field_of_the_wrong_type_is_named(spec, cause):
    with pytest.raises(Refusal, match=cause):
        read_request_input(spec)
