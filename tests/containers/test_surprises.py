"""Hosts and limits under which a container would misbehave with no word of why."""

import os
import subprocess

import pytest

from gpu_runtime.diagnostics.explain import inherit_open_files
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.spec import read_limits
from tests.harness.specs import asking_for


def warnings_of(launcher, container):
    return " ".join(
        record["message"] for record in launcher.records(container.id) if record["event"] == "warning"
    )


@pytest.mark.private
def test_the_log_says_whether_mps_is_in_use_and_why(node, launcher, run_container):
    pipes = node.root / "tmp/nvidia-mps"
    pipes.mkdir(parents=True)
    assert "nvidia-mps is mounted" in warnings_of(launcher, run_container(env=asking_for("0")))

    os.chown(pipes, 1234, 1234)
    container = run_container(env=asking_for("0"))

    assert not container.exists("/tmp/nvidia-mps")
    assert "will not use MPS: it belongs to uid 1234" in warnings_of(launcher, container)
    assert "MPS" not in warnings_of(launcher, run_container(env=asking_for("0", "utility")))


def limiting(resources=None, open_files=None):
    def edit(spec):
        spec["linux"]["resources"].update(resources or {})
        if open_files:
            spec["process"]["rlimits"] = [{"type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files}]

    return edit


@pytest.mark.parametrize(
    "edit",
    [limiting({"pids": {"limit": 1}}), limiting(open_files=16), limiting({"memory": {"limit": 8 << 20}})],
    ids=["pids", "files", "memory"],
)
def test_our_hook_does_not_count_against_a_containers_tight_limits(node, make_container, runtime, edit):
    if runtime.name != "runc":
        pytest.skip("crun itself needs more than 16 files")
    container = make_container(env=asking_for("0"), edit=edit, args=["ls", "/proc/driver/nvidia/gpus"])

    result = container.call("run", "--bundle", container.bundle.path, container.id)

    assert result.stdout.split() == [node.gpus[0].bus_id], result.stderr
    assert not container.bundle.spec["hooks"].get("createContainer")


@pytest.mark.parametrize(
    ("capabilities", "limit", "is_named"),
    [("utility", 2**30, True), ("utility", 2**20, False), ("compute", 2**30, False)],
)
def test_a_nofile_limit_that_slows_nvml_is_named(
    make_bundle, fake_runc_launcher, capabilities, limit, is_named
):
    bundle = make_bundle(env=asking_for("0", capabilities), edit=limiting(open_files=limit))

    explained = fake_runc_launcher.ctl("explain", bundle.path).stdout
    assert fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id).returncode == 0

    for text in (" ".join(explained.split()), warnings_of(fake_runc_launcher, bundle)):
        assert (f"nofile limit is {limit}" in text) == is_named


def test_explain_learns_an_inherited_limit_from_the_running_container():
    bundle = Bundle("/", "/config.json", {"process": {}})
    with subprocess.Popen(
        ["sh", "-c", "ulimit -Sn 99; echo; read x"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        inherit_open_files(bundle, child.pid)

    assert read_limits(bundle.spec).open_files == 99
