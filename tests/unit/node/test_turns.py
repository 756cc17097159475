"""Waiting for a turn to ask NVML."""

from contextlib import ExitStack

import pytest

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.node.nvml.turns import child_slot


def test_a_turn_that_never_comes_is_a_refusal(settings):
    settings = settings._replace(nvml_timeout=0.001)
    with ExitStack() as stack:
        for _ in range(limits.NVML_CHILDREN):
            stack.enter_context(child_slot(settings))
        with pytest.raises(Refusal) as raised:
            stack.enter_context(child_slot(settings))
    assert raised.value.code == "node.nvml-busy"

    with child_slot(settings):
        pass
