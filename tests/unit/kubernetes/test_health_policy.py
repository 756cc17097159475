"""The variables of NVIDIA's plugin that say which XIDs are faults."""

import pytest

from gpu_runtime.node.health.policy import read_policy


@pytest.mark.parametrize(
    ("disabled", "enabled", "counted"),
    [
        ("", "", [48, 79]),
        (" 48 ,nonsense", "", [79]),
        ("XIDS", "", []),
        ("all", "13, 79", [13, 79]),
        ("48", "all", [13, 48, 79]),
    ],
)
def test_nvidias_variables_choose_the_xids(disabled, enabled, counted):
    policy = read_policy({"DP_DISABLE_HEALTHCHECKS": disabled, "DP_ENABLE_HEALTHCHECKS": enabled}, 1, 1)
    assert [xid for xid in (13, 48, 79) if policy.counts(xid)] == counted
    assert not policy.is_off
