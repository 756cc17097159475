"""The plugin's unit under a booted systemd, with no kubelet. `packaging/fetch-test-root` gets the Debian root."""

import pytest

from tests.harness import REPOSITORY
from tests.harness.prerequisites import lacking
from tests.packaging.machine import Machine

UNIT = "gpu-device-plugin.service"
SOCKET = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock"
DEBIAN = REPOSITORY / ".tools/debian-12"


@pytest.fixture
def machine(plugin_image, session_dir, tmp_path, node):
    if not (DEBIAN / "packages").exists():
        lacking("there is no Debian root: run packaging/fetch-test-root")
    # The lower layer adds only what Debian lacks.
    with Machine(f"{DEBIAN}/root:{plugin_image}", tmp_path, session_dir, systemd=True) as machine:
        machine.use_node(node)
        machine.write(f"/etc/systemd/system/{UNIT}", (REPOSITORY / "packaging/systemd" / UNIT).read_text())
        yield machine


@pytest.mark.private
def test_it_serves_within_its_restrictions_and_comes_back_after_a_kill(machine, node):
    node.unload_module("nvidia-uvm")
    machine.write(
        "/etc/default/gpu-device-plugin",
        "KUBELET_SOCKET=\nGPU_DEVICE_PLUGIN_FLAGS=--listen 127.0.0.1:9400 --pass-device-specs\n",
    )
    machine.path(SOCKET).parent.mkdir(parents=True)
    ready = "busybox wget -qO- http://127.0.0.1:9400/readyz"

    machine.sh(f"busybox ip link set lo up; systemctl daemon-reload; systemctl start {UNIT}")
    machine.wait_for(f"{ready} && test -S {SOCKET} && test -c /dev/nvidia-uvm")

    machine.sh(f"systemctl reload {UNIT}; systemctl kill --signal=KILL {UNIT}")
    machine.wait_for(f"systemctl show --value -p NRestarts {UNIT} | grep -x 1 && {ready}")

    machine.sh(f"systemctl stop {UNIT}")
    assert machine.sh(f"systemctl show --value -p Result {UNIT}") == "success\n"
    assert not machine.exists(SOCKET)
