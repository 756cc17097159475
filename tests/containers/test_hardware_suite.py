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
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()[-1]


@pytest.mark.exhaustive
@pytest.mark.node("h100-mig")
def test_it_passes_on_a_simulated_node(node, runtime):
    summary = run_suite(node.config)
    assert "passed" in summary and "skipped" not in summary


def test_it_skips_without_a_gpu_even_in_ci(workdir, in_sandbox):
    (workdir / "config.yaml").write_text(f"host-root: {workdir}\n")

    summary = run_suite(workdir / "config.yaml")
    assert "skipped" in summary and "passed" not in summary
