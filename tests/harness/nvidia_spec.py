"""A CDI spec as NVIDIA's toolkit writes it, filled in for a simulated node with one GPU."""

from string import Template

from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.inspection import assert_driver_works, driver_version
from tests.harness.prerequisites import FIXTURES


def nvidia_spec(node, bin_dir):
    """The spec's text. Its hooks are NVIDIA's names in `bin_dir`."""
    gpu = node.gpus[0]
    return Template((FIXTURES / "cdi/as-nvidia-ctk-writes.yaml").read_text()).substitute(
        BIN=bin_dir,
        BUS_ID=gpu.bus_id,
        DRIVER_ROOT=node.driver_root,
        DRM_MAJOR=node.majors["drm"],
        GPU_MAJOR=node.majors["nvidia"],
        LIB=LIBRARY_DIRECTORY,
        UVM_MAJOR=node.majors["nvidia-uvm"],
        VERSION=node.driver_version,
    )


def assert_nvidia_spec_was_applied(container, node):
    """Check that the container has its GPU, and the links that the spec's hooks make."""
    assert_driver_works(container, node)
    assert driver_version(container, "libcuda.so") == node.driver_version
    assert container.exists(f"/dev/dri/by-path/pci-{node.gpus[0].bus_id}-render")
