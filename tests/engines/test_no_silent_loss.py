"""A user who asks for a GPU gets it, or can read why not."""

import json

import pytest

from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engine_requests import Setup, Way, cdi_device, each_way, gpus_flag, named_runtime
from tests.harness.engines import CrunPodman, Docker, RootlessCrunPodman
from tests.harness.inspection import assert_has_exactly, assert_has_nothing

WRAPPER = Way(Setup(Docker, "26", default=True), gpus_flag)
HOOK = Way(Setup(Docker, "26"), gpus_flag)
STRICT = "requests:\n  accept-env-when-unprivileged: false\n"
CONFIG = "/etc/gpu-runtime/config.yaml"


@pytest.fixture
def add_to_config(engine):
    """Appends text to the configuration of the engine's machine, until the test ends."""
    path = engine.machine.path(CONFIG)
    before = path.read_text()
    yield lambda text: path.write_text(before + text)
    path.write_text(before)


@each_way(WRAPPER, HOOK)
def test_gpus_is_refused_by_name_where_the_environment_is_not_trusted(way, engine, add_to_config):
    add_to_config(STRICT)

    output = way.refusal(engine, "1")

    assert "--gpus asks for '1'" in output
    assert "requests.accept-engine-requests" in output


@each_way(WRAPPER, HOOK)
def test_gpus_can_be_honoured_while_an_images_all_is_not(node, way, engine, add_to_config):
    add_to_config(STRICT + "  accept-engine-requests: true\n")

    assert_has_exactly(way.run(engine, "1"), node, [1])
    assert_has_nothing(engine.run("--runtime", "nvidia"), node)


@each_way(
    Way(Setup(RootlessCrunPodman, "4.3", "v1"), cdi_device), Way(Setup(CrunPodman, "4.3", "v1"), cdi_device)
)
def test_a_hooks_refusal_reaches_the_user_under_crun(way, engine, add_to_config):
    engine.machine.need_cdi_spec()
    engine.machine.copy_device_nodes()
    add_to_config("keep_driver: true\n")

    output = way.refusal(engine, "1")

    assert "did you mean keep-driver?" in output
    if engine.uid:
        log = engine.machine.path(f"/run/user/{engine.uid}/gpu-runtime/refusals.log")
        assert json.loads(log.read_text().splitlines()[-1])["code"] == "configuration.invalid"


def explain(engine, name):
    return json.loads(engine.machine.ctl("explain", "--json", name))


@each_way(WRAPPER)
def test_explain_takes_a_running_containers_name_or_id(node, way, engine, add_to_config):
    add_to_config(STRICT + "  accept-engine-requests: true\n")
    name = way.run(engine, "1").name
    container_id = engine.output("inspect", "--format={{.Id}}", name).strip()

    for word in (name, container_id, container_id[:12]):
        assert [gpu["uuid"] for gpu in explain(engine, word)["gpus"]] == [node.gpus[1].uuid]


@each_way(Way(Setup(Docker, "26"), named_runtime))
def test_explain_says_why_it_adds_nothing(engine):
    plain, by_cdi = engine.run(image=PLAIN_IMAGE), engine.run(*cdi_device(engine, "1"))

    assert "has no NVIDIA_VISIBLE_DEVICES" in explain(engine, plain.name)["no_request"]
    assert "through CDI" in explain(engine, by_cdi.name)["no_request"]
