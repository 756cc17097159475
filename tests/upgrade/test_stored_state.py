"""What a release left on a host goes on working after an upgrade, with nothing installed or generated again."""

import json

import pytest

from tests.upgrade.borrowed import (
    REPOSITORY,
    Machine,
    assert_driver_works,
    driver_version,
    eventually,
    host_version,
    open_gpus,
)
from tests.upgrade.host import FIRST_GPU, SECOND_GPU, asking_for, with_prestart_hook

pytestmark = pytest.mark.xdist_group("upgrade")

NEWER_DRIVER = "999.10.01"
FALLEN_OFF_THE_BUS = 79  # an XID whose fault lasts until a reboot

# JSON has no comments, so Docker's file has a layout that no serialiser would give back.
ENGINE_FILES = {
    "/etc/docker/daemon.json": (
        b'{\r\n\t"log-driver" : "local",\r\n'
        b'\t"runtimes": {"nvidia": {"path": "/opt/toolkit/runtime", "runtimeArgs": []}}\r\n}'
    ),
    "/etc/containerd/config.toml": (
        b"# Tuned for this rack.\nversion = 2  # not 3 yet\n\n"
        b'[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]\n'
        b"    # The default.\n    runtime_type = 'io.containerd.runc.v2'\n"
    ),
    "/usr/local/bin/nvidia-ctk": b"#!/bin/sh\necho the toolkit that was here first\n",
}
PODMAN_DROP_IN = "/etc/containers/containers.conf.d/99-gpu-runtime.conf"
INSTALL = (
    *("install", "--engine", "docker", "--engine", "containerd", "--engine", "podman"),
    *("--replace-nvidia", "--set-as-default", "--enable-cdi"),
)


def test_the_upgrade_replaces_the_releases_code_with_the_working_trees(installation):
    """Every other test would pass if pip, seeing the same version, had left the release in place."""

    def modules(package):
        return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}

    [installed] = installation.venv.glob("lib/*/site-packages/gpu_runtime")
    assert modules(installed) == modules(installation.release_source / "src/gpu_runtime")
    installation.upgrade()
    assert modules(installed) == modules(REPOSITORY / "src/gpu_runtime")


def test_containers_start_through_the_old_launchers_with_the_old_caches(host, runtime, run_container):
    def start_through_every_launcher():
        wrappers = ("gpu-runtime", "nvidia-container-runtime", "nvidia-container-runtime.cdi")
        ways_in = [{"program": host.bin_dir / name} for name in wrappers] + [
            {"program": runtime.path, "edit": with_prestart_hook(host.bin_dir / name)}
            for name in ("gpu-runtime-hook", "nvidia-container-runtime-hook")
        ]
        for way_in in ways_in:
            assert_driver_works(run_container(env=asking_for(FIRST_GPU), **way_in), host.node)
        assert run_container(program=host.wrapper).nvidia_nodes() == set()

    start_through_every_launcher()
    assert any(host.state_dir.iterdir())
    host.upgrade()

    start_through_every_launcher()
    assert host.node.gpus[FIRST_GPU].uuid in host.output("nvidia-container-cli", "info")
    assert {record["event"] for record in host.take_log()} == {"grant"}


def test_the_old_launcher_follows_an_edit_of_the_configuration(host, run_container):
    host.upgrade()
    host.configure({"requests": {"swarm-variables": ["DOCKER_RESOURCE_GPU"]}})

    container = run_container(program=host.wrapper, env={"DOCKER_RESOURCE_GPU": str(SECOND_GPU)})
    assert open_gpus(container, host.node) == {SECOND_GPU}


def test_doctor_accepts_the_old_launchers_and_cdi_spec(host):
    host.generate_cdi_spec()
    host.upgrade()

    findings = json.loads(host.run("gpu-runtime-ctl", "doctor", "--json").stdout)["findings"]
    verdicts = [finding for finding in findings if finding["check"] in ("config", "launchers", "cdi")]
    # Where the tests' Python is in root's home, doctor says so in place of `ok`, and only if all else is well.
    ids = {finding["id"].replace("launchers.root-only", "launchers.ok") for finding in verdicts}
    assert ids == {"config.ok", "launchers.ok", "cdi.ok"}, verdicts


def test_the_old_cdi_spec_and_its_hook_give_a_container_its_gpu(host, run_container):
    host.generate_cdi_spec()
    host.upgrade()

    host.ctl("cdi", "validate")
    assert "nvidia.com/gpu=1:0" in host.output("nvidia-ctk", "cdi", "list")
    container = run_container(program=host.wrapper, env=asking_for(f"nvidia.com/gpu={FIRST_GPU}"))
    assert_driver_works(container, host.node)
    # The spec's hook is what hides the other GPUs here.
    assert len(container.listdir("/proc/driver/nvidia/gpus")) == 1


def test_a_container_that_runs_through_the_upgrade_keeps_its_gpu(host, run_container):
    container = run_container(program=host.wrapper, env=asking_for(FIRST_GPU))
    host.upgrade()

    container.update()
    assert container.exec("true").returncode == 0
    assert_driver_works(container, host.node)
    holders = json.loads(host.ctl("ps", "--json"))["holders"]
    assert [holder["device"]["uuid"] for holder in holders] == [host.node.gpus[FIRST_GPU].uuid]


def test_an_old_edited_bundle_runs_as_it_is(host, runtime, make_bundle, run_container):
    bundle = make_bundle(env=asking_for(FIRST_GPU))
    run_container(bundle, program=host.wrapper).delete()
    host.upgrade()

    for program in (runtime.path, host.wrapper):
        container = run_container(bundle, program=program)
        assert_driver_works(container, host.node)
        container.delete()


@pytest.mark.parametrize("first_request", [FIRST_GPU, f"nvidia.com/gpu={FIRST_GPU}"])
def test_an_old_grant_is_taken_back_when_the_request_changes(host, make_bundle, run_container, first_request):
    host.generate_cdi_spec()
    moved, emptied = (make_bundle(env=asking_for(first_request)) for _ in range(2))
    unedited = emptied.spec
    for bundle in (moved, emptied):
        run_container(bundle, program=host.wrapper).delete()
    host.upgrade()

    moved.set_env(**asking_for(SECOND_GPU))
    container = run_container(moved, program=host.wrapper)
    assert open_gpus(container, host.node) == {SECOND_GPU}
    assert driver_version(container) == host.node.driver_version

    emptied.set_env(**asking_for(""))  # not `void`, which a CDI grant itself sets
    container = run_container(emptied, program=host.wrapper)
    assert (container.nvidia_nodes(), driver_version(container)) == (set(), None)
    assert emptied.spec["mounts"] == unedited["mounts"]
    assert emptied.spec["linux"]["resources"] == unedited["linux"]["resources"]


def test_the_kept_driver_serves_after_the_hosts_libraries_are_upgraded(host, run_container):
    kept = host.directory / "drivers"
    host.configure({"keep-driver": True, "keep-driver-dir": str(kept)})
    host.install()
    if not any(kept.glob("*/manifest.json")) and host.output("stat", "-fc", "%T", ".").strip() == "tmpfs":
        pytest.skip("the sandbox has no disk here")
    host.generate_cdi_spec()
    containers = [run_container(program=host.wrapper, env=asking_for(FIRST_GPU))]
    host.upgrade()

    host.node.simulate(f"node.install_driver({NEWER_DRIVER!r})")
    for request in (FIRST_GPU, f"nvidia.com/gpu={FIRST_GPU}"):
        containers.append(run_container(program=host.wrapper, env=asking_for(request)))
    assert f"{kept}/{host.node.driver_version}/trees/" in json.dumps(containers[1].bundle.spec["mounts"])

    host.install()  # as the next upgrade will
    for container in containers:
        assert_driver_works(container, host.node)


def test_a_stored_fault_still_holds(host):
    failed = {host.node.gpus[SECOND_GPU].uuid}
    with host.device_plugin() as (plugin, kubelet):
        plugin.wait_until_health_is_watched()
        host.node.simulate(f"node.inject_xid({SECOND_GPU}, {FALLEN_OFF_THE_BUS})")
        eventually(kubelet.unhealthy, failed)
    host.upgrade()

    with host.device_plugin() as (_, kubelet):
        assert kubelet.unhealthy() == failed

    # The simulated GPU itself works, so it was the file that told the plugin.
    host.ctl("undrain", SECOND_GPU)
    with host.device_plugin() as (_, kubelet):
        assert kubelet.unhealthy() == set()


def test_a_claim_is_still_prepared_and_can_be_unprepared(host, site, run_container):
    device = f"gpu-{host.node.gpus[FIRST_GPU].minor}"
    claim, rival = site.api.allocate(device), site.api.allocate(device)
    with host.dra_driver(site):
        [prepared] = site.prepare(claim)
    [cdi_name] = prepared.devices[0].cdi_device_ids
    host.upgrade()

    annotations = {"cdi.k8s.io/claim": cdi_name}
    container = run_container(program=host.wrapper, edit=lambda spec: spec.update(annotations=annotations))
    assert_driver_works(container, host.node)
    container.delete()

    with host.dra_driver(site):
        assert "is still prepared" in site.refusal(rival)
        site.api.down = True  # so that the answer can come only from the release's record
        assert site.prepare(claim) == [prepared]
        site.api.down = False

        assert site.unprepare(claim) == [""]
        assert site.leftovers() == []
        assert site.refusal(rival) == ""


@pytest.fixture
def machine(host):
    """A machine on which the release has set up three engines, in the usual places."""
    (host.directory / "machine").mkdir()
    machine = Machine(host.directory / "machine", host_version())
    try:
        machine.use_node(host.node)
        machine.environment["PATH"] += f":{host.installation.venv}/bin"
        for path, content in ENGINE_FILES.items():
            machine.path(path).write_bytes(content)
        machine.output("gpu-runtime-ctl", *INSTALL)
        assert all(content != ENGINE_FILES[path] for path, content in engine_files(machine).items())
        assert machine.path(PODMAN_DROP_IN).exists()
        yield machine
    finally:
        machine.close()


def engine_files(machine):
    return {path: machine.path(path).read_bytes() for path in ENGINE_FILES}


@pytest.mark.parametrize("install_again", [False, True], ids=["at once", "after install again"])
def test_uninstall_restores_the_bytes_that_the_release_replaced(host, machine, install_again):
    host.upgrade()

    if install_again:
        report = json.loads(machine.output("gpu-runtime-ctl", *INSTALL, "--json"))
        assert [engine["changed"] for engine in report["engines"]] == [False] * 3
        assert host.node.gpus[FIRST_GPU].uuid in machine.output("nvidia-container-cli", "info")
    machine.output("gpu-runtime-ctl", "uninstall")

    assert engine_files(machine) == ENGINE_FILES
    assert not machine.path(PODMAN_DROP_IN).exists()
    assert not machine.path("/usr/local/bin/gpu-runtime").exists()


def test_uninstall_undoes_the_releases_changes_in_a_file_that_was_edited_since(host, machine):
    later_edits = {"/etc/docker/daemon.json": b"\r\n", "/etc/containerd/config.toml": b"# A later note.\n"}
    for path, addition in later_edits.items():
        machine.path(path).write_bytes(machine.path(path).read_bytes() + addition)
    host.upgrade()

    machine.output("gpu-runtime-ctl", "uninstall")

    docker, containerd = (engine_files(machine)[path] for path in later_edits)
    assert json.loads(docker) == json.loads(ENGINE_FILES["/etc/docker/daemon.json"])
    original = ENGINE_FILES["/etc/containerd/config.toml"]
    assert containerd.split() == (original + b"# A later note.\n").split()
