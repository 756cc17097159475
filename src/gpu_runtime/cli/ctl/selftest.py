"""`gpu-runtime-ctl selftest`: prints each step's outcome as it comes, and writes the report."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.cli.ctl.doctor import print_finding
from gpu_runtime.config.load import find_config
from gpu_runtime.diagnostics.doctor.finding import FAILURE, OK, SKIPPED
from gpu_runtime.diagnostics.selftest import STEPS, conclude, open_bench, run_steps, steps_for
from gpu_runtime.diagnostics.selftest.report import make_report

_NAME_WIDTH = max(len(step.name) for step in STEPS) + 2


def selftest(
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a report in JSON, with UUIDs and host names replaced."),
    ] = None,
) -> None:
    """Prove that containers can compute on this node's GPUs.

    It compares discovery with nvidia-smi, and runs a small CUDA kernel: first outside a container, and then
    in one by each way in. It needs no compiler, image or network, and changes no GPU setting.

    It exits 0 if the kernel ran in a container and no step failed, 3 if no step failed but the kernel could
    run only outside a container, and otherwise 1. On AMD's GPUs it runs no kernel, and checks their nodes.

    \b
    Example:
      sudo gpu-runtime-ctl selftest --report report.json
    """
    if report:
        _write(report, "", "a")  # to learn now, and not at the end, if it cannot be written
    outcomes = []
    with open_bench(find_config()) as bench:
        for outcome in run_steps(bench, steps_for(bench.host.vendors)):
            outcomes.append(outcome)
            print_finding(outcome.step, outcome.finding, _NAME_WIDTH)
    status, conclusion = conclude(outcomes)
    counts = Counter(outcome.finding.status for outcome in outcomes)
    print(f"\n{counts[OK]} passed, {counts[FAILURE]} failed, {counts[SKIPPED]} skipped. {conclusion}")
    if report:
        _write(report, json.dumps(make_report(bench, outcomes), indent=2) + "\n", "w")
    raise typer.Exit(status)


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode) as file:
            file.write(text)
    except OSError as error:
        raise Refusal(
            f"cannot write the report {reason(error)}",
            cure="Choose another --report.",
            code="command.bad-flag",
        ) from error
