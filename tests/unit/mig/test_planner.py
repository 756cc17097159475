"""The planner, against a list of every arrangement that an A100 can have."""

from collections import Counter
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_runtime.node.mig.model import Placement, Step, step_to_fill
from gpu_runtime.node.mig.planner import kinds_of, plan_steps
from tests.unit.mig.gpus import EMPTY, PROFILES, after
from tests.unit.properties import seeded

KINDS = kinds_of(EMPTY)


def plan(gpu, names, busy=()):
    return plan_steps(gpu, Counter(KINDS[name] for name in names), busy)


def having(*placed):
    placements = [Placement(PROFILES[name], start) for name, start in placed]
    return after(
        EMPTY,
        [step for one in placements for step in (Step("create", one), step_to_fill(one, one.profile.slices))],
    )


@cache
def arrangements():
    """By their sorted names. It goes along the memory slices, where the planner goes through the devices."""

    def onwards(start):
        if start == 8:
            return [()]
        here = [profile for profile in PROFILES.values() if start in profile.starts]
        return onwards(start + 1) + [
            ((one.name, start), *rest) for one in here for rest in onwards(start + one.size)
        ]

    by_names = {}
    for arrangement in onwards(0):
        names = tuple(sorted(name for name, _ in arrangement))
        if names.count("1g.5gb+me") <= 1:
            by_names.setdefault(names, []).append(set(arrangement))
    return by_names


def placed(gpu):
    return {(one.placement.profile.name, one.placement.start) for one in gpu.instances}


@seeded
@given(st.data())
def test_a_layout_is_refused_only_if_nothing_fits_and_keeps_all_that_can_stay(data):
    possible = st.sampled_from(sorted(arrangements()))
    gpu = having(*sorted(data.draw(st.sampled_from(arrangements()[data.draw(possible)]))))
    for names in data.draw(
        st.lists(possible | st.lists(st.sampled_from(list(PROFILES)), max_size=8), max_size=4)
    ):
        steps, ways = plan(gpu, names), arrangements().get(tuple(sorted(names)))
        assert (steps is None) == (ways is None)
        if steps is not None:
            before, gpu = gpu, after(gpu, steps)
            assert gpu.devices == Counter(names)
            assert len(set(before.instances) & set(gpu.instances)) == max(
                len(placed(before) & way) for way in ways
            )


@seeded
@given(st.lists(st.lists(st.sampled_from(sorted(KINDS)), max_size=4), max_size=4))
def test_whether_compute_instances_fit_does_not_depend_on_what_was_there(layouts):
    gpu = EMPTY
    for names in layouts:
        steps = plan(gpu, names)
        assert (steps is None) == (plan(EMPTY, names) is None)
        if steps is not None:
            gpu = after(gpu, steps)
            assert gpu.devices == Counter(names)
            assert plan(gpu, names) == []


@pytest.mark.parametrize(
    ("names", "instances"),
    [(["1c.3g.20gb"] * 3, 1), (["1c.3g.20gb"] * 6, 2), (["2c.3g.20gb"] * 2, 2), (["2c.3g.20gb"] * 3, None)],
)
def test_compute_instances_share_a_gpu_instance(names, instances):
    steps = plan(EMPTY, names)
    assert (steps and len(after(EMPTY, steps).instances)) == instances


def test_a_busy_device_is_kept_before_two_idle_ones():
    gpu = having(("1g.5gb", 0), ("1g.5gb", 1), ("1g.5gb", 6))
    names = ["3g.20gb", "1g.5gb", "1g.5gb"]
    assert ("3g.20gb", 4) in placed(after(gpu, plan(gpu, names)))
    assert gpu.instances[2] in after(gpu, plan(gpu, names, busy=[gpu.instances[2].compute[0].uuid])).instances
