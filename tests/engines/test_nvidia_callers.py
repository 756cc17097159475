"""Engines that call NVIDIA's commands by name, and get ours."""

import re

import pytest

from tests.harness.engines import Containerd, Podman
from tests.harness.inspection import assert_has_exactly, driver_version, open_gpus
from tests.harness.nvidia_spec import assert_nvidia_spec_was_applied, nvidia_spec
from tests.harness.prerequisites import shared_path


def started(engine, archive):
    engine.machine.ctl("install", "--replace-nvidia")
    engine.start()
    engine.load(archive)
    return engine


def test_ctr_gpus_goes_through_nvidia_container_cli(machine, archive, node):
    containerd = started(Containerd(machine, "1.6"), archive)

    assert_has_exactly(containerd.run("--gpus", "1"), node, [1], every_capability=True)
    containerd.remove_containers()


@pytest.mark.node("rtx3050")
def test_a_spec_in_the_form_of_nvidias_starts_a_container(machine, archive, node):
    podman = started(Podman(machine, "5"), archive)
    machine.write("/etc/cdi/nvidia.yaml", nvidia_spec(node, "/usr/local/bin"))

    assert_nvidia_spec_was_applied(podman.run("--device=nvidia.com/gpu=0"), node)
    podman.remove_containers()


def test_a_spec_written_by_nvidias_toolkit_starts_a_container(machine, archive, node):
    recorded = shared_path("reference/incumbent/cdi-8-gpus.yaml")
    podman = started(Podman(machine, "5"), archive)
    text = (
        recorded.read_text().replace("$DRIVER_ROOT", str(node.driver_root)).replace("$BIN", "/usr/local/bin")
    )
    # The node where it was recorded counted its DRM cards from 0.
    text = re.sub(r"card(\d)", lambda found: f"card{int(found[1]) + 1}", text)
    machine.write("/etc/cdi/nvidia.yaml", text)

    container = podman.run("--device=nvidia.com/gpu=0")

    # On the node where it was recorded, index and minor were equal.
    (gpu,) = (gpu for gpu in node.gpus if gpu.minor == 0)
    assert open_gpus(container, node) == {gpu.index}
    assert driver_version(container) == driver_version(container, "libcuda.so") == node.driver_version
    assert gpu.uuid in container.sh("nvidia-smi -L")
    podman.remove_containers()
