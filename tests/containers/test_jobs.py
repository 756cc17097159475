"""Callers that their device cgroup confines to some of the GPUs, as Slurm's jobs are."""

import json
import pickle
import sys

import pytest

from gpu_runtime.config.load import load_settings
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.model import GpuReport
from tests.harness.caller import NOBODY, Caller
from tests.harness.images import LIBRARY_DIRECTORY, copy_image
from tests.harness.jobs import denying, job_with
from tests.harness.launchers import CTL
from tests.harness.runtimes import find_program
from tests.harness.specs import asking_for, gpu_minors
from tests.harness.ways_in import take_nvidias_names

pytestmark = [pytest.mark.private, pytest.mark.usefixtures("in_sandbox")]
NO_JOB = []


@pytest.fixture
def attempt(node, fake_runc_launcher, make_bundle):
    """Gives the host's indices of the GPUs that a start in `job` was granted, or the refusal."""

    def attempt(job, devices):
        bundle = make_bundle(env=asking_for(devices))
        result = Caller().run(*job, fake_runc_launcher.path, "create", "--bundle", bundle.path, bundle.id)
        if result.returncode:
            return result.stderr
        return {gpu.index for gpu in node.gpus if gpu.minor in gpu_minors(bundle.spec, node)}

    return attempt


def ctl(job, launcher, *words):
    env = {"PATH": "/usr/bin:/bin", "GPU_RUNTIME_CONFIG": str(launcher.config)}
    return Caller().run(*job, CTL, *words, env=env)


def listed(job, launcher):
    return json.loads(ctl(job, launcher, "list", "--json").stdout)["gpus"]


@pytest.mark.rootless
def test_each_of_a_users_jobs_gets_its_own_gpus_from_enroot(node, launcher, caller, image, workdir):
    cli, rootfs = take_nvidias_names(launcher) / "nvidia-container-cli", copy_image(image, workdir / "rootfs")
    Caller().run("chown", "-R", f"{NOBODY}:{NOBODY}", rootfs)

    def enroot(indices, devices):
        job = job_with(node, indices, owner=NOBODY)
        script = f"""
            mount --bind {rootfs} {rootfs}; mount --rbind /proc {rootfs}/proc; mount -t tmpfs none {rootfs}/dev
            {cli} --user configure --no-cgroups --ldconfig=@{find_program("ldconfig")} \
                --device={devices} --compute --utility {rootfs}
            ls {rootfs}/dev; chroot {rootfs} nvidia-smi -L
        """
        result = caller.run(*job, "unshare", "--map-root-user", "--mount", "sh", "-ec", script)
        assert result.returncode == 0, result.stderr
        found = [gpu.index for gpu in node.gpus if f"nvidia{gpu.minor}" in result.stdout.split()]
        assert found == [gpu.index for gpu in node.gpus if gpu.uuid in result.stdout]
        return found

    assert enroot([0, 1], "all") == [0, 1]
    assert enroot([2, 3], "all") == [2, 3]
    assert enroot([2], "0") == [2]


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.matrix
def test_a_job_and_the_host_do_not_hear_of_each_other(node, attempt, version):
    job = job_with(node, [2, 5], version)

    assert attempt(job, "1") == {5}
    assert attempt(NO_JOB, "1") == {1}
    assert attempt(job, "all") == {2, 5}
    assert attempt(NO_JOB, "all") == set(range(8))
    assert "asks for GPU 2, but this node has GPUs 0-1" in attempt(job, "2")
    assert "but this node has" in attempt(job, node.gpus[0].uuid)
    assert node.nvml_init_count() == 2


def test_the_simulated_nvml_lists_only_a_jobs_gpus(node):
    root = node.driver_root
    words = ["env", f"LD_LIBRARY_PATH={root}{LIBRARY_DIRECTORY}", root / "usr/bin/nvidia-smi", "-L"]

    lines = Caller().run(*job_with(node, [2]), *words).stdout.splitlines()

    assert lines == [f"GPU 0: {node.gpus[2].name} (UUID: {node.gpus[2].uuid})"]


def test_a_jobs_lost_gpu_keeps_its_place_and_is_news_to_nobody_else(node, fake_runc_launcher, attempt):
    job = job_with(node, [2, 5, 6])
    assert attempt(NO_JOB, "0") == {0}
    node.set_fault(5, "lost")

    assert [bool(gpu["fault"]) for gpu in listed(job, fake_runc_launcher)] == [False, True, False]
    assert f"GPU 1 at {node.gpus[5].bus_id} has failed" in attempt(job, "1")
    assert attempt(job, "2") == {6}
    assert attempt(NO_JOB, "1,5") == {1, 5}


def test_a_job_with_no_gpu_is_told_so(node, attempt):
    assert "device cgroup of this process allows it none" in attempt(job_with(node, []), "all")
    assert attempt(NO_JOB, "0") == {0}


def test_an_answer_that_lacks_a_gpu_with_no_node_stays_with_its_cgroup(node, attempt):
    (node.driver_root / f"dev/nvidia{node.gpus[0].minor}").unlink()
    node.set_fault(0, "unlisted")
    assert attempt(denying([]), "0") == {1}

    node.set_fault(0, None)
    assert attempt(NO_JOB, "0") == {0}


# Narrows a report that the host's root made, as one from any other source would be.
NARROW = """
import pickle, sys
from gpu_runtime.node.view import caller_view, narrow
settings, report = pickle.load(open(sys.argv[1], "rb"))
gpus = narrow(report, caller_view(settings), settings).gpus
print([(gpu.index, gpu.uuid, [(mig.index, mig.uuid) for mig in gpu.mig_devices]) for gpu in gpus])
"""


@pytest.mark.node("h100-mig")
def test_a_report_of_the_whole_node_narrows_to_what_nvml_tells_the_job(node, fake_runc_launcher, workdir):
    settings = load_settings(str(fake_runc_launcher.config))
    whole = load_node(settings, Scope(mig=True), [])
    (workdir / "report").write_bytes(pickle.dumps((settings, GpuReport(whole.cuda_version, whole.gpus))))
    gpu = node.gpus[1]
    first, *own = gpu.mig_devices
    others = [(node.majors["nvidia"], other.minor) for other in node.gpus if other != gpu]
    job = denying([*others, (node.majors["nvidia-caps"], first.cap_minors[1])])

    narrowed = Caller().run(*job, sys.executable, "-c", NARROW, workdir / "report")

    assert narrowed.stdout == f"{[(0, gpu.uuid, list(enumerate(mig.uuid for mig in own)))]}\n", (
        narrowed.stderr
    )
    [by_nvml] = listed(job, fake_runc_launcher)
    assert [mig["uuid"] for mig in by_nvml["mig_devices"]] == [mig.uuid for mig in own]


@pytest.mark.node("mixed")
def test_a_job_does_not_take_the_hosts_spec_for_stale_or_the_host_for_broken(node, launcher, workdir):
    launcher.configure({"cdi-spec-dirs": [str(workdir / "cdi")]})
    assert ctl(NO_JOB, launcher, "cdi", "generate", "--output", workdir / "cdi/host.json").returncode == 0

    report = json.loads(ctl(job_with(node, [2]), launcher, "doctor", "--run", "--json").stdout)

    statuses = {finding["id"]: finding["status"] for finding in report["findings"]}
    assert {"cdi.ok", "nvml.unseen", "probe.unseen"} <= statuses.keys()
    assert "failure" not in statuses.values()


@pytest.mark.node("mixed")
def test_a_job_is_not_told_to_write_a_stale_spec_again(node, launcher, workdir):
    spec = workdir / "host.json"
    edits = {"deviceNodes": [{"path": "/dev/gone"}]}
    devices = [{"name": "0", "containerEdits": edits}]
    spec.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))

    [verdict] = json.loads(ctl(job_with(node, []), launcher, "cdi", "validate", "--json", spec).stdout)[
        "specs"
    ]

    assert (verdict["problems"], verdict["command"]) == (["the device /dev/gone is missing"], "")
    assert "outside this job" in verdict["cure"]


@pytest.mark.matrix
@pytest.mark.node("mixed")
@pytest.mark.parametrize(("own", "command"), [([2], "cdi generate"), ([2], "list"), ([], "doctor")])
def test_a_job_is_told_how_many_gpus_it_cannot_see(node, launcher, own, command):
    result = ctl(job_with(node, own), launcher, *command.split())

    assert f"hides {3 - len(own)} of the node's GPUs" in result.stdout + result.stderr
