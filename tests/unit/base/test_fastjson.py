import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_runtime.base import fastjson, limits
from tests.unit.properties import json_values, mutations, seeded

SPEC = b'{"process": {"env": ["A=1", "B=\\u00e9"], "terminal": false}, "n": [1, -2.5e3, null]}'
TOKENS = st.sampled_from([bytes([each]) for each in b'{}[]",:\\ 0e-\xff\0'])


@seeded
@given(json_values, st.booleans(), st.sampled_from([None, 2, "\t"]))
def test_it_agrees_with_the_json_module(value, ensure_ascii, indent):
    assert fastjson.loads(json.dumps(value, ensure_ascii=ensure_ascii, indent=indent).encode()) == value
    assert fastjson.dumps(value) == json.dumps(value, separators=(",", ":")).encode()


@seeded
@given(mutations(SPEC, TOKENS))
def test_damaged_input_is_judged_as_the_json_module_judges_it(data):
    try:
        expected = json.loads(data.decode("utf-8", "surrogateescape"))
    except ValueError:
        with pytest.raises(ValueError):
            fastjson.loads(data)
    else:
        assert fastjson.loads(data) == expected


@pytest.mark.parametrize("data", [b"\xef\xbb\xbf[1]", b"\r\n [1]\r\n"])
def test_a_byte_order_mark_and_white_space_are_skipped(data):
    assert fastjson.loads(data) == [1]


def test_an_unlimited_rlimit_keeps_every_digit():
    assert fastjson.dumps(fastjson.loads(b"[18446744073709551615]")) == b"[18446744073709551615]"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "it is empty"),
        ("{}".encode("utf-16"), "line 1 column 1"),
        (b"[NaN]", "NaN is not a JSON value"),
        (b"[-Infinity]", "Infinity is not a JSON value"),
        (b"{} {}", "Extra data"),
        (b'\n\n{"a": oops}', "line 3 column 7"),
        pytest.param(b"[" * 100 + b"]" * 100, "nested more than", id="deep"),
        pytest.param(b"[" * 100_000, "nested more than", id="deeper-than-the-stack"),
    ],
)
def test_errors_name_the_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        fastjson.loads(data)


def test_nesting_up_to_the_limit_is_read():
    data = b"[" * limits.NESTING + b"1" + b"]" * limits.NESTING
    assert fastjson.dumps(fastjson.loads(data)) == data


def test_infinity_is_never_written():
    with pytest.raises(ValueError, match="Out of range"):
        fastjson.dumps(fastjson.loads(b"[1e999]"))


def test_this_python_needs_no_fallback():
    """If it fails, Python has changed the private `_json`, and every start pays for importing `json`."""
    code = f"import sys; from gpu_runtime.base.fastjson import *; dumps(loads({SPEC})); print(*sys.modules)"
    assert "json" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize("data", [b'{"a" 1}', b'["a', b"oops"])
def test_bad_text_is_a_value_error_before_the_json_module_is_imported(data):
    code = (
        f"from gpu_runtime.base.fastjson import loads\ntry: loads({data})\nexcept ValueError as e: print(e)"
    )
    assert "line 1" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_it_works_without_the_c_accelerator(monkeypatch):
    monkeypatch.setitem(sys.modules, "_json", None)
    assert (
        fastjson.dumps(fastjson.loads(SPEC)) == json.dumps(json.loads(SPEC), separators=(",", ":")).encode()
    )
