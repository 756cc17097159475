"""SELinux has never been on in a test, so these check what we ask of the kernel, and of the kubelet."""

import pytest
import yaml

from gpu_runtime.linux import identity, syscalls
from tests.harness import REPOSITORY
from tests.harness.forked_start import cdi_edit, held_namespace, rehearse
from tests.harness.specs import asking_for
from tests.harness.ways_in import CDI, PRESTART

LABEL = "system_u:object_r:container_file_t:s0:c12,c345"


@pytest.mark.parametrize(("way", "is_on"), [(PRESTART, True), (CDI, True), (PRESTART, False)])
def test_a_hooks_tmpfs_has_the_containers_label(launcher, fake_runc, make_bundle, node, workdir, way, is_on):
    bundle = make_bundle(env=asking_for("0"), edit=cdi_edit(node))
    bundle.edit(lambda spec: spec["linux"].update(mountLabel=LABEL))
    asked, mount = workdir / "asked", syscalls.mount

    def mount_with_no_label(source, target, filesystem="", flags=0, data=""):
        if filesystem == "tmpfs" and data.startswith("mode=755,size=1m"):
            with asked.open("a") as lines:
                print(data, file=lines)
        mount(source, target, filesystem, flags, data.partition(",context=")[0])

    def stand_in_for_the_kernel():
        syscalls.mount, identity.has_selinux = mount_with_no_label, lambda: is_on
        pytest.MonkeyPatch().setattr("gpu_runtime.linux.cgroups.allow_devices", lambda *_: None)

    with held_namespace(bundle) as pid:
        assert rehearse(way, launcher, fake_runc, bundle, pid, first=stand_in_for_the_kernel) is None

    # The driver's directory and the /proc view; under CDI, which grants graphics, the Vulkan manifests too.
    count = 3 if way == CDI else 2
    # The spelling is runc's (opencontainers/selinux, FormatMountLabel).
    assert asked.read_text().splitlines() == ["mode=755,size=1m" + f',context="{LABEL}"' * is_on] * count


@pytest.mark.parametrize("folder", ["base", "dra"])
def test_a_daemon_set_may_make_its_socket(folder):
    manifest = yaml.safe_load((REPOSITORY / "packaging/kubernetes" / folder / "daemon-set.yaml").read_text())
    [container] = manifest["spec"]["template"]["spec"]["containers"]
    assert container["securityContext"]["seLinuxOptions"] == {"type": "spc_t"}
