"""`any` and GPU_RUNTIME_MATCH, as text."""

import pytest

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.match import Traits, parse_match
from gpu_runtime.request.model import RequestInput
from gpu_runtime.request.read import read_requested

GIB = 1024**3
DEVICES = {
    "rtx": Traits(8 * GIB, "NVIDIA GeForce RTX 3050", "8.6"),
    "a100": Traits(80 * GIB, "NVIDIA A100-SXM4-80GB", "8.0"),
    "b200": Traits(179 * GIB, "NVIDIA B200", "10.0"),
    "slice": Traits(9984 * 1024**2, "NVIDIA H100 80GB HBM3", "9.0", "1g.10gb"),
    "gfx": Traits(20 * GIB, "NVIDIA H100 80GB HBM3", "9.0", "1g.20gb+gfx"),
}


def request_for(devices):
    return read_requested(RequestInput({"NVIDIA_VISIBLE_DEVICES": devices}), Settings(), []).request


@pytest.mark.parametrize(
    ("devices", "count"),
    [("any", 1), ("ANY", 1), (" any:3 ", 3), ("any,any", 2), ("any:2,any,", 3), ("0", 0), ("any,all", 0)],
)
def test_any_asks_for_a_count(devices, count):
    assert request_for(devices).count == count


@pytest.mark.parametrize(
    "devices",
    [
        "any:0",
        "any:",
        "any:-1",
        "any:two",
        "any:1:2",
        "any:²",
        "any,0",
        "any=2",
        "any:4097",
        "any:" + "9" * 5000,
    ],
)
def test_any_with_anything_but_a_count_is_refused(devices):
    with pytest.raises(Refusal) as refusal:
        request_for(devices)
    assert refusal.value.code == "request.bad-any"


@pytest.mark.parametrize(
    ("expression", "matched"),
    [
        ("", "rtx a100 b200"),
        (" \t\r\n", "rtx a100 b200"),
        ("memory>=40GiB", "a100 b200"),
        ("memory>=80Gi,memory<100GB", "a100"),
        ("MEMORY<8.5gib\r", "rtx"),
        ("memory=8192MiB", "rtx"),
        ("name=*a100*", "a100"),
        ("name=A100", ""),
        ("name=NVIDIA*RTX*50", "rtx"),
        ("name=*00*00", ""),
        ("name!=*GeForce*", "a100 b200"),
        ("arch>=8.6", "rtx b200"),
        ("arch=8", "a100"),
        ("name=*B200 arch=8.6,", "rtx b200"),
        ("profile=1g.10gb", "slice"),
        ("profile=*,memory>10GiB", "gfx"),
        ("profile=1g.20gb+gfx name=*RTX*", "rtx gfx"),
    ],
)
def test_a_match_picks_out_devices(expression, matched):
    match = parse_match(expression)
    assert [name for name, traits in DEVICES.items() if match.matches(traits)] == matched.split()


@pytest.mark.parametrize(
    ("expression", "hint"),
    [
        ("memory>=40", "a number and MiB"),
        ("memory>=GiB", "a number and MiB"),
        ("memory>=1.2.3GiB", "a number and MiB"),
        ("memory >= 40GiB", "then one of"),
        ("memory==40GiB", "then one of"),
        ("mem>=40GiB", "a term is memory"),
        ("name=NVIDIA A100", "with * for a space"),
        ("name>A100", "only be compared with = or !="),
        ("arch=ampere", "a compute capability"),
        ("memory>=40GiB, arch>=8", "a space beside a comma"),
        ("memory>=40GiB ,arch>=8", "a space beside a comma"),
        ("name=" + "*" * limits.MATCH_CHARACTERS, "the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_refused_with_a_hint(expression, hint):
    with pytest.raises(Refusal) as refusal:
        parse_match(expression)
    assert hint in str(refusal.value)
