"""What no simulation can settle: each of selftest's steps, on this machine's GPUs."""

import pytest

from gpu_runtime.diagnostics.selftest import STEPS, open_bench, run_steps


@pytest.fixture(scope="module")
def findings(config):
    with open_bench(config) as bench:
        return {outcome.step: outcome.finding for outcome in run_steps(bench)}


@pytest.mark.parametrize("step", [step.name for step in STEPS])
def test_the_step_passes(findings, step):
    """One that cannot run fails too: a skip would pass for proof."""
    finding = findings[step]
    if finding.status != "ok":
        pytest.fail(f"{finding.cause}. {finding.cure}", pytrace=False)
