import pytest
from voluptuous import Required

from gpu_runtime.config.validation import boolean, check, integer, list_of, matching, name, one_of, table

SHARE = table({Required("name"): name, "replicas": integer(2), "rename": boolean, "mode": one_of("a", "b")})
FILE = table({"shares": list_of(SHARE, most=2), "id": matching("[0-9]+", "digits")})


def test_a_valid_value_comes_back():
    value = {"shares": [{"name": "gpu", "replicas": 2, "rename": False}], "id": "7"}
    assert check(value, FILE) == value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1], "it must be a section of keys and values, but it is '[1]'"),
        ({"id": "7\n"}, "id must be digits, but it is the text '7\\n'"),
        ({"share": []}, "there is no key 'share' (did you mean shares?)"),
        ({"zzz": 1}, "there is no key 'zzz'"),
        ({"shares": None}, "shares must be a list of at most 2 items, but it is empty"),
        ({"shares": [{}]}, "shares[0].name is missing or empty"),
        ({"shares": [{"rename": 1}]}, "shares[0].rename must be true or false, but it is the number 1"),
        ({"shares": [{"mode": []}]}, "shares[0].mode must be one of a, b, but it is empty"),
        (
            {"shares": [{"replicas": True}]},
            "shares[0].replicas must be a whole number, 2 or more, but it is true",
        ),
    ],
)
def test_a_fault_names_the_path_what_is_wanted_and_what_is_there(value, message):
    with pytest.raises(ValueError) as caught:
        check(value, FILE)
    assert str(caught.value) == message


def test_a_path_starts_where_the_value_was_found():
    with pytest.raises(ValueError, match=r"^sharing\.id must be"):
        check({"id": 7}, FILE, "sharing")


def test_unknown_keys_can_be_let_through():
    assert check({"a": True, "b": 1}, table({"a": boolean}, allow_unknown=True)) == {"a": True, "b": 1}
