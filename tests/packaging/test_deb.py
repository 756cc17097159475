"""The package's life on a clean Debian 12 root."""

import errno
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.probe import PERMITTED

GPU_0 = {"NVIDIA_VISIBLE_DEVICES": "0"}
LAUNCHER = "/usr/bin/gpu-runtime"
CONFIG = "/etc/gpu-runtime/config.yaml"
KEPT = "/var/lib/gpu-runtime/drivers"
INCUMBENT = "/etc/nvidia-container-runtime/config.toml"
DOCKER = "/etc/docker/daemon.json"
DOCKER_BEFORE = '{"log-driver":   "local"}\n'
SET_UP_DOCKER = "gpu-runtime-ctl install --engine docker --set-as-default"

clean = pytest.mark.parametrize("machine", ["clean_root"], indirect=True, ids=["clean"])


@pytest.fixture
def machine(request, boot):
    with boot(request.getfixturevalue(getattr(request, "param", "installed_root"))) as machine:
        yield machine


@pytest.fixture(scope="module")
def next_deb(deb, session_dir):
    """A later release, in which one of the carried packages is gone."""
    tree = session_dir / "next"
    subprocess.run(["dpkg-deb", "--raw-extract", deb, tree], check=True)
    subprocess.run(["rm", "-r", tree / "usr/lib/gpu-runtime/pyroute2/ndb"], check=True)
    for path, line in (
        (tree / "DEBIAN/control", "Version: {}"),
        (tree / "usr/lib/gpu-runtime/gpu_runtime/__init__.py", '__version__ = "{}"'),
    ):
        path.write_text(re.sub(f"(?m)^{line.format('.*')}$", line.format("999.0"), path.read_text()))
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, f"{tree}.deb"], check=True)
    return f"{tree}.deb"


def assert_has_gpu_0(container, node):
    assert container.open_device(node.gpus[0]) in PERMITTED
    assert container.make_and_open_device(node.majors["nvidia"], node.gpus[1].minor) == errno.EPERM
    assert container.dlopen("libcuda.so.1").driver_version == node.driver_version
    assert node.gpus[0].uuid in container.sh("nvidia-smi -L")


def uncompiled(machine):
    sources = machine.path("/usr/lib/gpu-runtime").rglob("*.py")
    return [path for path in sources if not list(path.parent.glob(f"__pycache__/{path.stem}.*.pyc"))]


def run_fake_daemon(machine):
    machine.sh("cp /usr/bin/sleep /tmp/dockerd; /tmp/dockerd 1d >/dev/null 2>&1 &")


@clean
def test_it_installs_grants_a_gpu_and_purges_without_a_trace(machine, deb, node, start):
    machine.write(DOCKER, DOCKER_BEFORE)
    in_run = machine.sh("find /run")
    machine.sh(f"dpkg -i {deb}")
    assert uncompiled(machine) == []
    assert machine.sh("dpkg --verify gpu-runtime") == ""
    assert json.loads(machine.sh("gpu-runtime-ctl config --json"))["settings"]["keep-driver"]["value"] is True

    machine.use_node(node)
    machine.sh(f"echo 'keep-driver: true' >>{CONFIG}; {SET_UP_DOCKER}")
    assert json.loads(machine.path(DOCKER).read_text())["runtimes"]["nvidia"]["path"] == LAUNCHER
    assert machine.exists(KEPT)
    container = start(env=GPU_0)
    assert_has_gpu_0(container, node)
    container.delete()
    machine.sh("logrotate --force --state /tmp/state /etc/logrotate.d/gpu-runtime")
    assert container.id in machine.sh("cat /var/log/gpu-runtime.log.1")

    assert "warning" not in machine.sh("dpkg --purge gpu-runtime")
    assert machine.path(DOCKER).read_text() == DOCKER_BEFORE
    left = {
        path for path in machine.differences() if not path.startswith(("/var/lib/dpkg/", "/var/log/dpkg"))
    }
    assert left == {"/etc/docker", DOCKER}
    assert machine.sh("grep -rl gpu-runtime /var/lib/dpkg --exclude='*-old' || true") == ""
    assert machine.sh("find /run ! -path /run/runc") == in_run


def test_ordinary_containers_start_throughout_an_upgrade(machine, next_deb, node, start, make_bundle):
    machine.use_node(node)
    machine.write(DOCKER, DOCKER_BEFORE)
    machine.sh(SET_UP_DOCKER)
    before = {path: machine.path(path).read_text() for path in (DOCKER, CONFIG)}
    running, ordinary = start(env=GPU_0), make_bundle(args=["true"])
    run_ordinary = f"{LAUNCHER} run --bundle {ordinary.path} {ordinary.id}"

    with ThreadPoolExecutor() as pool:
        # One loop sees the shortest absence of the launcher, and the other that it works.
        loops = [
            pool.submit(machine.sh, f"until [ -e /tmp/done ]; do {step}; ran=yes; done; echo $ran")
            for step in (f"test -x {LAUNCHER}", run_ordinary)
        ]
        try:
            assert "warning" not in machine.sh(f"dpkg -i {next_deb}")
        finally:
            machine.sh("touch /tmp/done")
        assert [loop.result() for loop in loops] == ["yes\n", "yes\n"]

    assert "999.0" in machine.sh("gpu-runtime-ctl --version")
    assert not machine.exists("/usr/lib/gpu-runtime/pyroute2/ndb")
    assert uncompiled(machine) == []
    assert {path: machine.path(path).read_text() for path in before} == before
    assert_has_gpu_0(running, node)
    assert_has_gpu_0(start(env=GPU_0), node)
    machine.sh("dpkg --remove gpu-runtime")
    assert machine.path(DOCKER).read_text() == DOCKER_BEFORE
    assert not machine.exists(LAUNCHER)
    assert machine.exists(CONFIG)


def test_a_running_container_keeps_the_kept_driver_through_an_upgrade_and_a_purge(
    machine, next_deb, node, start
):
    machine.use_node(node)
    machine.sh(f"echo 'keep-driver: true' >>{CONFIG}; gpu-runtime-ctl install")
    running = start(env=GPU_0)
    # Unlike a mounted file, a mounted directory loses whatever the host deletes from it.
    [tree] = [
        mount["destination"]
        for mount in running.bundle.spec["mounts"]
        if mount["source"].startswith(KEPT) and machine.path(mount["source"]).is_dir()
    ]
    before = running.sh(f"find {tree} | sort")
    assert "libcuda.so.1" in before

    for command in (f"dpkg -i {next_deb}", "dpkg --purge gpu-runtime"):
        machine.sh(command)
        running.program = "runc"  # the launcher may have gone
        assert running.sh(f"find {tree} | sort") == before
        assert_has_gpu_0(running, node)


def test_an_upgrade_keeps_the_configuration_that_the_launchers_remember(machine, next_deb, node, start):
    machine.sh(f"GPU_RUNTIME_CONFIG={node.config} gpu-runtime-ctl install --bin-dir /usr/bin")
    machine.sh(f"GPU_RUNTIME_CONFIG=/nowhere.yaml dpkg -i {next_deb}")
    assert_has_gpu_0(start(env=GPU_0), node)


def test_the_help_and_the_hook_definition_name_the_packages_own_directory(machine):
    assert "(/usr/bin)" in machine.sh("gpu-runtime-ctl install --help")
    definition = json.loads(machine.path("/usr/share/gpu-runtime/gpu-runtime-hook.json").read_text())
    assert machine.exists(definition["hook"]["path"])


def test_a_running_engine_keeps_working_after_a_purge_until_the_next_boot(machine, node, start):
    machine.use_node(node)
    machine.sh(SET_UP_DOCKER)
    run_fake_daemon(machine)
    running = start(env=GPU_0)

    assert "until the next boot" in machine.sh("dpkg --purge gpu-runtime")
    assert not machine.exists(DOCKER)
    assert_has_gpu_0(running, node)
    assert running.exec("true").returncode == 0
    assert running.call("delete", "--force", running.id).returncode == 0
    assert start(env=GPU_0).nvidia_nodes() == set()


def test_installing_again_replaces_the_stand_in_for_good(machine, deb, node, start):
    machine.use_node(node)
    run_fake_daemon(machine)
    machine.sh(
        f"dpkg --remove gpu-runtime; dpkg -i {deb}; systemd-tmpfiles --remove --boot --prefix /usr/bin"
    )
    assert_has_gpu_0(start(env=GPU_0), node)


def test_no_entry_is_left_pointing_at_nothing_however_it_was_made(machine):
    machine.write(DOCKER, json.dumps({"runtimes": {"gpu": {"path": LAUNCHER}}}))
    machine.sh("gpu-runtime-ctl install --engine podman --bin-dir /usr/local/bin")
    machine.sh("dpkg --purge gpu-runtime")
    assert machine.sh("grep -rl gpu-runtime /etc /usr/local || true") == ""


def test_it_stays_installed_if_an_engine_cannot_be_restored(machine, node, start):
    machine.use_node(node)
    machine.sh(f"{SET_UP_DOCKER}; mount --bind -o ro /etc/docker /etc/docker")
    assert machine.run("dpkg", "--remove", "gpu-runtime").returncode != 0
    assert_has_gpu_0(start(env=GPU_0), node)
    machine.sh("umount /etc/docker; dpkg --remove gpu-runtime")
    assert not machine.exists(DOCKER)


@clean
def test_it_carries_nvidias_restrictions_over_and_yields_to_its_cdi_spec(machine, deb):
    machine.write(INCUMBENT, "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n")
    machine.write("/etc/cdi/nvidia.yaml", "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\n")
    machine.sh(f"dpkg -i {deb}; dpkg -i {deb}")
    report = json.loads(machine.sh("gpu-runtime-ctl config --json"))
    assert report["file"] == CONFIG
    assert report["settings"]["requests.accept-env-when-unprivileged"]["value"] is False
    assert report["settings"]["keep-driver"]["value"] is True
    assert machine.run("systemctl", "is-enabled", "gpu-runtime").stdout == "disabled\n"


@clean
def test_a_broken_config_toml_is_neither_hidden_nor_fatal(machine, deb):
    machine.write(INCUMBENT, "accept-nvidia-visible-devices-envvar-when-unprivileged = flase\n")
    assert INCUMBENT in machine.sh(f"dpkg -i {deb}")
    assert not machine.exists(CONFIG)
    machine.sh("dpkg --purge gpu-runtime")


def test_a_broken_configuration_stops_neither_an_upgrade_nor_a_removal(machine, next_deb, start):
    machine.write(CONFIG, "no-such-key: 1\n")
    assert "no-such-key" in machine.sh(f"dpkg -i {next_deb}")
    container = start()
    run_fake_daemon(machine)
    machine.sh("dpkg --remove gpu-runtime")
    assert container.exec("true").returncode == 0


@clean
def test_runc_may_be_installed_later(machine, deb, start):
    machine.sh(f"mv /usr/sbin/runc /tmp; dpkg -i {deb}; mv /tmp/runc /usr/sbin")
    assert start().sh("echo up") == "up\n"


def test_a_change_of_python_compiles_the_modules_again(machine):
    machine.sh("find /usr/lib/gpu-runtime -name '*.pyc' -delete")
    machine.sh("dpkg-trigger --by-package python3-minimal /usr/bin/python3; dpkg --triggers-only --pending")
    assert uncompiled(machine) == []
