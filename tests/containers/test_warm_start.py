"""The caches: what a warm start is spared, and that nothing depends on them."""

import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.harness.caller import Caller
from tests.harness.fake_runc import read_handover
from tests.harness.specs import asking_for, gpu_minors

pytestmark = pytest.mark.private

TRAPPED = 97


@pytest.fixture
def create(node, fake_runc_launcher, make_bundle):
    """Create a container that asks for `devices`, and return the minors that it was allowed."""

    def create(devices):
        bundle = make_bundle(env=asking_for(devices))
        read_handover(fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id))
        return gpu_minors(bundle.spec, node)

    return create


@pytest.fixture
def trapped(workdir):
    """A caller whose Python exits on importing any installed package but ours."""
    trap = workdir / "trap/__init__.py"
    trap.parent.mkdir()
    trap.write_text(f"import posix; posix._exit({TRAPPED})\n")
    # __pycache__ is covered with the rest, which keeps the trap's bytecode out of the real one.
    return Caller(
        replaced=tuple(
            (entry, trap.parent if entry.is_dir() else trap)
            for entry in Path(sysconfig.get_path("purelib")).iterdir()
            if "gpu_runtime" not in entry.name and entry.suffix in ("", ".py")
            if entry.is_dir() or entry.suffix
        )
    )


def test_a_warm_start_imports_no_third_party_package(node, fake_runc_launcher, create, make_bundle, trapped):
    create("0")
    bundle = make_bundle(env=asking_for(f"1,{node.gpus[2].uuid}"))
    command = (fake_runc_launcher.path, "create", "--bundle", bundle.path, bundle.id)

    read_handover(trapped.run(*command))
    assert gpu_minors(bundle.spec, node) == {node.gpus[1].minor, node.gpus[2].minor}

    shutil.rmtree(fake_runc_launcher.state_dir)
    assert trapped.run(*command).returncode != 0, "the trap should catch a cold start"


def test_a_warm_start_does_not_start_nvml(node, create):
    create("0")
    when_cold = node.nvml_init_count()

    assert len(create("all")) == 8
    assert create(node.gpus[5].uuid) == {node.gpus[5].minor}
    assert node.nvml_init_count() == when_cold > 0


@pytest.mark.parametrize("content", [b"", b"\xff\x00 corrupt", b"[]"], ids=["empty", "noise", "wrong shape"])
def test_a_corrupt_cache_is_rebuilt(node, fake_runc_launcher, create, content):
    create("0")
    files = [path for path in fake_runc_launcher.state_dir.rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(content)

    assert create("1") == {node.gpus[1].minor}
    when_rebuilt = node.nvml_init_count()
    create("1")
    assert node.nvml_init_count() == when_rebuilt


def test_a_cache_that_others_can_write_is_not_trusted(node, fake_runc_launcher, create):
    create("0")
    before = node.nvml_init_count()
    for path in filter(Path.is_file, fake_runc_launcher.state_dir.rglob("*")):
        path.chmod(0o666)

    assert create("0") == {node.gpus[0].minor}
    assert node.nvml_init_count() > before


def test_a_state_directory_that_cannot_be_made_only_costs_time(node, fake_runc_launcher, create):
    fake_runc_launcher.configure({"state-dir": "/proc/absent/state"})
    assert create("0") == create("0") == {node.gpus[0].minor}
