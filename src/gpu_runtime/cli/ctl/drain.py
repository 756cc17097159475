"""`gpu-runtime-ctl drain` and `undrain`."""

from __future__ import annotations

import os
import time
from typing import Annotated

import typer

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.cli.ctl.output import JsonFlag, print_json, print_warnings
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.node import health_store
from gpu_runtime.node.health import drains
from gpu_runtime.node.health.ledger import Ledger, catch_up
from gpu_runtime.node.health.policy import read_policy
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.model import Gpu
from gpu_runtime.plan.select import find_accelerator
from gpu_runtime.request.ids import id_key
from gpu_runtime.request.model import DeviceId

Ids = Annotated[
    list[str], typer.Argument(metavar="ID...", help="Indices, UUIDs or PCI addresses of GPUs, or all.")
]


def drain(
    ids: Ids,
    reason: Annotated[
        str, typer.Option(help="Shown to everyone who asks for the GPU.", show_default=False)
    ] = "",
    as_json: JsonFlag = False,
) -> None:
    """Take GPUs out of service.

    A drained GPU gets no new container until undrain, also after a reboot. Running containers stay.

    \b
    Example:
      sudo gpu-runtime-ctl drain 3 --reason "ticket 4711: fan"
    """
    drains.check_reason(reason)
    settings = load_settings(find_config())
    # Not fresh: the GPU to be drained may be one that hangs NVML.
    gpus = _named("drain", ids, load_node(settings, Scope(mig=True, health=False), []).gpus)
    for gpu in gpus:
        drains.add_drain(settings, gpu.uuid or gpu.bus_id, reason)
    _report(settings, gpus, as_json)


def undrain(ids: Ids, as_json: JsonFlag = False) -> None:
    """Bring GPUs back into service, and clear their faults.

    A GPU that still fails, or whose driver still asks for a reset, stays out. The command then exits 1.

    \b
    Example:
      sudo gpu-runtime-ctl undrain 3
    """
    settings = load_settings(find_config())
    asked_at = time.monotonic()
    present = load_node(settings, Scope(mig=True, health=False), [], fresh=True).gpus
    gone = _drained_and_gone(settings, ids, present)
    gpus = _named("undrain", [name for name in ids if name.lower() not in gone], present)

    ledger = Ledger(settings, read_policy(os.environ))
    catch_up(ledger, settings, present, asked_at)
    for device in (*gone.values(), *(name for gpu in gpus for name in (gpu.uuid, gpu.bus_id) if name)):
        drains.remove_drain(settings, device)
    for gpu in gpus:
        if not (gpu.fault or gpu.verdict):
            ledger.end(ledger.faults_of(gpu))
            _check_cleared(ledger, settings, gpu)
    print_warnings(f"{device} is no longer drained, and is not on this node." for device in gone.values())
    raise typer.Exit(not _report(settings, gpus, as_json))


def _named(command: str, ids: list[str], gpus: tuple[Gpu, ...]) -> list[Gpu]:
    """Finds the GPUs, failed ones too. One bad id refuses them all, so that nothing is half done."""
    named: list[Gpu] = []
    for name in ids:
        if name == "all":
            named += gpus
            continue
        if (key := id_key(name)) is None:
            raise Refusal(
                f"{quoted(name)} is not the index, the UUID or the PCI address of a GPU",
                cure="See `gpu-runtime-ctl list`.",
                code="command.bad-argument",
            )
        accelerator = find_accelerator(DeviceId(name, key), command, gpus)
        if accelerator.mig:
            raise Refusal(
                f"{name} is a MIG device, and only a whole GPU can be drained or reset",
                cure=f"Name its GPU: `gpu-runtime-ctl {command} {accelerator.gpu.index}`.",
                code="command.bad-argument",
            )
        named.append(accelerator.gpu)
    return list(dict.fromkeys(named))


def _drained_and_gone(settings: Settings, ids: list[str], present: tuple[Gpu, ...]) -> dict[str, str]:
    """Finds the drains that the ids name, of GPUs that have been taken out of the node. The keys are lower case."""
    here = {name for gpu in present for name in (gpu.uuid, gpu.bus_id)}
    gone = {device.lower(): device for device in health_store.read_drains(settings) if device not in here}
    return {key: device for key, device in gone.items() if key in map(str.lower, ids)}


def _check_cleared(ledger: Ledger, settings: Settings, gpu: Gpu) -> None:
    directory = health_store.faults_dir(settings)
    if ledger.faults_of(gpu) and not os.access(directory, os.W_OK):
        cause = f"cannot clear the fault of GPU {gpu.index} in {directory}"
        raise Refusal(cause, cure="Run it as root.", code="command.unwritable")


def _report(settings: Settings, gpus: list[Gpu], as_json: bool) -> bool:
    """Prints the state that the GPUs are now in, and says whether all are in service."""
    judged = tuple(gpu._replace(fault=gpu.fault or gpu.verdict or "") for gpu in gpus)
    marked = health_store.with_stored_health(judged, settings)
    if as_json:
        rows = [
            {
                "index": gpu.index,
                "uuid": gpu.uuid or None,
                "fault": gpu.fault or None,
                "drain": gpu.drain or None,
            }
            for gpu in marked
        ]
        print_json({"gpus": rows})
    else:
        for gpu in marked:
            print(gpu.outage or f"GPU {gpu.index} at {gpu.bus_id} is in service")
    return not any(gpu.outage for gpu in marked)
