"""Which containers the allocation policy leaves alone."""

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.parse import parse_config
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.exemptions import is_exempt

LONG = "a" * 70
SETTINGS = Settings(
    exempt_namespaces=("open",), exempt_workloads=("ops/plugin", "ops/exporter/main", f"ops/{LONG}")
)


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ("open/anything/main", True),
        ("ops/plugin-x7k2p/any", True),
        ("ops/exporter-x7k2p/main", True),
        (f"ops/{LONG[:58]}x7k2p/main", True),
        ("ops/exporter-x7k2p/debugger", False),
        ("tenant/plugin-x7k2p/main", False),
        ("ops/plugin/main", False),
        ("ops/plugin-tests/main", False),
        ("ops/plugin-5d78c9869d-x7k2p/main", False),
        ("ops/my-plugin-x7k2p/main", False),
        ("ops//main", False),
        ("//", False),
    ],
)
def test_only_the_named_workloads_and_namespaces_are_exempt(container, expected):
    assert is_exempt(*container.split("/"), SETTINGS) is expected


@pytest.mark.parametrize(
    ("entry", "advice"),
    [("kube-system/plugin", "exempt-workloads"), ("gpu-*", "in full"), ("Ops", "lower case")],
)
def test_a_namespace_that_cannot_exist_is_noted(entry, advice):
    (note,) = parse_config("c.yaml", f"kubernetes: {{exempt-namespaces: [ops, '{entry}']}}".encode()).notes
    assert entry in note
    assert advice in note


@pytest.mark.parametrize(
    "entry", ["ops", "ops/", "/plugin", "*/plugin", "ops/a/b/c", "Ops/plugin", "ops/a b"]
)
def test_a_workload_that_cannot_exist_is_refused(entry):
    with pytest.raises(Refusal, match="NAMESPACE/DAEMONSET"):
        parse_config("c.yaml", f"kubernetes: {{exempt-workloads: ['{entry}']}}".encode())
