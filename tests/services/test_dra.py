"""The DRA driver, as the kubelet and the API server see it."""

import base64
import contextlib
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from gpu_runtime.cdi.registry import load_registry
from gpu_runtime.kubernetes.common.podresources import list_resources
from gpu_runtime.simulator import build_node
from tests.harness.waiting import wait_for, wait_for_value
from tests.services.dra import DRIVER, NODE, Site
from tests.services.kubelet import GPU


def name_of(gpu):
    return f"gpu-{gpu.minor}"


def nodes_of(spec):
    return [[each["path"] for each in device["containerEdits"]["deviceNodes"]] for device in spec["devices"]]


@pytest.mark.node("h100-mig")
def test_gpus_and_mig_devices_are_published_and_prepared_under_nvidias_names(node, site):
    driver = site.start()
    wait_for_value(lambda: driver.get("/readyz"), (200, "ok\n"))
    assert (site.info.type, site.info.name, site.info.supported_versions) == (
        "DRAPlugin",
        DRIVER,
        ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth"],
    )
    [document] = site.api.slices.values()
    assert document["metadata"]["ownerReferences"][0]["uid"] == "node-uid"
    assert document["spec"]["pool"] == {"name": NODE, "generation": 1, "resourceSliceCount": 1}

    devices, whole, split = site.api.devices(), node.gpus[0], node.gpus[1]
    assert len(devices) == 8
    assert name_of(split) not in devices
    assert (
        devices[name_of(whole)]["attributes"].items()
        >= {
            "type": {"string": "gpu"},
            "uuid": {"string": whole.uuid},
            "architecture": {"string": "Hopper"},
            "brand": {"string": "Nvidia"},
            "cudaComputeCapability": {"version": "9.0.0"},
        }.items()
    )
    [mig] = [name for name in devices if name.startswith(f"{name_of(split)}-mig-3g40gb-9-")]
    assert devices[mig]["attributes"]["parentUUID"] == {"string": split.uuid}
    assert devices[mig]["attributes"]["profile"] == {"string": "3g.40gb"}
    start = int(mig.rpartition("-")[2])
    assert set(devices[mig]["capacity"]) == {
        *("memory", "multiprocessors", "copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines"),
        *(f"memorySlice{start + each}" for each in range(4)),
    }
    assert any("-mig-1g20gb-gfx-" in name for name in devices)

    claim = site.api.allocate(name_of(whole), mig, request="gpu/large")
    [answer] = site.prepare(claim)
    assert [(each.request_names, each.pool_name, each.cdi_device_ids) for each in answer.devices] == [
        (["gpu"], NODE, [f"k8s.{DRIVER}/claim={claim.uid}-{name}"]) for name in (name_of(whole), mig)
    ]
    assert site.prepare(claim) == [answer]
    assert list(load_registry((str(site.cdi),)).specs) == [str(site.spec_path(claim))]
    of_whole, of_mig = nodes_of(site.spec(claim))
    assert of_whole[0] == f"/dev/nvidia{whole.minor}"
    assert [path.rstrip("0123456789") for path in of_mig] == [
        "/dev/nvidia",
        *["/dev/nvidia-caps/nvidia-cap"] * 2,
    ]
    assert 'claims_total{call="prepare",result="done"} 2' in driver.get("/metrics")[1]

    site.api.claims.clear()
    assert site.unprepare(claim) == site.unprepare(claim) == [""]
    assert site.leftovers() == []
    assert site.api.writes == 1
    assert driver.stop() == 0
    assert not site.registrar.exists()


def opaque(source="FromClaim", requests=(), driver=DRIVER, **parameters):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"} | parameters
    return {"source": source, "requests": requests, "opaque": {"driver": driver, "parameters": parameters}}


def test_each_claim_has_its_own_outcome(site):
    site.start()
    api, mps = site.api, {"strategy": "MPS"}
    long = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
    gone, replaced, unallocated, escaping = (api.allocate("gpu-7") for _ in range(4))
    del api.claims[gone.name], api.claims[unallocated.name]["status"]
    replaced.uid, escaping.uid = "another", "../../escape"
    cases = [
        (api.allocate("gpu-0"), ""),
        (api.allocate("gpu-0"), "is still prepared for the claim"),
        (api.allocate("gpu-0", "gpu-1", adminAccess=True), ""),
        (api.allocate("gpu-1", config=[opaque(sharing={"strategy": "TimeSlicing"})]), ""),
        (api.allocate("gpu-2", config=[opaque(), opaque("FromClass", sharing=mps)]), ""),
        (api.allocate("gpu-3", config=[opaque(driver="nic.example.com", kind="Nic")]), ""),
        (api.allocate("gpu-4", config=[opaque(requests=["other"], sharing=mps)]), ""),
        (api.allocate("nic-0", driver="nic.example.com"), ""),
        (api.allocate("gpu-7", config=[opaque(sharing=mps)]), "gpu-mps-supervisor is not running"),
        (api.allocate("gpu-7", config=[opaque(sharing=long)]), "gpu-mps-supervisor is not running"),
        (api.allocate("gpu-7", config=[opaque(sharing="yes")]), "sharing must be a section"),
        (api.allocate("gpu-7", config=[opaque(shareing={})]), "no key 'parameters.shareing'"),
        (
            api.allocate("gpu-7", config=[opaque(kind="VfioDeviceConfig")]),
            "but it is the text 'VfioDeviceConfig'",
        ),
        (api.allocate("gpu-7", config=[opaque(apiVersion="v2")]), "apiVersion"),
        (api.allocate("gpu-7", config=[opaque(requests=["gpu"], kind="MigDeviceConfig")]), "Use a GpuConfig"),
        (api.allocate("gpu-7", pool="node-b"), "--node-name"),
        (api.allocate("gpu-9"), "no longer offers"),
        (gone, "cannot get the ResourceClaim"),
        (replaced, "has been replaced"),
        (unallocated, "not allocated"),
        (escaping, "not the UID of a claim"),
    ]
    claims = [claim for claim, _ in cases]
    for (claim, words), answer in zip(cases, site.prepare(*claims), strict=True):
        assert words in answer.error if words else not answer.error
        assert site.spec_path(claim).exists() == bool(answer.devices)
        assert not (answer.error and answer.devices)

    api.down = True
    assert [bool(each.error) for each in site.prepare(claims[0], claims[1])] == [False, True]
    assert not any(site.unprepare(*claims[:-1]))
    assert site.leftovers() == []


def test_state_is_never_trusted_over_the_node_and_a_corrupt_file_is_set_aside(site):
    first = site.start()
    claims = rebooted, corrupt, newer, abandoned, running = [site.api.allocate(f"gpu-{n}") for n in range(5)]
    answers, specs = site.prepare(*claims), [site.spec(each) for each in claims]
    site.spec_path(rebooted).write_text("{}")
    assert site.prepare(rebooted) == answers[:1]
    assert site.spec(rebooted) == specs[0]
    first.stop()

    def edit(claim, **fields):
        path = site.state / f"{claim.uid}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    shutil.rmtree(site.cdi)
    edit(rebooted, boot_id="earlier")
    edit(abandoned, boot_id="earlier")
    edit(newer, version=2)
    (site.state / f"{corrupt.uid}.json").write_bytes(b'{"vers\xff')
    second = site.start()
    wait_for(site.spec_path(running).exists)
    assert second.said(f"set aside as {site.state}/{corrupt.uid}.json.corrupt")
    assert second.said("it has version '2'")
    assert site.prepare(rebooted, corrupt) == answers[:2]
    assert [site.spec(each) for each in (rebooted, corrupt, running)] == [specs[0], specs[1], specs[4]]
    successor = site.api.allocate("gpu-3")
    assert site.refusal(successor) == ""
    assert not any(site.unprepare(*claims, successor))
    assert site.leftovers() == []
    assert site.api.writes == 2  # one for each of the two starts


def test_a_bug_in_making_a_spec_is_not_blamed_on_the_hardware(site):
    site.start(
        prelude="from gpu_runtime.cdi import generate; generate.accelerator_devices = lambda *_: {}['x']"
    )
    message = site.refusal(site.api.allocate("gpu-0"))
    driver = site.drivers.pop()  # the fixture allows no internal error
    driver.stop()
    assert "internal error" in message
    assert "dmesg" not in message
    assert site.leftovers() == []  # a record would hold the GPU


# Kills the driver just before a file whose path holds the words in the file `trap` is put in place or removed.
TRAP = """
import os, pathlib, sys
def spring(event, arguments, trap=pathlib.Path({!r})):
    if event in ("os.rename", "os.remove") and trap.exists():
        wanted, words = trap.read_text().split()
        if event == wanted and words in str(arguments[event == "os.rename"]):
            trap.unlink()
            os.kill(os.getpid(), 9)
sys.addaudithook(spring)
"""


@pytest.mark.exhaustive
def test_a_crash_at_any_step_is_finished_by_the_next_call(site):
    trap, claim = site.root / "trap", site.api.allocate("gpu-0")
    prelude = TRAP.format(str(trap))
    driver = site.start(prelude=prelude)
    for call, step in [
        (site.prepare, "os.rename /claims/"),
        (site.prepare, "os.rename -claim_"),
        (site.unprepare, "os.remove -claim_"),
        (site.unprepare, "os.remove /claims/"),
    ]:
        trap.write_text(step)
        with pytest.raises(grpc.RpcError):
            call(claim)
        assert driver.process.wait(30) == -signal.SIGKILL
        driver = site.start(prelude=prelude)
        if call == site.prepare:
            assert site.refusal(claim) == ""
            assert nodes_of(site.spec(claim))[0][0] == "/dev/nvidia0"
        assert site.unprepare(claim) == [""]
        assert site.leftovers() == []
        if step != "os.rename /claims/":
            site.prepare(claim)


@pytest.mark.private
def test_prepare_follows_a_driver_that_is_replaced(node, site):
    site.start("--include=0", "--include=1")
    held, claim = (site.api.allocate(name_of(gpu)) for gpu in node.gpus[:2])
    assert site.refusal(held) == ""
    node.load_driver(None)
    assert "driver is not loaded" in site.refusal(claim)
    wait_for_value(site.api.devices, {})

    node.install_driver("580.65.06")
    node.load_driver("580.65.06", new_majors=True)
    assert site.refusal(claim) == ""
    edits = site.spec(claim)["containerEdits"]
    assert any(each["hostPath"].endswith("libcuda.so.580.65.06") for each in edits["mounts"])
    wait_for_value(lambda: site.spec(held)["containerEdits"], edits)
    versions = [{"version": "580.65.6"}] * 2
    wait_for_value(
        lambda: [each["attributes"]["driverVersion"] for each in site.api.devices().values()], versions
    )


@pytest.mark.private
@pytest.mark.node("h100-mig")
@pytest.mark.exhaustive
def test_slices_follow_deletion_mig_and_faults(node, site):
    driver = site.start("--health-quiet-period=0.1")
    api, devices = site.api, site.api.devices()
    api.wipe()
    wait_for_value(api.devices, devices)
    assert api.specs()[0]["pool"]["generation"] == 2

    whole = node.gpus[0]
    node.inject_xid(0, 79)
    wait_for_value(lambda: whole.uuid in api.uuids(), False)
    assert "unhealthy: XID 79" in site.refusal(api.allocate(name_of(whole)))
    assert site.refusal(api.allocate(name_of(whole), adminAccess=True)) == ""
    assert (node.root / f"run/gpu-runtime-node/faults/{whole.uuid}.xid.json").exists()

    stale = api.allocate(next(name for name in devices if "2g20gb" in name))
    node.set_mig(1, ["7g.80gb"])
    node.set_mig(3, None)
    assert "no longer offers" in site.refusal(stale)
    expected = {f"{name_of(node.gpus[1])}-mig-7g80gb-0-0", *map(name_of, node.gpus[2:])}
    wait_for_value(lambda: set(api.devices()), expected)

    node.set_fault(2, "lost")
    wait_for_value(lambda: set(api.devices()), expected - {name_of(node.gpus[2])})
    assert site.refusal(api.allocate(name_of(node.gpus[3]))) == ""
    node.set_fault(2, None)
    wait_for_value(lambda: set(api.devices()), expected)

    site.register("too old")
    assert "did not register the driver: too old" in driver.get("/readyz")[1]
    site.registrar.unlink()
    wait_for(site.registrar.exists)
    site.register()
    wait_for_value(lambda: driver.get("/readyz")[0], 200)


@pytest.mark.exhaustive
def test_a_large_pool_is_split_and_mended_when_no_event_tells_of_a_loss(workdir, in_sandbox):
    node = build_node(workdir / "node", "h100-mig", gpu_count=19)
    for index in range(19):
        node.set_mig(index, ["1g.10gb"] * 7, create_nodes=False)
    with contextlib.closing(Site(node, workdir)) as site:

        def pools():
            found = site.api.specs()
            return sorted(
                (len(s["devices"]), s["pool"]["generation"], s["pool"]["resourceSliceCount"]) for s in found
            )

        driver = site.start("--reconcile-interval=0.1")
        wait_for_value(pools, [(5, 1, 2), (128, 1, 2)])
        assert len(site.api.devices()) == 133
        site.api.down = True
        wait_for(lambda: "cannot list ResourceSlices" in driver.get("/readyz")[1])
        site.api.slices.popitem()
        site.api.down = False
        wait_for_value(pools, [(5, 2, 2), (128, 2, 2)])
        node.set_mig(0, [])
        wait_for_value(lambda: [(size, count) for size, _, count in pools()], [(126, 1)])


def test_it_and_the_device_plugin_never_offer_the_same_gpu(node, site, kubelet, start, configure):
    site.plugin_dir = kubelet.directory
    driver = site.start("--include=0", f"--include={node.gpus[1].uuid}")
    kubelet.stop()
    for each in kubelet.directory.iterdir():
        each.unlink(missing_ok=True)
    kubelet.start()
    greedy, twin = start(wait=False, devices={"exclude": ["0"]}), site.launch()
    assert (greedy.process.wait(30), twin.process.wait(30)) == (1, 1)
    assert greedy.said(f"gpu-dra-driver already offers GPU 1 ({node.gpus[1].uuid}). Stop it")
    assert twin.said("another gpu-dra-driver")
    assert kubelet.registrations == []

    plugin = start(devices={"exclude": ["0", "1"]})
    configure()
    wait_for(lambda: plugin.said("already offers GPU 0"))
    assert kubelet.capacity() == {GPU: 6}

    driver.stop()
    plugin.process.send_signal(signal.SIGHUP)
    wait_for_value(kubelet.capacity, {GPU: 8})
    late = site.launch("--include=2")
    assert late.process.wait(30) == 1
    assert late.said("gpu-device-plugin already offers GPU 2")
    assert site.api.writes == 1


@pytest.mark.node("h100-mig")
@pytest.mark.exhaustive
def test_the_plugin_leaves_out_the_gpus_that_claims_still_have(node, site, kubelet, start):
    site.plugin_dir = kubelet.directory
    driver = site.start()
    whole, split, watched, rebooted = node.gpus
    instance, other = (
        next(name for name in site.api.devices() if name.startswith(f"{name_of(gpu)}-mig-"))
        for gpu in (split, rebooted)
    )
    claims = [site.api.allocate(each) for each in (name_of(whole), instance, other)]
    site.prepare(*claims, site.api.allocate(name_of(watched), adminAccess=True))
    driver.stop()
    record = site.state / f"{claims[2].uid}.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"boot_id": "earlier"}))

    plugin = start(settings={"kubernetes": {"root-dir": str(site.root)}})
    assert set(kubelet.ids()) == {watched.uuid, rebooted.uuid}
    wait_for(lambda: plugin.said(f"not offered yet: it is prepared for the claim default/{claims[1].name}."))

    # The driver overlaps, but has to stay so that the claims' pods can end.
    driver = site.start()
    wait_for(lambda: "gpu-device-plugin already offers GPU 2" in driver.get("/readyz")[1])
    wait_for_value(site.api.devices, {})
    assert "already offers" in site.refusal(site.api.allocate(name_of(watched)))
    assert site.unprepare(claims[0]) == [""]
    wait_for_value(lambda: set(kubelet.ids()), {whole.uuid, watched.uuid, rebooted.uuid})


def write_checkpoint(site, **ids_by_pod):
    entries = [
        {"PodUID": uid, "ContainerName": "main", "DeviceIDs": {"0": ids}} for uid, ids in ids_by_pod.items()
    ]
    site.plugin_dir.mkdir(exist_ok=True)
    path = site.plugin_dir / "kubelet_internal_checkpoint"
    path.write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    return path


@pytest.mark.node("h100-mig")
@pytest.mark.exhaustive
def test_the_driver_leaves_out_the_gpus_that_a_plugins_pods_still_have(node, site):
    shared, split, left, unused = node.gpus
    write_checkpoint(
        site, a=[f"{shared.uuid}::2"], b=[split.mig_devices[0].uuid], gone=[left.uuid], c=["nic"]
    )
    for uid in "abc":
        (site.root / "pods" / uid).mkdir(parents=True)

    driver = site.start()
    free = {left.uuid, *(each.uuid for each in unused.mig_devices)}
    assert site.api.uuids() == free
    assert "no longer offers" in site.refusal(site.api.allocate(name_of(shared)))
    wait_for(lambda: driver.said("is not offered yet: a device plugin gave it to the pod with UID a."))
    assert "gpus_withheld 2.0" in driver.get("/metrics")[1]

    (site.root / "pods/a").rmdir()
    wait_for_value(site.api.uuids, free | {shared.uuid})


@pytest.mark.node("rtx3050")
@pytest.mark.parametrize(
    ("cut", "words"),
    [pytest.param(None, "check --kubelet-root-dir", marks=pytest.mark.exhaustive), (-3, "cannot be read")],
)
@pytest.mark.exhaustive
def test_a_gpu_that_may_be_in_use_is_not_offered(node, site, cut, words):
    path = write_checkpoint(site, a=[node.gpus[0].uuid])
    path.write_bytes(path.read_bytes()[:cut])

    driver = site.launch()
    wait_for(site.registrar.exists)
    site.register()
    wait_for(lambda: words in driver.get("/readyz")[1])
    assert site.api.devices() == {}

    path.unlink()
    wait_for_value(site.api.uuids, {node.gpus[0].uuid})
    wait_for_value(lambda: driver.get("/readyz")[0], 200)


@pytest.mark.exhaustive
def test_nothing_is_published_until_the_kubelet_has_registered_the_driver(node, site):
    driver = site.launch("--reconcile-interval=0.1")
    wait_for(site.registrar.exists)
    # The slices of a driver that starts later show that the first has had the time.
    with contextlib.closing(Site(node, site.root.parent)) as other:
        other.start()
    assert driver.get("/readyz")[0] == 503
    assert site.api.slices == {}

    site.register()
    wait_for_value(lambda: len(site.api.devices()), 8)


def part(number, *contents):
    data = b"".join(each.encode() if isinstance(each, str) else each for each in contents)
    return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data


@contextlib.contextmanager
def pod_resources(site, answer):
    methods = {"List": grpc.unary_unary_rpc_method_handler(lambda *_: answer)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)]
    )
    (site.root / "pod-resources").mkdir()
    server.add_insecure_port(f"unix:{site.root}/pod-resources/kubelet.sock")
    server.start()
    try:
        yield
    finally:
        server.stop(None)


def test_a_pod_that_is_admitted_after_the_start_and_has_no_directory_keeps_its_gpu(node, site):
    gpu = node.gpus[0]
    driver = site.start("--reconcile-interval=600")
    (site.root / "pods").mkdir()
    write_checkpoint(site, a=[gpu.uuid])
    claim = site.api.allocate(name_of(gpu))

    pod = part(1, part(1, "late"), part(2, "team"), part(3, part(2, part(1, GPU), part(2, gpu.uuid))))
    with pod_resources(site, pod):
        assert site.refusal(site.api.allocate(name_of(gpu), adminAccess=True)) == ""
        assert "is not free: a device plugin gave it to the pod team/late." in site.refusal(claim)
        wait_for_value(lambda: gpu.uuid in site.api.uuids(), False)
    assert site.refusal(claim) == ""
    wait_for(lambda: driver.said("the kubelet does not answer"))
    assert driver.said("(UNAVAILABLE: ")


@pytest.mark.parametrize("own_ids", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_a_gpu_is_withdrawn_when_a_plugin_that_takes_no_lock_gives_it_out(node, site, own_ids):
    gpu = node.gpus[0]
    site.start("--reconcile-interval=0.2")
    (site.root / "pods/a").mkdir(parents=True)

    path = write_checkpoint(site, a=["slot-0" if own_ids else gpu.uuid])
    if own_ids:
        checkpoint = json.loads(path.read_text())
        answer = part(1, part(1, "NVIDIA_VISIBLE_DEVICES"), part(2, gpu.uuid))
        checkpoint["Data"]["PodDeviceEntries"][0]["AllocResp"] = base64.b64encode(answer).decode()
        path.write_text(json.dumps(checkpoint))

    wait_for_value(site.api.uuids, {each.uuid for each in node.gpus[1:]})


@pytest.mark.private
@pytest.mark.node("h100-mig")
@pytest.mark.exhaustive
def test_a_gpus_pod_is_found_when_its_gpu_recovers(node, site):
    instance = node.gpus[1].mig_devices[0]
    write_checkpoint(site, a=[instance.uuid])
    (site.root / "pods/a").mkdir(parents=True)
    node.set_fault(1, "lost")
    driver = site.start("--health-quiet-period=0.1")

    node.set_fault(1, None)

    wait_for(lambda: driver.said("gave it to the pod with UID a."))
    assert instance.uuid not in site.api.uuids()


@pytest.mark.parametrize("cause", ["in-use", pytest.param("--exclude=0", marks=pytest.mark.exhaustive)])
def test_a_prepared_claim_keeps_a_gpu_that_is_withheld_from_new_ones(node, site, cause):
    gpu, driver = node.gpus[0], site.start()
    claim = site.api.allocate(name_of(gpu))
    answer, spec = site.prepare(claim), site.spec(claim)
    driver.stop()
    site.spec_path(claim).unlink()
    if cause == "in-use":
        write_checkpoint(site, a=[gpu.uuid])

    site.start(*[cause] * (cause != "in-use"))

    wait_for_value(lambda: gpu.uuid in site.api.uuids(), False)
    assert site.spec(claim) == spec
    assert site.prepare(claim) == answer
    assert "no longer offers" in site.refusal(site.api.allocate(name_of(gpu)))


def test_the_plugin_leaves_out_a_gpu_whose_claim_it_cannot_read(node, site, kubelet, start):
    site.state.mkdir(parents=True)
    record = site.state / "later.json"
    record.write_text(json.dumps({"version": 2, "gpus": [node.gpus[0].uuid]}))

    plugin = start(settings={"kubernetes": {"root-dir": str(site.root)}})

    assert kubelet.ids() == [gpu.uuid for gpu in node.gpus[1:]]
    assert plugin.metric("gpus_withheld") == 1
    wait_for(lambda: plugin.said(f"{record} cannot be read: it has version '2'"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("emptied", [False, True], ids=["another-version", "empty"])
def test_the_plugin_waits_for_a_claim_whose_record_the_driver_has_set_aside(
    node, site, kubelet, start, emptied
):
    driver, claim = site.start(), site.api.allocate(name_of(node.gpus[0]))
    assert site.refusal(claim) == ""
    driver.stop()
    record = site.state / f"{claim.uid}.json"
    record.write_text("" if emptied else json.dumps(json.loads(record.read_text()) | {"version": 2}))
    site.start("--include=7")
    assert not record.exists()

    settings = {"kubernetes": {"root-dir": str(site.root)}}
    plugin = start(devices={"exclude": ["7"]}, settings=settings, wait=not emptied)

    wait_for(lambda: plugin.said(f"{record}.corrupt cannot be read"))
    assert plugin.metric("gpus_withheld") == (7 if emptied else 1)
    assert not any(site.unprepare(claim))
    wait_for_value(lambda: plugin.metric("gpus_withheld"), 0)


def test_claims_are_resolved_to_uuids_for_ps(node, site):
    def container(name, driver, cdi_id):
        return part(3, part(1, name), part(5, part(4, part(1, part(1, cdi_id)), part(2, driver))))

    site.start("--include=0")
    [answer] = site.prepare(site.api.allocate(name_of(node.gpus[0])))
    pod = part(
        1,
        part(1, "pod"),
        part(2, "default"),
        container("ours", DRIVER, answer.devices[0].cdi_device_ids[0]),
        container("nic", "nic.example.com", "example.com/nic=0"),
        container("unknown", DRIVER, f"k8s.{DRIVER}/claim=other-gpu-0"),
    )
    with pod_resources(site, pod):
        found = list_resources(str(site.root))
    verdicts = {key[2]: [each.allocated(gpu.uuid) for gpu in node.gpus[:2]] for key, each in found.items()}
    assert verdicts == {"ours": [True, False], "nic": [False, False], "unknown": [None, None]}


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--include=first", "--include must be"),
        ("--kubeconfig=/dev/null", "cannot use the kubeconfig"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line(site, flag, words):
    driver = site.launch(flag)
    assert driver.process.wait(30) == 1
    [line] = driver.log.read_text().splitlines()
    assert words in line


@pytest.mark.private
@pytest.mark.node("h100-mig")
def test_no_spec_outlives_its_device_or_stands_beside_nvidias(node, site):
    driver = site.start()
    wait_for_value(lambda: driver.get("/readyz"), (200, "ok\n"))
    name = next(each for each in site.api.devices() if each.startswith(f"{name_of(node.gpus[1])}-mig-3g"))
    claim = site.api.allocate(name)
    theirs = site.spec_path(claim).with_suffix(".yaml")
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_text("written by another driver")

    assert site.refusal(claim) == ""
    assert (site.spec_path(claim).exists(), theirs.exists()) == (True, False)

    node.set_mig(1, ["7g.80gb"])
    wait_for_value(site.spec_path(claim).exists, False)
    assert site.unprepare(claim) == [""]
    assert site.leftovers() == []
