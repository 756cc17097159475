"""A spec that comes back from an earlier start with no grant record, or edited by hand, gets one grant again."""

import shutil

import pytest

from gpu_runtime.oci.editor import RECORD
from tests.harness.inspection import assert_driver_works
from tests.harness.specs import asking_for


def destinations(bundle):
    return sorted(mount["destination"] for mount in bundle.spec["mounts"])


@pytest.mark.parametrize("is_imported", [False, True])
def test_podmans_restore_keeps_the_driver_where_the_checkpoint_has_it(
    fake_runc_launcher, make_bundle, is_imported
):
    """Podman drops the fields that Go's struct lacks. After --import, the bundle is another container's."""
    first = make_bundle(env=asking_for("0", "all"))
    assert fake_runc_launcher.run("create", "-b", first.path, first.id).returncode == 0
    before, spec = destinations(first), first.spec
    bundle = make_bundle() if is_imported else first
    bundle.edit(lambda saved: (saved.clear(), saved.update(spec), saved.pop(RECORD)))
    if is_imported:
        shutil.rmtree(first.path / ".gpu-runtime")

    result = fake_runc_launcher.run("restore", "-b", bundle.path, bundle.id)

    assert result.returncode == 0, result.stderr
    assert destinations(bundle) == before
    assert bundle.spec["linux"] | {"devices": []} == spec["linux"] | {"devices": []}
    assert len(bundle.spec["hooks"]["createContainer"]) == 1
    assert str((bundle.rootfs / "usr/bin/nvidia-smi").readlink()) == "/usr/lib/nvidia-host/bin/nvidia-smi"
    assert (str(first.path) in bundle.config.read_text()) is not is_imported


@pytest.mark.matrix
@pytest.mark.parametrize("edited", [slice(-1, None), slice(0, 1), slice(None)], ids=["file", "dir", "all"])
def test_a_hand_edit_to_our_mounts_goes_with_the_grant(run_container, make_bundle, node, edited):
    bundle = make_bundle(env=asking_for("0"))
    original = bundle.spec
    run_container(bundle).delete()
    granted = destinations(bundle)

    def edit_by_hand(spec):
        ours = [mount for mount in spec["mounts"] if mount["destination"].startswith("/usr/lib/nvidia-host")]
        for mount in ours[edited]:
            mount["options"].append("noatime")
        spec["hooks"]["createContainer"][0]["timeout"] = 30

    bundle.edit(edit_by_hand)
    container = run_container(bundle)
    assert_driver_works(container, node)
    assert destinations(bundle) == granted
    container.delete()

    bundle.edit(edit_by_hand)
    bundle.set_env(NVIDIA_VISIBLE_DEVICES="void")
    run_container(bundle)
    assert (bundle.spec["mounts"], bundle.spec.get("hooks")) == (original["mounts"], None)
