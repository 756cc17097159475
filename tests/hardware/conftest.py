"""The machine's own GPUs in place of a simulated node. With none, every test here skips, even in CI.

    sudo .venv/bin/pytest --no-sandbox tests/hardware

On a machine that has a GPU, nothing skips. GPU_RUNTIME_CONFIG can name a configuration, and so a simulated node.
selftest needs no sandbox. The tests' one has a /dev and a /run of its own, which hide the driver's nodes and sockets,
so the steps would have to make the nodes again there.
"""

import os

import pytest

from gpu_runtime.config.load import find_config
from gpu_runtime.diagnostics.doctor.host import read_host
from gpu_runtime.linux.files import under
from gpu_runtime.node import platforms, procfs
from gpu_runtime.node.platforms import amd


@pytest.fixture(scope="package")
def config():
    """The configuration in force. Any sign of a GPU counts, since a broken driver must not pass for none."""
    host = read_host(find_config())
    root = host.settings.host_root
    signs = (
        platforms.choose_platform(host.settings) is not platforms.USUAL,
        procfs.driver_version(root),
        procfs.pci_gpus(root),
        os.path.exists(under(root, "/dev/nvidiactl")),
        amd.is_bound(root),
    )
    if not any(signs):
        pytest.skip("there is no GPU")
    return host.config
