"""The installed launcher: it needs nothing from its caller, and ordinary containers never reach Python."""

import shutil

import pytest

from tests.harness.caller import without_python
from tests.harness.fake_runc import read_handover
from tests.harness.probe import PERMITTED
from tests.harness.specs import asking_for, gpu_minors


def test_a_container_lives_and_dies_with_an_empty_environment(node, make_container):
    container = make_container(env=asking_for("0")).start(env={})

    assert container.open_device(node.gpus[0]) in PERMITTED
    assert container.dlopen("libcuda.so.1").driver_version == node.driver_version
    assert container.call("delete", "--force", container.id, env={}).returncode == 0
    assert container.call("state", container.id, env={}).returncode != 0


def test_a_useless_path_is_never_consulted(node, fake_runc_launcher, make_bundle):
    bundle = make_bundle(env=asking_for("0"))

    read_handover(
        fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id, env={"PATH": "/absent"})
    )

    assert gpu_minors(bundle.spec, node) == {node.gpus[0].minor}


def test_ordinary_containers_start_when_python_is_broken(make_container):
    container = make_container()
    container.caller = without_python()

    assert container.start().exec("echo", "alive").stdout == "alive\n"
    assert container.call("delete", "--force", container.id).returncode == 0


def test_a_gpu_container_does_not_start_when_python_is_broken(make_container):
    container = make_container(env=asking_for("0"))
    container.caller = without_python()

    assert container.refusal().status != 0
    assert container.call("state", container.id).returncode != 0


@pytest.mark.private
def test_a_new_runtime_takes_effect_without_install(fake_runc_launcher, fake_runc, make_bundle, workdir):
    ordinary, with_gpu = make_bundle(), make_bundle(env=asking_for("0"))
    calls = [("state", "ID"), ("create", "-b", ordinary.path, "ID"), ("create", "-b", with_gpu.path, "ID")]
    assert read_handover(fake_runc_launcher.run("state", "ID")).program == str(fake_runc)

    for number, call in enumerate(calls):
        successor = shutil.copy(fake_runc, workdir / f"successor{number}")
        fake_runc_launcher.configure({"runtimes": ["/absent/runc", str(successor)]})

        assert read_handover(fake_runc_launcher.run(*call)).program == str(successor)


@pytest.mark.private
def test_the_fast_path_comes_back_after_an_edit(fake_runc_launcher, fake_runc, make_bundle, workdir):
    successor = shutil.copy(fake_runc, workdir / "successor")
    fake_runc_launcher.configure({"runtimes": [str(successor)]})
    read_handover(fake_runc_launcher.run("state", "ID"))

    for call in (("state", "ID"), ("create", "-b", make_bundle().path, "ID")):
        assert read_handover(without_python().run(fake_runc_launcher.path, *call)).program == str(successor)


@pytest.mark.private
def test_an_edit_still_holds_after_a_reboot_empties_the_state_directory(
    fake_runc_launcher, fake_runc, workdir
):
    successor = shutil.copy(fake_runc, workdir / "successor")
    fake_runc_launcher.configure({"runtimes": [str(successor)]})
    read_handover(fake_runc_launcher.run("state", "ID"))

    shutil.rmtree(fake_runc_launcher.state_dir, ignore_errors=True)

    assert read_handover(fake_runc_launcher.run("state", "ID")).program == str(successor)


@pytest.mark.private
def test_the_runtime_is_never_the_launcher_itself(fake_runc_launcher, fake_runc, workdir):
    (workdir / "runc").symlink_to(fake_runc_launcher.path)
    fake_runc_launcher.configure(
        {"runtimes": [str(fake_runc_launcher.path), str(workdir / "runc"), str(fake_runc)]}
    )

    assert read_handover(fake_runc_launcher.run("state", "ID")).program == str(fake_runc)


@pytest.mark.private
def test_a_runtime_that_has_gone_is_named(install, fake_runc, workdir):
    runtime = shutil.copy(fake_runc, workdir / "short-lived")
    launcher = install(runtime)
    runtime.unlink()

    result = launcher.run("state", "ID")

    assert result.returncode == 1
    assert result.stderr.startswith("gpu-runtime: ")
    assert "short-lived" in result.stderr
