"""Docker's containers keep the name of their runtime, so they outlive `uninstall` only if that name does."""

import json

import pytest

from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engines import Docker
from tests.harness.inspection import assert_has_exactly


def warnings_of(output):
    return "\n".join(json.loads(output)["warnings"])


@pytest.mark.parametrize("version", [pytest.param("20.10", marks=pytest.mark.exhaustive), "26"])
def test_containers_of_our_default_runtime_start_again_after_uninstall(machine, node, archive, version):
    docker = Docker(machine, version)
    original = machine.path(docker.config).read_bytes()
    docker.install("--set-as-default")
    docker.start()
    docker.load(archive)
    docker.output(
        "run", "-d", "--name=web", "--network=none", "--stop-timeout=0", PLAIN_IMAGE, "sleep", "600"
    )

    assert "stops its 1 running" in warnings_of(docker.install("--name=gpu", "--dry-run", "--json"))
    warnings = warnings_of(machine.ctl("uninstall", "--json"))
    assert "the runtime nvidia stays" in warnings and "such as web" in warnings
    assert "stops its 1 running" in warnings
    docker.stop()
    machine.ctl("uninstall")  # takes the stand-ins away, as the next boot would
    docker.start()
    docker.output("start", "web")
    assert docker.output("exec", "web", "echo", "up") == "up\n"
    assert docker.output("info", "--format={{.DefaultRuntime}}") == "runc\n"

    # Coming back needs no --replace-nvidia, and the name goes with its last container.
    docker.stop()
    docker.install()
    docker.start()
    assert_has_exactly(docker.run("--runtime=nvidia", "--gpus=device=1"), node, [1])
    docker.remove_containers()
    docker.output("rm", "--force", "web")
    assert "running container(s)" not in warnings_of(docker.uninstall("--json"))
    assert machine.path(docker.config).read_bytes() == original
