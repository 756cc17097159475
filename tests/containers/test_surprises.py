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
