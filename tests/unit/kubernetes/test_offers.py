"""The pure parts: which devices make up a resource, and which of them are preferred."""

import itertools
import random

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.selection import Selection
from gpu_runtime.kubernetes.device_plugin.config import Config, Share
from gpu_runtime.kubernetes.device_plugin.prefer import Chooser
from gpu_runtime.kubernetes.device_plugin.resources import GPU, make_resources
from gpu_runtime.node.model import Gpu, MigDevice


def gpu(index, *profiles, **fields):
    migs = tuple(MigDevice(n, f"MIG-{index}-{n}", profile, n, 0, 0) for n, profile in enumerate(profiles))
    fields = {"mig_enabled": bool(migs), "mig_devices": migs, "numa_node": index // 4} | fields
    return Gpu(index, index, f"GPU-{index}", f"0000:{index:02x}:00.0", "A100", **fields)


def offered(gpus, **config):
    return {
        name: list(devices) for name, devices in make_resources(tuple(gpus), Config(**config), []).items()
    }


def chooser(count, links=None, replicas=0, policy="distributed"):
    config = Config(shares=(Share(GPU, GPU, replicas, None),) if replicas else ())
    devices = make_resources(tuple(map(gpu, range(count))), config, [])[GPU]
    return Chooser(devices, links or {}, policy), list(devices)


@pytest.mark.parametrize(
    ("gpus", "config", "words"),
    [
        ([gpu(0, "1g.5gb"), gpu(1, mig_enabled=True)], {"mig_strategy": "single"}, "GPU 1 has none"),
        ([gpu(0, "1g.5gb", "2g.10gb")], {"mig_strategy": "single"}, "one MIG profile"),
        ([gpu(0)], {"shares": (Share(GPU, GPU, 10**9, None),)}, "Lower replicas"),
        ([gpu(0)], {"shares": (Share(GPU, GPU, 2, ("0",)),) * 2}, "cover device 0"),
    ],
)
def test_what_cannot_be_offered_is_refused(gpus, config, words):
    with pytest.raises(Refusal, match=words):
        offered(gpus, **config)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, ["GPU 0 has MIG on, but migStrategy none offers it whole"]),
        ({"mig_strategy": "mixed"}, ["two of nvidia.com/mig-1g.5gb, nvidia.com/mig-2g.10gb gets only one"]),
        ({"mig_strategy": "mixed", "list_strategies": ("volume-mounts",)}, []),
    ],
)
def test_an_offer_that_would_disappoint_a_pod_draws_a_warning(config, words):
    warnings = []
    make_resources((gpu(0, "1g.5gb", "2g.10gb"),), Config(**config), warnings)
    assert all(part in warning for part, warning in zip(words, warnings, strict=True))


def test_a_failed_gpu_does_not_break_the_single_strategy():
    assert offered([gpu(0, "1g.5gb"), gpu(1, fault="lost")], mig_strategy="single") == {GPU: ["MIG-0-0"]}


def test_a_withheld_instance_is_not_offered_as_part_of_its_gpu():
    assert offered([gpu(0, "1g.5gb", "1g.5gb"), gpu(1)], selection=Selection(exclude=("0:1",))) == {
        GPU: ["GPU-1"]
    }


def test_each_entry_shares_what_the_earlier_ones_left():
    shares = Share(GPU, "a", 2, ("1",)), Share(GPU, "b", 2, 1)
    assert offered(map(gpu, range(3)), shares=shares) == {
        "a": ["GPU-1::0", "GPU-1::1"],
        "b": ["GPU-0::0", "GPU-0::1"],
        GPU: ["GPU-2"],
    }


@pytest.mark.parametrize(("count", "sizes"), [(8, range(1, 9)), (32, [2])])
def test_the_preferred_set_is_the_best_connected(count, sizes):
    dice = random.Random(1)
    pairs = itertools.combinations([f"GPU-{index}" for index in range(count)], 2)
    links = {frozenset(pair): dice.randrange(1000) for pair in pairs}
    choice, ids = chooser(count, links)

    def total(chosen):
        return sum(links[frozenset(pair)] for pair in itertools.combinations(chosen, 2))

    for size, required in itertools.product(sizes, ([], ids[5:6])):
        sets = [each for each in itertools.combinations(ids, size) if set(required) <= set(each)]
        assert total(choice.choose(ids, required, size)) == max(map(total, sets))


def test_without_links_numa_neighbours_stay_together():
    choice, ids = chooser(64)
    assert choice.choose(ids[1:], [], 4) == ids[4:8]
    assert choice.choose(ids[3:], [], 1) == ids[3:4]


@pytest.mark.parametrize(
    ("policy", "size", "expected"),
    [
        ("distributed", 1, ["GPU-1::0"]),
        ("distributed", 2, ["GPU-1::0", "GPU-0::2"]),
        ("packed", 2, ["GPU-0::2", "GPU-0::3"]),
    ],
)
def test_replicas_are_spread_or_packed(policy, size, expected):
    choice, ids = chooser(2, replicas=4, policy=policy)
    assert choice.choose(ids[2:], [], size) == expected


@pytest.mark.parametrize(
    ("available", "required", "size", "expected"),
    [
        (["gone", "GPU-1"], [], 2, ["GPU-1", "gone"]),
        (["GPU-0", "GPU-1"], ["gone"], 2, ["gone", "GPU-0"]),
        (["GPU-1", "GPU-1"], [], 5, ["GPU-1"]),
        ([], [], -1, []),
    ],
)
def test_an_odd_request_still_gets_an_answer(available, required, size, expected):
    assert chooser(2)[0].choose(available, required, size) == expected
