"""Which of the free GPUs `any` takes."""

import pytest

from gpu_runtime.node.model import Accelerator, Gpu
from gpu_runtime.plan.choose import choose

GIB = 1024**3


def chosen(sizes, count, links=None, earlier=()):
    """Chooses among GPUs with these sizes in GiB. A GPU's UUID is its index, and `links` has pairs of those."""
    free = [
        Accelerator(Gpu(index, index, str(index), f"0000:0{index}:00.0", "GPU", memory=int(size * GIB)), None)
        for index, size in enumerate(sizes)
    ]
    scores = {frozenset(pair): score for pair, score in (links or {}).items()}
    return "".join(one.uuid for one in choose(free, count, scores, earlier))


@pytest.mark.parametrize(
    ("sizes", "count", "links", "earlier", "expected"),
    [
        pytest.param([80, 8, 24], 1, None, "", "1", id="the smallest"),
        pytest.param([80, 8, 24], 2, {"01": 400}, "", "12", id="size before links"),
        pytest.param([80, 80, 80, 80], 2, {"01": 200, "13": 400}, "", "13", id="the best pair"),
        pytest.param([80, 79.99, 80], 2, {"02": 400}, "", "02", id="a few MiB do not count"),
        pytest.param([80, 80, 8], 2, {"12": 400}, "", "12", id="the best partner of a smaller one"),
        pytest.param([80, 80, 80], 1, {"01": 400}, "", "2", id="one alone leaves a pair whole"),
        pytest.param([8, 80], 1, None, "1", "1", id="the one from before a restart"),
        pytest.param([80, 80, 80], 2, {"01": 400, "12": 200}, "29", "12", id="as much of that as is free"),
        pytest.param([8, 80, 24], 3, None, "", "012", id="all"),
    ],
)
def test_the_choice(sizes, count, links, earlier, expected):
    assert chosen(sizes, count, links, list(earlier)) == expected
