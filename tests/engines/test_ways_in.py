"""A request means the same under every engine, and by every way in."""

import json
from functools import partial

import pytest

from tests.harness import ways_in
from tests.harness.archives import PLAIN_IMAGE
from tests.harness.engine_requests import (
    Setup,
    Way,
    cdi_annotation,
    cdi_device,
    each_way,
    gpus_flag,
    gpus_flag_under_runc,
    named_runtime,
    runc_binary,
    variable,
)
from tests.harness.engines import Containerd, CrunPodman, Docker, Podman, RootlessCrunPodman, RootlessPodman
from tests.harness.inspection import assert_has_exactly, assert_has_nothing, view_of
from tests.harness.parity import Case, assert_parity

CDI_ON_CRUN = Way(Setup(CrunPodman, "4.3", "v1"), cdi_device)

EVERY_WAY = (
    *(
        Way(Setup(Docker, version, cgroup, default=True), asking)
        for version in ("20.10", "26")
        for cgroup in ("v1", "v2")
        for asking in (variable, gpus_flag, gpus_flag_under_runc)
    ),
    *(
        Way(Setup(Docker, version), asking)
        for version in ("20.10", "26")
        for asking in (named_runtime, gpus_flag)
    ),
    Way(Setup(Docker, "26"), cdi_device),
    Way(Setup(Docker, "26", "v1", default=True), cdi_device),
    Way(Setup(Docker, "26", "v2", default=True), cdi_device),
    Way(Setup(Containerd, "1.6"), runc_binary),
    Way(Setup(Containerd, "1.6"), cdi_annotation),
    Way(Setup(Containerd, "1.7", "v2"), runc_binary),
    Way(Setup(Containerd, "2"), runc_binary),
    Way(Setup(Containerd, "2"), cdi_device),
    *(
        Way(setup, asking)
        for kind in (Podman, RootlessPodman)
        for setup, asking in (
            (Setup(kind, "4.3"), cdi_device),
            (Setup(kind, "4.3"), named_runtime),
            (Setup(kind, "5", "v2"), cdi_device),
            (Setup(kind, "5", "v2"), named_runtime),
        )
    ),
    Way(Setup(Podman, "4.3", "v2", default=True), cdi_device),
    Way(Setup(Podman, "4.3", "v2", default=True), variable),
    CDI_ON_CRUN,
    Way(Setup(RootlessCrunPodman, "4.3", "v1"), cdi_device),
)

WRAPPER = Way(Setup(Docker, "26", "v2", default=True), variable)
HOOK = Way(Setup(Docker, "26"), gpus_flag)
HOOK_ON_V2 = Way(Setup(Docker, "20.10", "v2", default=True), gpus_flag_under_runc)
CDI = Way(Setup(Podman, "4.3"), cdi_device)
CDI_THEN_WRAPPER = Way(Setup(Docker, "26", "v2", default=True), cdi_device)


@pytest.mark.parametrize(("devices", "indices"), [("1", [1]), ("all", range(8))], ids=["1", "all"])
@each_way(*EVERY_WAY)
def test_every_way_in_gives_exactly_the_gpus_asked_for(node, way, engine, devices, indices):
    assert_has_exactly(way.run(engine, devices), node, indices)


@each_way(WRAPPER, HOOK, CDI, CDI_THEN_WRAPPER)
def test_an_index_and_a_uuid_can_be_combined(node, way, engine):
    assert_has_exactly(way.run(engine, f"0,{node.gpus[5].uuid}"), node, [0, 5])


@each_way(WRAPPER, HOOK, CDI, CDI_THEN_WRAPPER)
def test_none_gives_the_driver_and_no_gpu(node, way, engine):
    assert_has_exactly(way.run(engine, "none"), node, [])


@pytest.mark.parametrize("devices", ["void", ""], ids=["void", "empty"])
@each_way(WRAPPER, HOOK)
def test_void_and_empty_give_nothing_whatever_the_image_says(node, way, engine, devices):
    assert_has_nothing(way.run(engine, devices), node)


@each_way(WRAPPER, HOOK, CDI)
def test_a_container_that_does_not_ask_gets_nothing(node, way, engine):
    assert_has_nothing(engine.run(image=PLAIN_IMAGE), node)


@each_way(WRAPPER)
def test_an_images_own_request_counts_under_the_default_runtime(node, way, engine):
    assert_has_exactly(engine.run(), node, range(8))


@each_way(HOOK, CDI)
def test_an_images_own_request_does_not_count_under_runc(node, way, engine):
    assert_has_nothing(engine.run(), node)


@each_way(WRAPPER, HOOK, CDI, Way(Setup(RootlessPodman, "4.3"), cdi_device))
def test_every_graphics_manifest_names_a_library_that_loads(node, way, engine):
    container = way.run(engine, "0", "--env", "NVIDIA_DRIVER_CAPABILITIES=compute,graphics")

    paths = container.sh("find /etc /usr/share -name '*nvidia*.json'").split()
    assert {"nvidia_icd.json", "10_nvidia.json"} <= {path.rpartition("/")[2] for path in paths}
    for path in paths:
        manifest = json.loads(container.read(path))
        assert container.dlopen((manifest.get("ICD") or manifest["layer"])["library_path"]), path
    assert container.dlopen(container.read("/etc/OpenCL/vendors/nvidia.icd").strip())
    assert container.listdir("/dev/dri") == {*node.gpus[0].drm_nodes, "by-path"}


@each_way(WRAPPER, HOOK, CDI, CDI_THEN_WRAPPER)
def test_a_read_only_container_gets_its_gpu_and_stays_read_only(node, way, engine):
    container = way.run(engine, "1", "--read-only")

    assert_has_exactly(container, node, [1])
    assert "Read-only file system" in container.run("touch /etc/new-file").output


@each_way(
    Way(Setup(Podman, "4.3"), named_runtime), CDI, CDI_ON_CRUN, Way(Setup(Podman, "5", "v2"), cdi_device)
)
def test_a_container_with_mapped_ids_gets_its_gpu(node, way, engine):
    engine.machine.copy_device_nodes()
    container = way.run(engine, "1", "--uidmap=0:100000:65536", "--gidmap=0:100000:65536")

    assert container.read("/proc/self/uid_map").split() == ["0", "100000", "65536"]
    assert_has_exactly(container, node, [1])
    assert container.sh("stat -c %u:%g /etc/ld.so.cache") == "0:0\n"


@pytest.mark.node("h100-mig")
@each_way(WRAPPER, HOOK, HOOK_ON_V2, CDI, CDI_THEN_WRAPPER, Way(Setup(Containerd, "1.6"), runc_binary))
def test_every_way_in_gives_exactly_the_mig_device_asked_for(node, way, engine):
    first, second = node.gpus[1].mig_devices[:2]

    assert_has_exactly(way.run(engine, "1:0"), node, [1], [first])
    assert_has_exactly(way.run(engine, second.uuid), node, [1], [second])


@pytest.mark.node("h100-mig")
@pytest.mark.parametrize("devices", ["all", "1"])
def test_the_ways_in_agree_on_a_partitioned_gpu(node, engine_for, devices):
    def run(way, devices, capabilities):
        return way.run(engine_for(way.setup), devices, "--env", f"NVIDIA_DRIVER_CAPABILITIES={capabilities}")

    case = Case(devices, "compute,utility")

    assert 1 in view_of(run(WRAPPER, *case), node).reachable
    for way_in, way in ((ways_in.PRESTART, HOOK), (ways_in.CDI, CDI)):
        assert_parity(way_in, case, run(way, *case), node, partial(run, WRAPPER))
