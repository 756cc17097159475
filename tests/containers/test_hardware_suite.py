"""tests/hardware seldom meets a GPU, so a simulated node keeps it in working order."""

import os
import subprocess
import sys

import pytest

from tests.harness import PATIENCE_SECONDS, REPOSITORY


def run_suite(config):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/hardware"]
    environment = os.environ | {"GPU_RUNTIME_CONFIG": str(config), "CI": "true"}
    result = subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=3 * PATIENCE_SECONDS
    )
    return result.stdout.splitlines()[-1]


@pytest.mark.exhaustive
def test_with_a_gpu_the_steps_that_cannot_run_fail(node, in_sandbox, workdir):
    (workdir / "config.yaml").write_text(node.config.read_text() + "runtimes: [/no/runc]\n")

    # The simulated libcuda fails `host.kernel`, and the 13 steps with containers cannot run.
    assert run_suite(workdir / "config.yaml").startswith("14 failed, 5 passed in ")


def test_it_skips_without_a_gpu_even_in_ci(workdir, in_sandbox):
    (workdir / "config.yaml").write_text(f"host-root: {workdir}\n")

    summary = run_suite(workdir / "config.yaml")
    assert summary.startswith("19 skipped in ")
