"""When an installer that is told to stop uninstalls its node."""

import pytest

from gpu_runtime.node_installer.departure import is_leaving
from gpu_runtime.node_installer.marks import DETECTED

DEPLOY = "nvidia.com/gpu-runtime.deploy"
_REQUIREMENTS = [
    {"key": DEPLOY, "operator": "NotIn", "values": ["false"]},
    {"key": DETECTED, "operator": "In", "values": ["true"]},
]
_AFFINITY = {
    "requiredDuringSchedulingIgnoredDuringExecution": {
        "nodeSelectorTerms": [{"matchExpressions": _REQUIREMENTS}]
    }
}
SPEC = {"template": {"spec": {"nodeSelector": {"canary": "yes"}, "affinity": {"nodeAffinity": _AFFINITY}}}}


@pytest.mark.parametrize(
    ("metadata", "labels", "expected"),
    [
        ({}, {"canary": "yes", DETECTED: "true"}, False),
        ({}, {"canary": "yes", DETECTED: "true", DEPLOY: "paused"}, False),
        ({}, {"canary": "yes"}, False),  # the detector is looking again
        ({}, {"canary": "yes", DETECTED: "false"}, True),
        ({}, {"canary": "yes", DETECTED: "true", DEPLOY: "false"}, True),
        ({}, {DETECTED: "true"}, True),
        ({"deletionTimestamp": "2026-01-01T00:00:00Z"}, {"canary": "yes", DETECTED: "true"}, True),
    ],
)
def test_only_a_deletion_or_a_node_that_is_no_longer_selected_uninstalls(metadata, labels, expected):
    assert is_leaving({"metadata": metadata, "spec": SPEC}, {"metadata": {"labels": labels}}) == expected
