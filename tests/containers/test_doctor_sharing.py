"""doctor's check of the directory in which rootless users record their holds."""

import subprocess

import pytest

from gpu_runtime.diagnostics.doctor.host import read_host
from gpu_runtime.diagnostics.doctor.sharing import check_user_holds
from gpu_runtime.node.holds import USERS_DIR
from tests.harness import kernel
from tests.harness.guides import read_block


@pytest.fixture
def directory(tmp_path):
    return tmp_path / USERS_DIR[1:]


@pytest.fixture
def check(tmp_path):
    def check(sharing=""):
        config = tmp_path / "config.yaml"
        config.write_text(f"version: 1\nhost-root: {tmp_path}\n{sharing}")
        return {finding.id: finding for finding in check_user_holds(read_host(str(config)))}

    return check


def test_a_missing_directory_matters_only_beside_a_rootless_engine(check, tmp_path, monkeypatch):
    exclusive = "sharing: {policy: exclusive}"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert check(exclusive) == {}

    (tmp_path / "podman").touch(0o755)
    assert check()["sharing.root-only"].status == "ok"
    finding = check(exclusive)["sharing.user-holds-missing"]
    assert finding.status == "warning"
    assert read_block("sharing.md", "fstab").strip() in finding.cure.replace(str(tmp_path), "")


@pytest.mark.parametrize(("mode", "fault"), [(0o755, "mode"), (0o777, "mode"), (0o1777, "unbounded")])
def test_a_directory_that_was_made_by_hand_is_reported(check, directory, mode, fault):
    directory.mkdir(parents=True)
    directory.chmod(mode)
    assert list(check()) == [f"sharing.user-holds-{fault}"]


def test_a_tmpfs_passes_until_it_is_full(in_sandbox, check, directory):
    directory.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=1777,nr_inodes=2", "tmpfs", directory], check=True)
    try:
        assert list(check()) == ["sharing.ok"]
        (directory / "litter").touch()
        assert list(check()) == ["sharing.user-holds-full"]
    finally:
        kernel.unmount(directory)
