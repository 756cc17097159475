"""Uninstalling while containers run, and living with a package that owns NVIDIA's names."""

import json
import subprocess

import pytest

from tests.harness import REPOSITORY
from tests.packaging.test_deb import DOCKER, GPU_0, LAUNCHER, SET_UP_DOCKER, assert_has_gpu_0, run_fake_daemon
from tests.packaging.test_systemd import SPEC, UNIT

pytestmark = pytest.mark.exhaustive

RUNTIME = "/usr/bin/nvidia-container-runtime"
HOOK = f"{RUNTIME}-hook"
NAMES = (RUNTIME, HOOK, "/usr/bin/nvidia-ctk")
TAKE_OVER = "gpu-runtime-ctl install --engine docker --replace-nvidia"
EXPIRY = "gpu-runtime-stand-ins.service"
KEPT = "/var/lib/gpu-runtime/drivers"


@pytest.fixture
def machine(request, boot, installed_root):
    with boot(installed_root, systemd=getattr(request, "param", False)) as machine:
        yield machine


@pytest.fixture(scope="module")
def toolkit(session_dir):
    """Two releases of a package with NVIDIA's names. Its programs note their release in /tmp/calls."""
    debs = {}
    for release in (1, 2):
        tree = session_dir / f"way-back-toolkit-{release}"
        (tree / "DEBIAN").mkdir(parents=True)
        (tree / "usr/bin").mkdir(parents=True)
        (tree / "DEBIAN/control").write_text(
            f"Package: toolkit\nVersion: {release}\nArchitecture: all\nMaintainer: nobody\nDescription: mock\n"
        )
        for name in NAMES:
            program = tree / name.lstrip("/")
            program.write_text(f'#!/bin/sh\necho release {release} >>/tmp/calls\nexec /usr/sbin/runc "$@"\n')
            program.chmod(0o755)
        subprocess.run(["dpkg-deb", "-Znone", "--build", tree, f"{tree}.deb"], check=True)
        debs[release] = f"{tree}.deb"
    return debs


def assert_names_are_ours(machine):
    assert machine.sh(f"grep -l 'gpu-runtime launcher' {' '.join(NAMES)}").split() == list(NAMES)


def assert_toolkit_is_whole(machine, release):
    assert all(f"release {release}" in machine.path(name).read_text() for name in NAMES)
    assert (
        machine.sh("dpkg --verify toolkit; dpkg-divert --list '*nvidia*'; find /usr -name '*-diverted'") == ""
    )


@pytest.mark.parametrize("way_back", ["gpu-runtime-ctl uninstall", "dpkg --purge gpu-runtime"])
def test_an_upgrade_of_nvidias_package_leaves_our_names_and_is_what_comes_back(machine, toolkit, way_back):
    machine.sh(f"dpkg -i {toolkit[1]}")
    assert f"Would divert dpkg's {RUNTIME}" in machine.sh(f"{TAKE_OVER} --dry-run")
    assert_toolkit_is_whole(machine, 1)

    assert machine.sh(f"{TAKE_OVER} >/dev/null 2>&1; dpkg --verify toolkit") == ""
    machine.sh(f"dpkg -i {toolkit[2]}")
    assert_names_are_ours(machine)
    assert machine.sh("dpkg --verify toolkit") == ""
    machine.sh(way_back)
    assert_toolkit_is_whole(machine, 2)


def test_nvidias_package_may_come_later_and_go_earlier(machine, toolkit):
    machine.write(DOCKER, json.dumps({"runtimes": {"nvidia": {"path": RUNTIME}}}))
    machine.sh(f"{TAKE_OVER}; dpkg -i {toolkit[1]}")
    assert_names_are_ours(machine)
    machine.sh("dpkg --remove toolkit")
    assert_names_are_ours(machine)
    assert "which is not installed" in machine.sh("gpu-runtime-ctl uninstall")
    assert machine.sh("find /usr/bin -name 'nvidia*'; dpkg-divert --list '*nvidia*'") == ""


def test_a_takeover_that_fails_leaves_no_diversion(machine, toolkit):
    machine.write(DOCKER, "{}")
    machine.sh(f"dpkg -i {toolkit[1]}; mount --bind {DOCKER} {DOCKER}")
    assert "Nothing was changed" in machine.run(*TAKE_OVER.split()).stderr
    assert_toolkit_is_whole(machine, 1)


def test_uninstall_says_where_the_packages_file_is_if_another_has_its_name(machine, toolkit):
    machine.sh(f"dpkg -i {toolkit[1]}; {TAKE_OVER}; echo mine >{RUNTIME}")
    output = machine.sh("gpu-runtime-ctl uninstall")
    assert output.count("file stays at") == 1 and f"stays at {RUNTIME}.gpu-runtime-diverted" in output
    assert machine.path(RUNTIME).read_text() == "mine\n"


def test_uninstall_without_root_does_not_pass_for_done(machine):
    machine.sh(SET_UP_DOCKER)
    assert "run this as root" in machine.sh("setpriv --reuid 65534 gpu-runtime-ctl uninstall")


def test_a_spec_from_our_nvidia_ctk_is_named_with_its_cure(machine, toolkit, node):
    generate = "nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml"
    machine.use_node(node)
    machine.sh(f"dpkg -i {toolkit[1]}; {TAKE_OVER}; {generate}")
    assert generate in machine.sh("gpu-runtime-ctl uninstall")


def take_over_without_diversions(machine):
    hidden = "mv /usr/bin/dpkg-divert /tmp"
    return machine.sh(f"{hidden}; {TAKE_OVER}; mv /tmp/dpkg-divert /usr/bin")


def test_our_upgrade_moves_a_takeover_with_copies_over_to_diversions(machine, toolkit, deb):
    machine.sh(f"dpkg -i {toolkit[1]}")
    take_over_without_diversions(machine)
    machine.sh(
        "sed -i 's/\"package\":/\"unknown\":/' $(find /var/lib/gpu-runtime /usr/bin -name '*install*.json')"
    )
    assert machine.sh("dpkg --verify toolkit || true") != ""

    machine.sh(f"dpkg -i {deb}")
    assert machine.sh("dpkg --verify toolkit; find /var/lib /usr/bin -path '*.kept/*'") == ""
    assert_names_are_ours(machine)
    machine.sh("gpu-runtime-ctl uninstall")
    assert_toolkit_is_whole(machine, 1)


def test_containers_outlive_uninstall_and_restart_under_nvidias_runtime(machine, toolkit, node, start):
    machine.use_node(node)
    machine.sh(f"dpkg -i {toolkit[1]}; {TAKE_OVER}; rm -f /tmp/calls")
    run_fake_daemon(machine)
    running = start(env=GPU_0)

    assert "stand-in" in machine.sh("gpu-runtime-ctl uninstall")
    assert_has_gpu_0(running, node)
    assert running.exec("true").returncode == 0
    assert running.call("delete", "--force", running.id).returncode == 0
    assert not machine.exists("/tmp/calls")
    assert start(env=GPU_0).sh("echo up") == "up\n"
    assert "release 1" in machine.sh("cat /tmp/calls")
    assert "launchers.stand-in" in machine.run("gpu-runtime-ctl", "doctor", "--json").stdout

    machine.sh(SET_UP_DOCKER)
    assert_toolkit_is_whole(machine, 1)
    assert_has_gpu_0(start(env=GPU_0), node)


def test_dockers_hook_serves_the_containers_that_ran_and_refuses_new_ones(machine):
    shim = "/tmp/containerd-shim"
    machine.sh(f"{SET_UP_DOCKER}; cp /bin/sh {shim}; {shim} -c 'sleep 1d; :' -id old >/dev/null 2>&1 &")
    machine.wait_for("grep -x containerd-shim /proc/[0-9]*/comm")
    assert "nvidia-container-runtime-hook" in machine.sh("gpu-runtime-ctl uninstall --engine docker")
    assert "usage" in machine.sh(f"{HOOK} --help")

    machine.sh("gpu-runtime-ctl uninstall; dpkg --purge gpu-runtime")
    assert machine.run(HOOK, "prestart", input='{"id":"old"}').returncode == 0
    refused = machine.run(HOOK, "prestart", input='{"id":"new"}')
    assert refused.returncode == 1 and "uninstalled" in refused.stderr


def test_a_second_uninstall_removes_the_stand_ins_that_nothing_needs(machine):
    machine.sh(f"{TAKE_OVER}; cp /usr/bin/sleep /tmp/conmon")
    machine.sh("/tmp/conmon 1d & gpu-runtime-ctl uninstall; kill $!; wait $! || true")
    assert machine.exists(RUNTIME)
    machine.sh("gpu-runtime-ctl uninstall")
    assert machine.sh("find /usr/bin /etc/systemd -name 'nvidia*' -o -name '*stand-ins*'") == ""
    assert not machine.exists(LAUNCHER)


@pytest.mark.parametrize("machine", [True], indirect=True, ids=["systemd"])
def test_the_next_boot_deletes_the_stand_ins_but_not_what_has_replaced_one(machine):
    machine.sh(TAKE_OVER)
    run_fake_daemon(machine)
    machine.sh(f"dpkg --purge gpu-runtime; echo theirs >{RUNTIME}; systemctl start {EXPIRY}")
    assert machine.exists(LAUNCHER)

    as_if_rebooted = f"sed -i '/^ExecCondition/s/-qx \"/&earlier/' /etc/systemd/system/{EXPIRY}"
    machine.sh(f"{as_if_rebooted}; systemctl daemon-reload; systemctl start {EXPIRY}")
    assert machine.sh("find /etc /usr /var -name 'gpu-runtime*' -o -name 'nvidia-c*'") == f"{RUNTIME}\n"


@pytest.mark.parametrize("machine", [True], indirect=True, ids=["systemd"])
def test_the_service_stays_stopped_after_uninstall_and_an_upgrade(machine, node, deb):
    machine.use_node(node)
    machine.sh(f"systemctl enable --now {UNIT}")
    machine.wait_for(f"test -e {SPEC}")
    listed = machine.sh("gpu-runtime-ctl uninstall --dry-run")
    for line in (f"stop {UNIT}", f"disable {UNIT}", f"remove {SPEC}", f"remove {KEPT}/{node.driver_version}"):
        assert f"Would {line}\n" in listed
    machine.sh(f"systemctl is-active {UNIT}")

    machine.sh(f"gpu-runtime-ctl uninstall; dpkg -i {deb}")
    state = machine.sh(f"systemctl is-enabled {UNIT} || systemctl is-active {UNIT} || true")
    assert state.split() == ["disabled", "inactive"]
    assert not any(map(machine.exists, (SPEC, KEPT, LAUNCHER)))


def test_a_failed_uninstall_loses_nothing_and_anothers_spec_is_never_removed(machine, node):
    machine.use_node(node)
    machine.sh(
        f"{SET_UP_DOCKER}; gpu-runtime-ctl cdi generate --output {SPEC}; mount --bind -o ro /usr/bin /usr/bin"
    )
    assert machine.run("gpu-runtime-ctl", "uninstall").returncode == 1
    assert machine.exists(f"{KEPT}/{node.driver_version}/manifest.json") and machine.exists(SPEC)

    machine.sh(f"umount -l /usr/bin; sed -i s/cdi-1/theirs/ {SPEC}; gpu-runtime-ctl uninstall")
    assert machine.exists(SPEC) and not machine.exists(KEPT)


def test_a_kept_driver_stays_while_a_container_uses_it(machine, node, start):
    machine.use_node(node)
    machine.sh(SET_UP_DOCKER)
    running = start(env=GPU_0)
    assert "a running container uses it" in machine.sh("gpu-runtime-ctl uninstall")
    machine.sh("dpkg --purge gpu-runtime")
    assert machine.exists(f"{KEPT}/{node.driver_version}/manifest.json")
    assert_has_gpu_0(running, node)


@pytest.mark.parametrize("unit", [UNIT, "gpu-device-plugin.service"])
def test_the_services_start_before_k3s_and_rke2(unit):
    lines = (REPOSITORY / "packaging/systemd" / unit).read_text().splitlines()
    before = {name for line in lines if line.startswith("Before=") for name in line[7:].split()}
    assert before >= {"k3s.service", "k3s-agent.service", "rke2-server.service", "rke2-agent.service"}
