"""runsc has not run. By its source it dies of a hook that mounts in /proc, so its specs must have none."""

import json

import pytest

from tests.harness.specs import asking_for


@pytest.mark.private
@pytest.mark.parametrize(("is_installed", "mounts"), [(True, [False]), (False, [True])])
def test_the_proc_view_is_left_out_under_runsc(launcher, runtime, make_bundle, workdir, is_installed, mounts):
    if is_installed:
        (workdir / "runsc").symlink_to("/bin/true")
    launcher.configure({"runtimes": [str(workdir / "runsc"), str(runtime.path)]})

    spec = json.loads(launcher.run("--dry-run", "-b", make_bundle(env=asking_for("0")).path).stdout)

    assert spec["linux"]["devices"]
    assert ["--fstab" in hook["args"] for hooks in spec["hooks"].values() for hook in hooks] == mounts
