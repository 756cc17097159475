"""What Vulkan, EGL, OpenCL, OptiX, Xorg and the video libraries need beyond the libraries themselves."""

import errno
import json
import os
import re

import pytest

from tests.harness.bundles import bind_mount
from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.probe import PERMITTED
from tests.harness.specs import as_ordinary_user, asking_for

EGL_PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
MANIFESTS = (
    "/etc/vulkan/icd.d/nvidia_icd.json",
    "/etc/vulkan/implicit_layer.d/nvidia_layers.json",
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "/usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json",
    "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
)
OTHER_FILES = (
    "/usr/share/nvidia/nvoptix.bin",
    "/usr/share/X11/xorg.conf.d/10-nvidia.conf",
    f"{LIBRARY_DIRECTORY}/nvidia/xorg/nvidia_drv.so",
    f"{LIBRARY_DIRECTORY}/nvidia/xorg/libglxserver_nvidia.so",
    f"{LIBRARY_DIRECTORY}/gbm/nvidia-drm_gbm.so",
    f"{LIBRARY_DIRECTORY}/libGLX_indirect.so.0",
)


@pytest.mark.parametrize("capability", ["graphics", "display"])
def test_every_manifest_names_a_library_that_loads(run_container, capability):
    container = run_container(env=asking_for("0", capability))

    for path in MANIFESTS:
        manifest = json.loads(container.read(path))
        assert container.dlopen((manifest.get("ICD") or manifest["layer"])["library_path"]), path
    assert container.dlopen(container.read("/etc/OpenCL/vendors/nvidia.icd").strip())
    assert [path for path in OTHER_FILES if not container.exists(path)] == []


def test_compute_brings_opencl_and_nothing_of_graphics(run_container):
    container = run_container(env=asking_for("0"))

    assert container.dlopen(container.read("/etc/OpenCL/vendors/nvidia.icd").strip())
    assert list(filter(container.exists, (*MANIFESTS, *OTHER_FILES, EGL_PROFILE, "/dev/dri"))) == []


def test_video_libraries_are_where_their_loaders_look(run_container):
    container = run_container(env=asking_for("0", "video"))

    for name in (
        f"{LIBRARY_DIRECTORY}/vdpau/libvdpau_nvidia.so.1",
        "libnvidia-opticalflow.so",
        "libnvcuvid.so.1",
    ):
        assert container.dlopen(name), name
    assert container.open_device("/dev/nvidia-uvm") in PERMITTED


@pytest.mark.every_runtime
def test_a_user_can_open_the_drm_nodes_of_the_granted_gpus_and_there_are_no_others(node, run_container):
    container = run_container(env=asking_for("1,6", "graphics"), edit=as_ordinary_user)

    granted = (node.gpus[1], node.gpus[6])
    names = {name for gpu in granted for name in gpu.drm_nodes}
    assert container.listdir("/dev/dri") == {*names, "by-path"}
    assert all(container.open_device(f"/dev/dri/{name}") in PERMITTED for name in names)
    assert len(container.listdir("/dev/dri/by-path")) == len(names)
    for gpu in granted:
        for kind, name in zip(("card", "render"), gpu.drm_nodes, strict=True):
            paths = f"/dev/dri/by-path/pci-{gpu.bus_id}-{kind} /dev/dri/{name}"
            by_path, by_name = container.sh(f"stat -Lc %t:%T {paths}").split()
            assert by_path == by_name


@pytest.mark.node("h100-mig")
@pytest.mark.parametrize(("device", "expected"), [("3:0", (errno.ENOENT,)), ("3:1", PERMITTED)])
def test_only_a_mig_device_with_graphics_gets_drm_nodes(node, run_container, device, expected):
    container = run_container(env=asking_for(device, "graphics"))

    assert container.open_device(f"/dev/dri/{node.gpus[3].drm_nodes[1]}") in expected


@pytest.mark.parametrize(("devices", "indices"), [("0,5", (0, 5)), ("none", ())])
def test_the_egl_profile_shows_the_granted_gpus_by_minor(node, run_container, devices, indices):
    text = run_container(env=asking_for(devices, "graphics")).read(EGL_PROFILE)

    profile = json.loads(re.sub(r"0x\w+", lambda match: str(int(match[0], 16)), text))
    mask = sum(1 << node.gpus[index].minor for index in indices)
    assert profile["profiles"][0]["settings"] == ["EGLVisibleDGPUDevices", mask]
    assert profile["rules"] == [{"pattern": [], "profile": profile["profiles"][0]["name"]}]


def test_nothing_is_added_to_a_mounted_dri_directory(run_container, node, workdir):
    dri = node.root / "dev/dri"
    own = workdir / "dri"
    own.mkdir()
    for name in node.gpus[0].drm_nodes:
        os.link(dri / name, own / name)

    container = run_container(env=asking_for("0", "graphics"), mounts=[bind_mount(own, "/dev/dri")])

    assert container.listdir("/dev/dri") == set(node.gpus[0].drm_nodes)
