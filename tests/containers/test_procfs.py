"""/proc/driver/nvidia, which would otherwise describe every GPU of the host."""

import pytest

from tests.harness.specs import asking_for, privileged


def bus_address(gpu):
    """As procfs spells it: four digits of domain, in lower case."""
    return gpu.bus_id[-12:].lower()


@pytest.mark.every_runtime
def test_it_lists_only_the_containers_own_gpus(node, run_container):
    granted = node.gpus[2], node.gpus[5]
    container = run_container(env=asking_for("2,5"))

    assert container.listdir("/proc/driver/nvidia/gpus") == set(map(bus_address, granted))
    for gpu in granted:
        assert gpu.uuid in container.read(f"/proc/driver/nvidia/gpus/{bus_address(gpu)}/information")
    assert node.driver_version in container.read("/proc/driver/nvidia/version")


def test_it_tells_the_driver_not_to_make_device_nodes(node, run_container):
    on_host = (node.root / "proc/driver/nvidia/params").read_text()
    assert "ModifyDeviceFiles: 1" in on_host

    in_container = run_container(env=asking_for("0")).read("/proc/driver/nvidia/params")

    assert in_container == on_host.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0")


def test_it_cannot_be_written(run_container):
    container = run_container(env=asking_for("0"))

    assert "Read-only file system" in container.run(": >>/proc/driver/nvidia/params").output
    assert "Read-only file system" in container.run(": >/proc/driver/nvidia/new-file").output


def test_two_containers_each_see_their_own(node, run_container):
    containers = [run_container(env=asking_for(str(index))) for index in (0, 1)]

    for container, gpu in zip(containers, node.gpus, strict=False):
        assert container.listdir("/proc/driver/nvidia/gpus") == {bus_address(gpu)}


def test_the_one_hook_takes_nothing_from_the_image(run_container):
    hooks = run_container(env=asking_for("0")).bundle.spec["hooks"]

    [(stage, hook)] = [(stage, hook) for stage in hooks for hook in hooks[stage]]
    assert stage == "createContainer"
    assert hook["path"].startswith("/")
    assert hook["env"]


@pytest.mark.parametrize(("is_privileged", "is_masked"), [(True, False), (True, True), (False, False)])
def test_only_a_container_that_can_run_others_gets_no_view(run_container, is_privileged, is_masked):
    def edit(spec):
        if is_privileged:
            privileged(spec)
            spec["process"]["capabilities"]["bounding"].append("CAP_SETFCAP")  # to map root
        if not is_masked:
            del spec["linux"]["maskedPaths"], spec["linux"]["readonlyPaths"]

    container = run_container(env=asking_for("0"), edit=edit)

    can_nest = is_privileged and not is_masked
    assert (" /proc/driver" in container.read("/proc/self/mountinfo")) != can_nest
    nested = container.run("unshare -U -r -p -f -m mount -t proc proc /tmp")
    assert (nested.status == 0) == can_nest, nested.output


def test_a_container_without_procfs_gets_no_view(make_bundle, fake_runc_launcher):
    def drop_procfs(spec):
        spec["mounts"] = [mount for mount in spec["mounts"] if mount["type"] != "proc"]

    bundle = make_bundle(env=asking_for("0"), edit=drop_procfs)

    assert fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id).returncode == 0
    assert bundle.spec["linux"]["devices"]
    assert not any("--fstab" in hook["args"] for hooks in bundle.spec["hooks"].values() for hook in hooks)
