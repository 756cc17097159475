"""Specs that others wrote: their scalars, and numbers that they have outlived."""

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi.numbers import with_true_numbers
from gpu_runtime.cdi.read import read_spec
from gpu_runtime.plan.edits import Edits, NodeEdit

SPEC = """\
cdiVersion: 0.6.0
kind: example.com/card
annotations: {{example.com/allowed: {0}, 7: x}}
devices:
  - name: a
    containerEdits:
      hooks: [{{hookName: prestart, path: /bin/hook, args: [hook, {0}]}}]
"""


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("true", "true"),
        ("off", "false"),
        ("0x10", "16"),
        ("1.10", "1.1"),
        ("100.0", "100"),
        ("3.14159265358", "3.1415927"),
        ("2500000.0", "2.5e+06"),
        ("2024-01-31", "2024-01-31"),
        ("=", "="),
        ("null", ""),
    ],
)
def test_any_scalar_is_a_string_as_it_is_for_the_engines(tmp_path, written, read):
    (tmp_path / "spec.yaml").write_text(SPEC.format(written))

    spec = read_spec(str(tmp_path / "spec.yaml"))

    assert spec["annotations"] == {"example.com/allowed": read, "7": "x"}
    assert spec["devices"][0]["containerEdits"]["hooks"][0]["args"] == ["hook", read]


@pytest.fixture
def correct(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/devices").write_text("Character devices:\n195 nvidia\n507 nvidia-uvm\n511 vfio\n")

    def correct(path, major):
        warnings = []
        edits = with_true_numbers(
            Edits(nodes=(NodeEdit(path, path, "c", major, 3),)), str(tmp_path), warnings
        )
        return edits.nodes[0].major, ["out of date" in warning for warning in warnings]

    return correct


@pytest.mark.parametrize(
    ("path", "major", "expected"),
    [
        ("/dev/nvidia-uvm", 507, (507, [])),
        ("/dev/nvidia-uvm-tools", 510, (507, [True])),
        ("/dev/nvidia-caps/nvidia-cap3", 510, (510, [True])),
        ("/dev/null", 1, (1, [])),
        ("/dev/null", 240, (240, [True])),
    ],
)
def test_an_outdated_number_is_corrected_or_named(correct, path, major, expected):
    assert correct(path, major) == expected


def test_a_number_that_another_driver_has_taken_is_refused(correct):
    with pytest.raises(Refusal, match="now belong to vfio"):
        correct("/dev/nvidia-caps/nvidia-cap3", 511)
