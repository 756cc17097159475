"""--dry-run shows the edited spec and changes nothing."""

import json
import os
import shutil

import pytest

from tests.harness.caller import NOBODY, Caller
from tests.harness.fake_runc import read_handover
from tests.harness.specs import asking_for, gpu_minors


@pytest.fixture
def launcher(install, fake_runc):
    """Unlike `fake_runc_launcher`, it does not ask for the sandbox: a dry run needs no root."""
    return install(fake_runc)


@pytest.mark.parametrize(
    "line",
    [
        "--dry-run -b {bundle}",
        "--dry-run create --bundle {bundle} ID",
        "create --dry-run --bundle={bundle} ID",
        "--log-format json run -b {bundle} --dry-run ID",
    ],
)
def test_it_prints_the_spec_and_changes_nothing(node, launcher, make_bundle, line):
    bundle = make_bundle(env=asking_for("4"))
    before = bundle.snapshot()

    result = launcher.run(*line.format(bundle=bundle.path).split())

    assert result.returncode == 0, result.stderr
    assert gpu_minors(json.loads(result.stdout), node) == {node.gpus[4].minor}
    assert "libcuda.so.1" in result.stderr
    assert "ldconfig" in result.stderr
    assert bundle.snapshot() == before


def test_it_prints_what_a_real_run_writes(fake_runc_launcher, make_bundle):
    bundle = make_bundle(env=asking_for("all", "compute,utility"))
    predicted = json.loads(fake_runc_launcher.run("--dry-run", cwd=bundle.path).stdout)

    read_handover(fake_runc_launcher.run("create", bundle.id, cwd=bundle.path))

    assert bundle.spec == predicted


def test_with_no_request_it_prints_the_spec_as_it_is(launcher, make_bundle):
    bundle = make_bundle()
    assert json.loads(launcher.run("--dry-run", "-b", bundle.path).stdout) == bundle.spec


def test_it_refuses_what_a_real_run_would(launcher, make_bundle):
    result = launcher.run("--dry-run", "-b", make_bundle(env=asking_for("8")).path)

    assert (result.returncode, result.stdout) == (1, "")
    assert "NVIDIA_VISIBLE_DEVICES" in result.stderr


def test_with_no_rootfs_it_assumes_debian_and_says_so(node, launcher, make_bundle):
    bundle = make_bundle(env=asking_for("0"), edit=lambda spec: spec["root"].update(path="absent"))

    result = launcher.run("--dry-run", "-b", bundle.path)

    assert gpu_minors(json.loads(result.stdout), node) == {node.gpus[0].minor}
    assert "Debian" in result.stderr


@pytest.mark.private
def test_it_needs_no_root_and_no_runtime(request, node, install, fake_runc, make_bundle, workdir):
    user = Caller()
    if os.geteuid() == 0:
        request.getfixturevalue("in_sandbox")
        user = Caller(uid=NOBODY)
    runtime = shutil.copy(fake_runc, workdir / "runc")
    launcher = install(runtime)
    runtime.unlink()

    result = user.run(launcher.path, "--dry-run", "-b", make_bundle(env=asking_for("1")).path)

    assert result.returncode == 0, result.stderr
    assert gpu_minors(json.loads(result.stdout), node) == {node.gpus[1].minor}
