"""A GPU container's life under Docker, and what its user reads when it is refused."""

import pytest

from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engine_requests import (
    Setup,
    Way,
    cdi_device,
    each_way,
    gpus_flag,
    gpus_flag_under_runc,
    named_runtime,
    variable,
)
from tests.harness.engines import Docker
from tests.harness.inspection import assert_has_exactly, assert_has_nothing

WRAPPER = Way(Setup(Docker, "26"), named_runtime)
HOOK = Way(Setup(Docker, "26"), gpus_flag)
CDI = Way(Setup(Docker, "26"), cdi_device)
OLD_WRAPPER = Way(Setup(Docker, "20.10", "v2", default=True), variable)
OLD_HOOK = Way(Setup(Docker, "20.10", "v2", default=True), gpus_flag_under_runc)


@each_way(WRAPPER, HOOK, CDI, OLD_WRAPPER, OLD_HOOK)
def test_exec_and_restart_see_the_same_gpu(node, way, engine):
    container = engine.run_detached(*way.asking(engine, "1"))

    assert_has_exactly(engine.exec(container), node, [1])
    container.sh("touch /dev/gone-after-a-restart")
    restarted = engine.restart(container)

    assert not restarted.exists("/dev/gone-after-a-restart")
    assert_has_exactly(restarted, node, [1])


@each_way(
    *(
        Way(Setup(Docker, version, cgroup, default=True), asking)
        for cgroup in ("v1", "v2")
        for version, asking in (("20.10", gpus_flag), ("26", variable), ("26", cdi_device))
    )
)
def test_a_resource_update_keeps_the_grant(node, way, engine):
    container = way.run(engine, "1")

    # On a version 1 host, version 2 has no controllers whose limits could be set.
    change = "--cpu-shares=512" if way.setup.cgroup == "v1" else "--restart=no"
    engine.output("update", change, container.name)

    assert_has_exactly(container, node, [1])


@each_way(WRAPPER, HOOK, OLD_WRAPPER, OLD_HOOK)
def test_a_refusal_reaches_the_user_in_its_own_words(way, engine):
    output = way.refusal(engine, "9")

    assert "asks for GPU 9, but this node has GPUs 0-7" in output
    assert "Traceback" not in output


@each_way(WRAPPER, HOOK, CDI)
def test_a_committed_image_holds_no_driver_and_works_with_another(node, newer_node, way, engine):
    committed = f"localhost/committed:{way.asking.__name__}"
    engine.output("commit", way.run(engine, "1").name, committed)

    without_gpus = engine.run(image=committed)
    assert_has_nothing(without_gpus, node)
    empty = without_gpus.sh("find / -xdev -type f -size 0 ! -name .dockerenv").split()
    assert empty == []

    engine.machine.use_node(newer_node)
    assert newer_node.driver_version != node.driver_version
    assert_has_exactly(way.run(engine, "2", image=committed), newer_node, [2])


@pytest.fixture(scope="module")
def newer_node(session_dir, build_tools):
    from gpu_runtime.simulator import build_node

    return build_node(session_dir / "newer-node", "dgx-a100", driver_version="570.86.15")


@pytest.mark.private
@each_way(OLD_WRAPPER)
def test_containers_are_managed_as_usual_while_the_driver_is_unloaded(node, way, engine):
    earlier = way.run(engine, "0")
    node.load_driver(None)

    assert engine.run(image=PLAIN_IMAGE).sh("echo started") == "started\n"
    assert "not loaded" in way.refusal(engine, "0")

    state = ("--root", "/run/docker/runtime-runc/moby", "state")
    full_id = engine.output("inspect", "--format={{.Id}}", earlier.name).strip()
    ours, runcs = (engine.machine.run(program, *state, full_id) for program in ("gpu-runtime", "runc"))
    assert (ours.returncode, ours.stdout, ours.stderr) == (0, runcs.stdout, runcs.stderr)

    engine.output("pause", earlier.name)
    engine.output("unpause", earlier.name)
    assert engine.exec(earlier).sh("echo entered") == "entered\n"
    engine.output("kill", earlier.name)
