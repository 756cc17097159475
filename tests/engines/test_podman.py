"""The OCI hook definition, with which Podman gives GPUs under plain runc and with no CDI spec."""

import pytest

from tests.harness import REPOSITORY
from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engine_requests import Setup, Way, each_way, variable
from tests.harness.engines import Podman
from tests.harness.inspection import assert_has_exactly, assert_has_nothing

HOOKS_DIR = "/etc/containers/test-hooks.d"  # not a default one, since other tests share the machine


def oci_hook(engine, devices):
    [definition] = (REPOSITORY / "hooks").glob("*.json")
    engine.machine.write(f"{HOOKS_DIR}/{definition.name}", definition.read_text())
    return ("--hooks-dir", HOOKS_DIR, *(() if devices is None else variable(engine, devices)))


pytestmark = each_way(Way(Setup(Podman, "4.3"), oci_hook), Way(Setup(Podman, "5", "v2"), oci_hook))


@pytest.mark.parametrize(("devices", "indices"), [("0", [0]), ("none", []), (None, range(8))])
def test_the_hook_gives_what_the_variable_asks_for(node, way, engine, devices, indices):
    assert_has_exactly(way.run(engine, devices), node, indices)


@pytest.mark.parametrize("devices", [None, "", "void"], ids=["unset", "empty", "void"])
def test_the_hook_gives_nothing_without_a_request(node, way, engine, devices):
    assert_has_nothing(way.run(engine, devices, image=PLAIN_IMAGE), node)


def test_the_hook_adds_nothing_to_a_cdi_device(node, way, engine):
    engine.machine.need_cdi_spec()

    assert_has_exactly(way.run(engine, None, "--device=nvidia.com/gpu=1"), node, [1])


def test_the_hook_adds_nothing_to_the_wrappers_grant(node, way, engine):
    assert_has_exactly(way.run(engine, "1", "--runtime=nvidia"), node, [1])


def test_the_hook_serves_a_container_with_mapped_ids(node, way, engine):
    container = way.run(engine, "1", "--uidmap=0:100000:65536", "--gidmap=0:100000:65536")

    assert_has_exactly(container, node, [1])
