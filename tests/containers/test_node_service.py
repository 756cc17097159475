"""The node service, the host's faults and drains, as containers meet them."""

import json
import os
import signal

import pytest

from gpu_runtime.diagnostics.doctor.host import read_host
from gpu_runtime.diagnostics.doctor.node_service import check_service
from tests.harness.caller import NOBODY
from tests.harness.fake_runc import read_handover
from tests.harness.inspection import listed_uuids
from tests.harness.launchers import install_launcher
from tests.harness.node_service import NodeService
from tests.harness.probe import PERMITTED
from tests.harness.specs import asking_for, gpu_minors
from tests.harness.waiting import wait_for
from tests.harness.ways_in import by_cdi, by_container_cli, by_hook, publish_cdi_spec, take_nvidias_names

pytestmark = [pytest.mark.private, pytest.mark.node("h100-mig")]

WITH_VERDICTS = pytest.mark.node("h100-mig", driver_version="570.86.15")
FAULTS = "run/gpu-runtime-node/faults"


@pytest.fixture
def roots_launcher(node, workdir, fake_runc, in_sandbox):
    return install_launcher(workdir / "root", node, fake_runc)


@pytest.fixture
def serve(node, roots_launcher):
    started = []

    def serve(*flags):
        started.append(NodeService(roots_launcher, node, *flags))
        return started[-1].wait_until_ready()

    yield serve
    for service in started:
        service.stop()
        assert service.events("warning") == []


@pytest.fixture
def attempt(request, node, caller, roots_launcher, make_bundle):
    """Gives the indices of the GPUs that were granted, or the refusal."""
    launcher = roots_launcher if caller.uid is None else request.getfixturevalue("fake_runc_launcher")

    def attempt(devices, **options):
        bundle = make_bundle(env=asking_for(devices), **options)
        result = caller.run(launcher.path, "create", "--bundle", bundle.path, bundle.id)
        if result.returncode:
            return result.stderr
        read_handover(result)
        paths = {mount["destination"] for mount in bundle.spec["mounts"]}
        mounted = {gpu.index for gpu in node.gpus if f"/dev/nvidia{gpu.minor}" in paths}
        return mounted or {gpu.index for gpu in node.gpus if gpu.minor in gpu_minors(bundle.spec, node)}

    return attempt


@pytest.mark.parametrize("who", ["root", pytest.param("rootless", marks=pytest.mark.rootless)])
def test_with_the_service_no_start_asks_nvml_and_failed_gpus_are_refused(node, serve, attempt, who):
    node.inject_xid(2, 48)
    service = serve()
    wait_for(lambda: "XID 48 (double-bit ECC error), since 20" in attempt("2"))
    assert "2" not in service.offered()

    node.set_fault(0, "lost")
    wait_for(lambda: "0" not in service.offered())
    service.process.send_signal(signal.SIGSTOP)
    node.set_fault(None, "crash")  # so that a start which asked NVML would be refused

    assert "XID 79 (fallen off the bus)" in attempt(node.gpus[0].uuid)
    assert attempt("all") == {1, 3}
    assert attempt("1:0") == attempt(node.gpus[1].mig_devices[1].uuid) == {1}


@pytest.mark.exhaustive
def test_a_gpu_that_hangs_nvml_does_not_delay_the_fault_of_another(node, roots_launcher, serve):
    roots_launcher.configure({"nvml-timeout": 3600})
    service = serve()
    asked = node.nvml_init_count()
    node.set_fault(0, "hang")
    node.inject_xid(0, 119)
    wait_for(lambda: node.nvml_init_count() > asked)
    node.inject_xid(2, 95)
    wait_for(lambda: not {"0", "2"} & service.offered())
    node.set_fault(0, None)


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.matrix
def test_a_start_is_right_when_mig_changes_behind_the_services_back(node, serve, attempt, ending):
    service = serve()
    service.process.send_signal(ending)
    os.waitid(os.P_PID, service.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    asked, old = node.nvml_init_count(), node.gpus[1].mig_devices
    assert attempt("1:0") == {1}
    assert (node.nvml_init_count() == asked) == (ending == signal.SIGSTOP)

    # The same ids, for other devices.
    node.set_mig(1, [mig.profile for mig in old])
    assert "but this node has" in attempt(old[0].uuid)
    assert attempt(node.gpus[1].mig_devices[0].uuid) == {1}


@pytest.mark.matrix
@pytest.mark.parametrize(
    "profiles", [["3g.40gb", "2g.20gb"], ["7g.80gb"], None], ids=["same", "other", "off"]
)
def test_a_cdi_spec_that_nobody_renews_opens_no_successor_of_a_mig_device(
    node, launcher, runtime, run_container, refuse, profiles
):
    publish_cdi_spec(launcher)
    old = node.gpus[1].mig_devices[0]
    node.set_mig(1, profiles)
    for name in (old.uuid, "1:0"):
        assert f"no longer opens {old.uuid}" in refuse(**by_cdi(launcher, runtime, name)).message
    assert node.gpus[3].mig_devices[0].uuid in listed_uuids(run_container(**by_cdi(launcher, runtime, "3:0")))


def test_doctor_says_whether_the_service_runs(node, roots_launcher, serve, monkeypatch):
    def findings():
        return [(found.id, found.status) for found in check_service(read_host(str(roots_launcher.config)))]

    assert findings() == [("service.none", "ok")]
    unit, mask = (node.root / f"{place}/systemd/system/gpu-runtime.service" for place in ("usr/lib", "etc"))
    unit.parent.mkdir(parents=True)
    unit.touch()
    service = serve()
    assert findings() == [("service.ok", "ok")]

    service.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, service.process.pid, os.WSTOPPED | os.WNOWAIT)
    monkeypatch.setattr("gpu_runtime.diagnostics.ps.ask._PATIENCE_SECONDS", 0.1)
    assert findings() == [("service.no-answer", "warning")]
    service.stop()
    assert findings() == [("service.not-running", "warning")]
    mask.parent.mkdir(parents=True)
    mask.symlink_to("/dev/null")
    assert findings() == [("service.none", "ok")]


def test_a_record_that_others_could_have_written_is_not_believed(node, serve, attempt):
    service = serve()
    service.process.send_signal(signal.SIGSTOP)
    asked = node.nvml_init_count()
    os.chown(service.record, NOBODY, NOBODY)
    assert attempt("1:0") == {1} and node.nvml_init_count() == asked + 1


@WITH_VERDICTS
@pytest.mark.exhaustive
def test_the_drivers_verdict_takes_a_gpu_out_and_a_reset_brings_it_back(node, serve, attempt):
    service = serve("--interval=0.1")
    node.inject_xid(0, 94)
    node.set_recovery_action(0, "drain-and-reset")
    node.inject_xid(2, 95)
    node.set_recovery_action(2, "reset", logged=False)
    wait_for(lambda: len(list(node.root.glob(f"{FAULTS}/*.probe.json"))) == 2)
    assert "the driver asks for a reset once its work has ended" in attempt("0")
    assert "XID 95" in attempt("2")

    node.reset_gpu(0)
    node.reset_gpu(2)
    wait_for(lambda: {"0", "2"} <= service.offered())
    assert attempt("0,2") == {0, 2}

    # The XIDs are still in the kernel's log.
    service.stop()
    assert serve().events("unhealthy") == [] and attempt("0,2") == {0, 2}


@pytest.mark.exhaustive
def test_an_xid_of_one_instance_leaves_its_neighbours_in_service(node, serve, attempt):
    service, struck = serve("--interval=0.1"), node.gpus[1].mig_devices[1]
    node.inject_xid(1, 48, struck.gpu_instance, struck.compute_instance)
    wait_for(lambda: "1:1" not in service.offered())
    assert "MIG device 1:1 has failed: XID 48" in attempt("1:1")
    assert attempt("1:0") == {1} and "1:0" in service.offered()


@pytest.mark.rootless
@pytest.mark.exhaustive
def test_with_no_service_roots_commands_find_show_and_clear_a_fault(node, roots_launcher, attempt):
    assert attempt("2") == {2}
    node.inject_xid(2, 48)
    report = roots_launcher.ctl("doctor", "--json").stdout
    assert "service.none" in report
    assert "gpus.failed" in report and "XID 48" in report and not (node.root / FAULTS).exists()
    assert "has failed: XID 48" in roots_launcher.ctl("list").stdout
    assert f"gpu-runtime-ctl undrain {node.gpus[2].uuid}` clears the fault" in attempt("2")

    assert roots_launcher.ctl("undrain", "2").returncode == 0
    assert "XID" not in roots_launcher.ctl("list").stdout and attempt("2") == {2}


@WITH_VERDICTS
def test_undrain_does_not_overrule_the_driver(node, roots_launcher, attempt):
    node.set_recovery_action(0, "reboot")
    result = roots_launcher.ctl("undrain", "0", "2", "--json")
    faults = [gpu["fault"] and gpu["fault"].partition(",")[0] for gpu in json.loads(result.stdout)["gpus"]]
    assert (result.returncode, faults) == (1, ["the driver asks for a reboot", None])
    assert "asks for a reboot" in attempt("0")


@pytest.mark.rootless
@pytest.mark.exhaustive
def test_a_drain_holds_for_every_user_until_undrain(node, roots_launcher, serve, attempt):
    service = serve("--interval=0.1")
    assert roots_launcher.ctl("drain", "0", node.gpus[1].bus_id, "--reason", "fan %s {}").returncode == 0
    wait_for(lambda: not {"0", "1:0"} & service.offered())
    assert "is drained since 20" in attempt("0") and ": fan %s {}" in attempt("1:0")
    assert attempt("all") == {2, 3}

    service.stop()
    os.rename(node.root / "run/gpu-runtime-node", node.root / "run/lost-in-a-reboot")
    assert "is drained" in attempt("0")
    assert roots_launcher.ctl("undrain", "all").returncode == 0
    assert attempt("all") == {0, 1, 2, 3}


@WITH_VERDICTS
@pytest.mark.exhaustive
def test_the_service_asks_nothing_about_a_drained_gpu_until_it_changes(node, roots_launcher, serve, attempt):
    roots_launcher.configure({"nvml-timeout": 3600})
    service = serve("--interval=0.1", "--health-quiet-period=0")
    roots_launcher.ctl("drain", "1")
    wait_for(lambda: "1:0" not in service.offered())
    node.set_fault(1, "hang")  # so that a question about it would hold up those about GPUs 2 and 3
    node.inject_xid(1, 48)

    node.set_recovery_action(2, "reset")
    wait_for(lambda: "2" not in service.offered())
    node.reset_gpu(2)
    node.set_mig(3, ["7g.80gb"])
    wait_for(lambda: {"2", node.gpus[3].mig_devices[0].uuid} <= service.offered())
    assert attempt("2,3:0") == {2, 3}
    assert "XID 48" in attempt("1:0")

    node.reset_gpu(1)
    node.set_mig(1, ["7g.80gb"])
    wait_for(lambda: node.gpus[1].mig_devices[0].uuid in service.record.read_text())


@pytest.mark.node("rtx3050")
@pytest.mark.exhaustive
def test_with_no_gpu_left_cdis_all_starts_no_container_without_one(node, launcher, runtime, refuse):
    launcher.ctl("drain", "0")
    publish_cdi_spec(launcher)
    assert "but that kind has only none" in refuse(**by_cdi(launcher, runtime, "all")).message
    launcher.ctl("undrain", "0")
    assert "it lacks GPU 0" in launcher.ctl("cdi", "validate").stdout


@pytest.mark.node("dgx-a100", gpu_count=2)
def test_a_drain_closes_every_way_in_and_leaves_running_containers(
    node, launcher, runtime, run_container, refuse
):
    publish_cdi_spec(launcher)
    take_nvidias_names(launcher)
    running = run_container(env=asking_for("0"))
    launcher.ctl("drain", "0", "--reason", "fan")

    for way, devices in ((by_hook, "0"), (by_cdi, "0"), (by_cdi, "all"), (by_container_cli, "0")):
        assert "is drained since" in refuse(**way(launcher, runtime, devices)).message
    assert running.open_device(node.gpus[0]) in PERMITTED
    [row] = json.loads(launcher.ctl("ps", "--json").stdout)["holders"]
    assert row["device"]["drain"].endswith(": fan")
    assert "is drained since" in launcher.ctl("cdi", "validate").stdout


@WITH_VERDICTS
def test_a_watcher_is_given_the_gpus_that_are_out_of_service(node, roots_launcher, attempt):
    node.set_recovery_action(2, "reset")
    roots_launcher.ctl("drain", "0")
    mount = {"destination": "/faults", "type": "bind", "source": str(node.root / FAULTS), "options": ["bind"]}
    assert attempt("all", mounts=[mount]) == {0, 1, 2, 3}
    assert attempt("all", mounts=[mount | {"destination": f"/{FAULTS}", "source": "/tmp"}]) == {1, 3}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("0", "9"), "drain asks for GPU 9, but this node has GPUs 0-3"),
        (("1:0",), "only a whole GPU"),
        (("../x",), "is not the index, the UUID or the PCI address"),
        (("0", "--reason", "a\nb"), "not one line"),
        (("0", "--reason", "x" * 201), "at most 200 characters"),
    ],
)
@pytest.mark.matrix
def test_a_bad_drain_is_refused_whole(node, roots_launcher, arguments, words):
    result = roots_launcher.ctl("drain", *arguments)
    assert result.returncode == 1 and words in result.stderr
    assert list(node.root.glob("var/lib/gpu-runtime/drains/*")) == []


def test_a_drain_can_be_ended_after_its_gpu_has_left_the_node(node, roots_launcher):
    roots_launcher.ctl("drain", "0")
    [drain] = node.root.glob("var/lib/gpu-runtime/drains/*")
    drain = drain.rename(drain.with_stem("GPU-00000000-1111-2222-3333-444444444444"))
    assert roots_launcher.ctl("undrain", drain.stem).returncode == 0 and not drain.exists()
