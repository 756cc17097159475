"""`gpu-runtime-ctl serve`."""

from __future__ import annotations

from typing import Annotated

import typer

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi import generate, publish
from gpu_runtime.cli.ctl.cdi import HookPath, Interval, Version
from gpu_runtime.config import validation
from gpu_runtime.node.health.policy import QUIET_PERIOD

QuietPeriod = Annotated[
    float,
    typer.Option(
        "--health-quiet-period",
        min=0,
        help="Seconds after a fatal XID until the driver is believed that the GPU needs nothing.",
    ),
]
Listen = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", help="Serve /metrics, /readyz and /healthz there.", show_default=False),
]


def serve(
    listen: Listen = "",
    version: Version = generate.DEFAULT_VERSION,
    hook_path: HookPath = "",
    interval: Interval = 2,
    quiet_period: QuietPeriod = QUIET_PERIOD,
) -> None:
    """Watch the node, and keep its state true.

    It takes failed GPUs out of service, spares starts NVML, keeps the CDI spec and the kept driver, and
    answers every user's `ps` and `list`. It runs until it is stopped, usually as gpu-runtime.service. Every
    start also works without it.

    \b
    Examples:
      sudo gpu-runtime-ctl serve
      sudo gpu-runtime-ctl serve --listen 127.0.0.1:19400
    """
    from gpu_runtime.diagnostics.ps.answers import Answers
    from gpu_runtime.service import serve as service
    from gpu_runtime.service.public_socket import PublicSocket
    from gpu_runtime.service.usage_sampler import UsageSampler

    publish.hook_program(hook_path)
    address = _address(listen) if listen else None

    def prepare(node_service: service.NodeService) -> None:
        usage = UsageSampler(node_service)
        node_service.jobs.insert(0, PublicSocket(Answers(node_service, usage).answer))
        if address:
            from gpu_runtime.diagnostics import host_metrics

            host_metrics.listen(node_service, usage, address)

    service.serve(
        output="",
        hook_path=hook_path,
        cdi_version=version,
        interval=interval,
        quiet_period=quiet_period,
        prepare=prepare,
    )


def _address(listen: str) -> tuple[str, int]:
    try:
        host, port = validation.check(listen, validation.address, "--listen")
    except ValueError as error:
        raise Refusal(str(error), cure="Try --listen 127.0.0.1:19400.", code="command.bad-flag") from error
    return host, port
