"""`gpu-runtime-ctl serve`."""

from __future__ import annotations

from typing import Annotated

import typer

from gpu_runtime.cdi import generate, publish
from gpu_runtime.cli.ctl.cdi import HookPath, Interval, Version
from gpu_runtime.node.health.policy import QUIET_PERIOD

QuietPeriod = Annotated[
    float,
    typer.Option(
        "--health-quiet-period",
        min=0,
        help="Seconds after a fatal XID until the driver is believed that the GPU needs nothing.",
    ),
]


def serve(
    version: Version = generate.DEFAULT_VERSION,
    hook_path: HookPath = "",
    interval: Interval = 2,
    quiet_period: QuietPeriod = QUIET_PERIOD,
) -> None:
    """Watch the node, and keep its state true.

    It takes failed GPUs out of service, spares starts NVML, and keeps the CDI spec and the kept driver.
    It runs until it is stopped, usually as gpu-runtime.service. Every start also works without it.

    \b
    Example:
      sudo gpu-runtime-ctl serve
    """
    from gpu_runtime.service import serve as service

    publish.hook_program(hook_path)
    service.serve(
        output="", hook_path=hook_path, cdi_version=version, interval=interval, quiet_period=quiet_period
    )
