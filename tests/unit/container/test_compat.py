"""Which hosts get an image's compat libcuda, by the note in that library."""

import pytest

from gpu_runtime.container.compat import find_compat_library
from gpu_runtime.linux.confined import Root
from gpu_runtime.plan.loader import compat_wins
from tests.harness.image_kinds import add_compat_library

BRANCHES = [525, 535, 545, 550, 555, 560, 565, 570, 575, 580]
# What `readelf -p .note.cuda.fwd_compatibility` prints for NVIDIA's libcuda.so.575.57.08.
NOTE = '{"format":1,"CUDA version":"12.9","driver":[535,550,560,565,570,575],"device":[1,2,7,8,9,10,11,12,13,14]}'


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        pytest.param(NOTE, [535, 550, 560, 565, 570, 575], id="real"),
        pytest.param('{"Driver":[550]}', [550], id="another case"),
        pytest.param('{"format":2}', [], id="no list"),
        pytest.param("[550]", BRANCHES[:-2], id="not a note of that kind"),
        pytest.param(None, BRANCHES[:-2], id="no note"),
    ],
)
def test_the_note_decides_which_branches_get_the_compat_library(tmp_path, note, expected):
    add_compat_library(tmp_path, "575.57.08", body=note)
    with Root(str(tmp_path)) as root:
        compat = find_compat_library(root)
    assert [n for n in BRANCHES if compat_wins(compat, f"{n}.51.03", on_consumer_gpu=False)] == expected
