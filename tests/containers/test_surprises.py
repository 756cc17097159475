"""Hosts and limits under which a container would misbehave with no word of why."""

import os

import pytest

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
