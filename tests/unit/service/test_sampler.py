"""How often a costly sample is taken, and what is given while one is late."""

import itertools
import queue
import time

import pytest
from structlog.testing import capture_logs

from gpu_runtime.service.sampler import Sampler


def ask(sampler, patience=60):
    sampler.begin()
    return sampler.result(time.monotonic() + patience)


@pytest.mark.parametrize(("pause", "expected"), [(0, [1, 2, 3]), (3600, [1, 1, 1])])
def test_those_who_ask_within_the_pause_share_a_sample(pause, expected):
    sampler = Sampler(itertools.count(1).__next__, pause=pause, lifetime=3600)
    assert [ask(sampler) for _ in expected] == expected


@pytest.mark.parametrize(("lifetime", "meanwhile"), [(3600, "first"), (0, None)])
def test_a_sample_that_hangs_is_not_joined_by_another(lifetime, meanwhile):
    answers, calls = queue.Queue(), []
    sampler = Sampler(lambda: calls.append(1) or answers.get(), pause=0, lifetime=lifetime)
    answers.put("first")
    ask(sampler)
    assert [ask(sampler, 0) for _ in range(3)] == [meanwhile] * 3
    answers.put("second")
    sampler.result(time.monotonic() + 60)
    assert len(calls) == 2


def test_a_fresh_sample_is_never_an_older_one_and_still_waits_out_the_pause():
    eager = Sampler(itertools.count(1).__next__, pause=0.01, lifetime=3600)
    resting = Sampler(itertools.count(1).__next__, pause=3600, lifetime=3600)
    assert [eager.fresh(time.monotonic() + 60) for _ in range(3)] == [1, 2, 3]
    assert [resting.fresh(time.monotonic() + patience) for patience in (60, 0.01)] == [1, None]


def test_an_error_costs_one_warning_and_no_more():
    sampler = Sampler(lambda: 1 // 0, pause=0, lifetime=3600)
    with capture_logs() as log:
        assert [ask(sampler), ask(sampler)] == [None, None]
    assert [line["message"].partition(":")[0] for line in log] == [
        "a sample for the metrics or for `ps` is missing"
    ]
