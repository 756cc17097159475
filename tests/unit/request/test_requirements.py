import operator
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.model import Requirement
from gpu_runtime.request.requirements import (
    Facts,
    check_requirement,
    read_requirements,
    satisfying_alternative,
)
from tests.unit.properties import seeded

A100 = Facts(cuda="12.10", driver="535.104.05", arch="8.0", brand="Tesla")


def holds(expression, facts=A100):
    return satisfying_alternative(Requirement("NVIDIA_REQUIRE_X", expression), facts) is not None


def refusal(expression, facts=A100):
    try:
        return check_requirement(Requirement("NVIDIA_REQUIRE_X", expression), facts, "GPU 0")
    except Refusal as error:
        return str(error)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("", True),
        ("cuda>12.9", True),
        ("CUDA>=12.10.0", True),
        ("driver=535", False),
        ("driver<=535", False),
        ("driver<536", True),
        ("driver=535.104.5", True),
        ("arch=8", True),
        ("brand=TESLA", True),
        ("brand!=tesla", False),
        ("cuda>=13 brand=tesla", True),
        ("cuda>=13,brand=tesla", False),
        ("arch=8 cuda>=13,brand=geforce", True),
        ("cuda>=12 future=1", True),
        ("cuda>=13,future=1", False),
        ("future=1 cuda>=9", True),
        ("future=1 cuda>=13", False),
        ("future=1,cuda>=9", True),
        ("future=45", True),
    ],
)
def test_expressions(expression, expected):
    assert holds(expression) is expected


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        *[(term, "a number is missing") for term in ("cuda>=", "cuda>=.0", "driver>=535.", "cuda>=.")],
        ("brand=", "a name is missing"),
        *[(term, "must be followed by") for term in ("cuda", "memory", "cuda==12", "cuda=>12", "cuda!12")],
        ("cuda>=12.x", "only digits and dots"),
        ("brand>tesla", "only be compared with = or !="),
    ],
)
def test_a_malformed_term_is_quoted_with_its_fault(term, cause):
    assert re.match(f"NVIDIA_REQUIRE_X has the term '{term}', but .*{cause}", refusal(term))


def test_a_refusal_shows_the_nearest_alternative_the_node_and_the_way_out():
    message = refusal("brand=geforce,driver>=535 brand=tesla,driver<471 brand=tesla,driver>=550")
    assert "the nearest is 'brand=tesla,driver>=550' (failing: 'driver>=550')" in message
    assert "GPU 0 has cuda 12.10, driver 535.104.05, arch 8.0, brand Tesla" in message
    assert "NVIDIA_DISABLE_REQUIRE=1" in message


@pytest.mark.parametrize(
    ("env", "expressions"),
    [
        ({"NVIDIA_REQUIRE_CUDA": "a", "NVIDIA_REQUIRE_OTHER": "b", "REQUIRE": "c"}, ["a", "b"]),
        ({"NVIDIA_REQUIRE_JETPACK": "a", "NVIDIA_REQUIRE_JETPACK_HOST_MOUNTS": "b"}, []),
        ({"CUDA_VERSION": "8.0.61"}, ["cuda>=8.0"]),
        ({"CUDA_VERSION": "9", "NVIDIA_REQUIRE_CUDA": ""}, ["cuda>=9.0"]),
        ({"CUDA_VERSION": "9.0", "NVIDIA_REQUIRE_CUDA": "a"}, ["a"]),
        *[({"NVIDIA_REQUIRE_X": "a", "NVIDIA_DISABLE_REQUIRE": on}, []) for on in ("1", "t", "true", "TRUE")],
        *[({"NVIDIA_REQUIRE_X": "a", "NVIDIA_DISABLE_REQUIRE": off}, ["a"]) for off in ("", "0", "yes")],
    ],
)
def test_which_variables_count(env, expressions):
    assert [each.expression for each in read_requirements(env, Settings(), [])] == expressions
    assert read_requirements(env, Settings(check_requirements=False), []) == ()


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"CUDA_VERSION": "latest"}, "CUDA_VERSION is 'latest', which is no version"),
        ({"NVIDIA_REQUIRE_X": "x" * limits.REQUIREMENT_BYTES}, "which is the limit"),
    ],
)
def test_unusable_variables_are_refused(env, cause):
    with pytest.raises(Refusal, match=cause):
        read_requirements(env, Settings(), [])


COMPARE = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# Few values, so that ties are common; 9 and 10 sort the other way as text.
versions = st.lists(st.sampled_from(["0", "9", "09", "10"]), min_size=1, max_size=3).map(".".join)
brands = st.sampled_from(["tesla", "Tesla", "geforce", "GeForceRTX"])
terms = st.tuples(st.sampled_from(["cuda", "Driver", "arch"]), st.sampled_from(list(COMPARE)), versions) | (
    st.tuples(st.just("brand"), st.sampled_from(["=", "!="]), brands)
)
nodes = st.tuples(versions, versions) | st.tuples(versions, versions, versions, brands)


def magnitude(version):
    return sum(int(part) * 100 ** (2 - place) for place, part in enumerate(version.split(".")))


def model(key, sign, value, node):
    have = dict(zip(["cuda", "driver", "arch", "brand"], node, strict=False)).get(key.lower())
    measure = str.casefold if key == "brand" else magnitude
    return have is None or COMPARE[sign](measure(have), measure(value))


@seeded
@given(st.lists(st.lists(terms, min_size=1, max_size=3), min_size=1, max_size=3), nodes)
def test_the_evaluator_agrees_with_a_model(alternatives, node):
    facts = Facts(*node)
    for term in (term for each in alternatives for term in each):
        assert holds("".join(term), facts) == model(*term, node)
    expression = " ".join(",".join(map("".join, each)) for each in alternatives)
    expected = any(all(model(*term, node) for term in each) for each in alternatives)
    assert holds(expression, facts) == (refusal(expression, facts) is None) == expected


@seeded
@given(st.lists(st.sampled_from(["cuda", "brand", "13", "cuda>13", *"=<>!., "]) | st.text(max_size=2)))
def test_any_text_holds_or_is_refused_in_one_printable_line(parts):
    message = refusal("".join(parts))
    assert holds("".join(parts)) if message is None else message.isascii() and message.isprintable()
