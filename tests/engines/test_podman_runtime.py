"""Podman stays on crun under our runtime, and its running containers are not taken from it."""

import pytest

from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engines import CrunPodman
from tests.harness.inspection import assert_has_exactly
from tests.harness.machines import CTL


@pytest.fixture
def podman(machine, archive):
    podman = CrunPodman(machine, "4.3")
    podman.install("--set-as-default")
    podman.load(archive)
    yield podman
    podman.remove_containers()


def has_state_in_crun(podman, container):
    identifier = podman.output("inspect", "--format={{.Id}}", container.name).strip()
    return podman.machine.path(f"/run/crun/{identifier}/status").exists()


def test_crun_stays_crun_through_another_install(node, podman):
    container = podman.run("--env=NVIDIA_VISIBLE_DEVICES=1")
    assert has_state_in_crun(podman, container)

    podman.machine.ctl("install")
    podman.install("--set-as-default")

    assert_has_exactly(podman.exec(container), node, [1])


def test_installing_over_the_stand_ins_keeps_crun(podman):
    launcher = "/usr/local/bin/gpu-runtime.crun"
    container = podman.run(f"--runtime={launcher}", image=PLAIN_IMAGE)
    podman.machine.write("/etc/containers/containers.conf.d/99-gpu-runtime.conf", "")
    podman.machine.ctl("uninstall")
    assert podman.exec(container).sh("echo entered") == "entered\n"

    podman.machine.ctl("install")

    assert podman.exec(container).sh("echo entered") == "entered\n"


def test_cgroups_can_still_be_disabled(podman):
    assert podman.run("--cgroups=disabled", image=PLAIN_IMAGE).sh("echo started") == "started\n"
    assert "libcuda" in podman.run("--cgroups=disabled").sh("ls /usr/lib/nvidia-host")


def test_uninstall_waits_until_no_container_runs_under_our_runtime(podman):
    container = podman.run()
    refused = podman.machine.run(CTL, "uninstall", "--engine", "podman")
    assert "runtime nvidia would be removed" in refused.stderr
    assert podman.exec(container).sh("echo entered") == "entered\n"

    podman.remove_containers()
    bystander = podman.run("--runtime=crun", image=PLAIN_IMAGE)
    podman.uninstall()

    assert podman.exec(bystander).sh("echo entered") == "entered\n"
