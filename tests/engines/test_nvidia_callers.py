"""Engines that call NVIDIA's commands by name, and get ours."""

import re

import pytest

from tests.harness import REPOSITORY
from tests.harness.engines import Containerd, Podman
from tests.harness.inspection import assert_has_exactly, driver_version, open_gpus

THEIR_SPEC = REPOSITORY.parent / "shared/reference/incumbent/cdi-8-gpus.yaml"


def started(engine, archive):
    engine.machine.ctl("install", "--replace-nvidia")
    engine.start()
    engine.load(archive)
    return engine


def test_ctr_gpus_goes_through_nvidia_container_cli(machine, archive, node):
    containerd = started(Containerd(machine, "1.6"), archive)

    assert_has_exactly(containerd.run("--gpus", "1"), node, [1])
    containerd.remove_containers()


@pytest.mark.skipif(not THEIR_SPEC.exists(), reason="the recorded spec is not here")
def test_a_spec_written_by_nvidias_toolkit_starts_a_container(machine, archive, node):
    podman = started(Podman(machine, "5"), archive)
    text = (
        THEIR_SPEC.read_text()
        .replace("$DRIVER_ROOT", str(node.driver_root))
        .replace("$BIN", "/usr/local/bin")
    )
    # The node where it was recorded counted its DRM cards from 0.
    text = re.sub(r"card(\d)", lambda found: f"card{int(found[1]) + 1}", text)
    machine.write("/etc/cdi/nvidia.yaml", text)

    container = podman.run("--device=nvidia.com/gpu=0")

    # On the node where it was recorded, index and minor were equal.
    (gpu,) = (each for each in node.gpus if each.minor == 0)
    assert open_gpus(container, node) == {gpu.index}
    assert driver_version(container) == driver_version(container, "libcuda.so") == node.driver_version
    assert gpu.uuid in container.sh("nvidia-smi -L")
    podman.remove_containers()
