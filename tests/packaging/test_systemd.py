"""The package under a booted systemd: its service, and what a reload does to a container's devices."""

import errno
import json
import shutil

import pytest
import yaml

from tests.harness import runtimes
from tests.harness.metrics import metric
from tests.harness.prerequisites import lacking
from tests.harness.probe import PERMITTED
from tests.harness.waiting import wait_for

UNIT = "gpu-runtime.service"
SPEC = "/var/run/cdi/gpu-runtime.yaml"
ASKS = ("is-enabled", "is-active")
GPU_0 = {"NVIDIA_VISIBLE_DEVICES": "0"}

every_cgroup = pytest.mark.parametrize("cgroup", ["v1", "v2"], indirect=True)


@pytest.fixture
def machine(boot, installed_root, cgroup, node):
    with boot(installed_root, cgroup=cgroup, systemd=True) as machine:
        machine.use_node(node)
        yield machine


@pytest.fixture(params=["debian-runc", "newest-runc"])
def runc(request, machine):
    if request.param == "newest-runc":
        if not runtimes.installed("runc"):
            lacking("runc is not installed")
        newest = runtimes.installed("runc")[0].path
        shutil.copy(newest, machine.path("/usr/sbin/runc"))
        # conda-forge's build needs the libseccomp that came with it.
        for library in newest.parent.glob("../lib/libseccomp.so.2"):
            shutil.copy(library, machine.path("/usr/local/lib"))
            machine.sh("ldconfig")


def with_systemd_driver(machine, program):
    machine.write("/usr/local/bin/engine", f'#!/bin/sh\nexec {program} --systemd-cgroup "$@"\n')
    machine.path("/usr/local/bin/engine").chmod(0o755)
    return "/usr/local/bin/engine"


def in_scope(spec):
    spec["linux"]["cgroupsPath"] = f"system.slice:test:{spec['hostname']}"


def in_scope_with_hook(spec):
    in_scope(spec)
    hook = {"path": "/usr/bin/gpu-runtime-hook", "args": ["gpu-runtime-hook", "prestart"], "env": ["LANG=C"]}
    spec["hooks"] = {"prestart": [hook]}


def reload_systemd(machine, container):
    # systemd applies cgroup settings from its main loop, and so before it answers the next request.
    machine.sh(f"systemctl daemon-reload; systemctl is-active test-{container.id}.scope")


def assert_only_gpu_0_opens(container, node):
    assert container.open_device(node.gpus[0]) in PERMITTED
    assert container.open_device("/dev/nvidiactl") in PERMITTED
    assert container.open_device("/dev/nvidia-uvm") in PERMITTED
    assert container.make_and_open_device(node.majors["nvidia"], node.gpus[1].minor) == errno.EPERM


@every_cgroup
def test_a_grant_by_the_wrapper_survives_a_reload_and_an_update(machine, runc, node, start):
    container = start(with_systemd_driver(machine, "gpu-runtime"), env=GPU_0, edit=in_scope)
    assert_only_gpu_0_opens(container, node)
    reload_systemd(machine, container)
    assert_only_gpu_0_opens(container, node)
    container.update()
    reload_systemd(machine, container)
    assert_only_gpu_0_opens(container, node)


@every_cgroup
def test_a_grant_by_the_prestart_hook_is_lost_on_a_reload(machine, runc, node, start):
    """As documented. It also shows that the reload in the test above does rewrite the device rules."""
    container = start(with_systemd_driver(machine, "runc"), env=GPU_0, edit=in_scope_with_hook)
    assert_only_gpu_0_opens(container, node)
    reload_systemd(machine, container)
    assert container.open_device(node.gpus[0]) == errno.EPERM
    assert container.make_and_open_device(node.majors["nvidia"], node.gpus[1].minor) == errno.EPERM


@every_cgroup
def test_debians_runc_needs_the_links_in_dev_char_for_a_grant_to_survive(machine, node, start):
    machine.sh("echo 'create-device-nodes: false' >>/etc/gpu-runtime/config.yaml")
    container = start(with_systemd_driver(machine, "gpu-runtime"), env=GPU_0, edit=in_scope)
    assert_only_gpu_0_opens(container, node)
    reload_systemd(machine, container)
    assert container.open_device(node.gpus[0]) == errno.EPERM


@pytest.mark.private
def test_the_service_loads_modules_makes_nodes_and_follows_the_driver(machine, node):
    node.unload_module("nvidia-uvm")
    machine.sh(f"echo 'keep-driver: true' >>/etc/gpu-runtime/config.yaml; systemctl start {UNIT}")
    machine.wait_for(f"test -e {SPEC}")
    spec = yaml.safe_load(machine.sh(f"cat {SPEC}"))
    assert {gpu.uuid for gpu in node.gpus} <= {device["name"] for device in spec["devices"]}
    assert machine.exists("/dev/nvidia-uvm")
    machine.wait_for("find /var/lib/gpu-runtime -name 'libcuda.so.*' | grep .")

    node.install_driver("570.1.2")
    node.load_driver("570.1.2")
    machine.wait_for(f"grep -q libcuda.so.570.1.2 {SPEC}")

    machine.sh(f"systemctl stop {UNIT}")
    assert machine.sh(f"systemctl show --value -p Result -p NRestarts {UNIT}").split() == ["success", "0"]
    journal = machine.sh(f"journalctl --sync; journalctl --output=cat _SYSTEMD_UNIT={UNIT}")
    # The service may look between the old driver's unloading and the new one's loading.
    lines = [line for line in journal.splitlines() if "driver is not loaded" not in line]
    assert {json.loads(line)["level"] for line in lines} == {"info"}, journal


def test_the_service_runs_from_installation_to_removal(machine, deb):
    machine.sh(f"dpkg --purge gpu-runtime; dpkg -i {deb}")
    assert machine.sh(f"systemctl is-enabled {UNIT}; systemctl is-active {UNIT}").split() == [
        "enabled",
        "active",
    ]
    machine.sh("dpkg --remove gpu-runtime")
    assert machine.run("systemctl", "is-active", UNIT).stdout.strip() == "inactive"
    assert not machine.exists(SPEC)


def test_an_upgrade_moves_an_enabled_old_unit_over_unless_it_was_changed(machine, deb):
    old = "gpu-runtime-cdi.service"

    def states():
        return [machine.run("systemctl", ask, unit).stdout.strip() for unit in (UNIT, old) for ask in ASKS]

    # As release 0.1 leaves a host, with an operator's drop-in.
    machine.sh(f"systemctl disable --now {UNIT}; rm -r /var/lib/systemd/deb-systemd-helper-enabled/{UNIT}*")
    machine.sh(f"systemctl enable --now {old}; mkdir /etc/systemd/system/{old}.d; dpkg -i {deb}")
    assert states() == ["disabled", "inactive", "enabled", "active"]

    machine.sh(f"rmdir /etc/systemd/system/{old}.d; dpkg -i {deb}")
    assert states() == ["enabled", "active", "disabled", "inactive"]
    machine.wait_for(f"journalctl -u {UNIT} | grep 'record written'")

    machine.sh("dpkg --purge gpu-runtime")
    assert machine.sh("find /etc/systemd -name 'gpu-runtime*'") == ""


@every_cgroup
def test_the_unit_serves_metrics_when_it_is_told_to(machine, node, start):
    machine.write("/etc/default/gpu-runtime", 'GPU_RUNTIME_SERVE_FLAGS="--listen 127.0.0.1:19400"\n')
    machine.sh(f"systemctl restart {UNIT}")

    def as_a_user(spec):
        spec["process"]["user"] = {"uid": 1000, "gid": 1000}

    container = start(env=GPU_0, edit=as_a_user)
    fetch = (
        "import urllib.request as web; print(web.urlopen('http://127.0.0.1:19400/metrics').read().decode())"
    )

    def complete_page():
        page = machine.sh(f'python3 -c "{fetch}"')
        return (
            metric(page, "gpu_runtime_grants_total") and metric(page, "gpu_runtime_source_up") == 4 and page
        )

    page = wait_for(
        complete_page, lambda: machine.sh(f'python3 -c "{fetch}"; journalctl -u {UNIT}'), interval=1
    )
    assert metric(page, "gpu_runtime_device_holders") == 1
    assert metric(page, "gpu_runtime_holder_info", uuid=node.gpus[0].uuid, container_id=container.id) == 1


def test_the_unit_answers_an_ordinary_users_ps(machine, start):
    machine.sh(f"systemctl restart {UNIT}")
    container = start(env=GPU_0)

    report = json.loads(
        machine.sh("setpriv --reuid 4242 --regid 4242 --clear-groups gpu-runtime-ctl ps --json")
    )

    assert [row["container"]["id"] for row in report["holders"]] == [container.id]
    assert report["complete"] and report["devices"][0]["state"] == "held"
