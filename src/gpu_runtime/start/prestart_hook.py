"""The prestart hook's way in: under plain runc, it does all that the wrapper would have done."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal
from gpu_runtime.container.linker.ldconfig import Ldconfig
from gpu_runtime.oci import spec as specs
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.editor import RECORD
from gpu_runtime.start.log import log_grant
from gpu_runtime.start.progress import Progress
from gpu_runtime.start.request import read_bundle_request


def prestart(bundle: Bundle, pid: int, config: str, progress: Progress) -> None:
    """Gives the container of process `pid` what it asks for, unless the wrapper already has."""
    if RECORD in bundle.spec:
        return
    # CDI annotations are the engine's to act on, and it has done so by now.
    settings, requested = read_bundle_request(bundle, config, progress, annotations=False)
    request, cdi_names = requested.request, requested.cdi_names
    progress.warnings += [
        f"{other.source} is ignored by a prestart hook. Use gpu-runtime as the container's runtime, or CDI."
        for other in requested.others
    ]
    if cdi_names:
        raise Refusal(
            f"the container asks for the CDI device {cdi_names[0]}, which a prestart hook cannot add",
            cure="Use the engine's --device, or gpu-runtime as the container's runtime.",
            code="request.cdi-in-hook",
        )
    if request is None:
        return
    with Ldconfig(early=settings.linker_cache == "ldconfig") as ldconfig:
        # As in the wrapper, these imports wait until ldconfig's sandbox is on its way.
        from gpu_runtime.start.live import apply_live
        from gpu_runtime.start.pipeline import decide

        decision = decide(request, bundle.container(), settings, progress, pid=pid)
        devices = decision.plan.devices
        label = specs.get(bundle.spec, "linux.mountLabel", str)
        apply_live(decision, pid, ldconfig, progress, placed=devices, allowed=devices, label=label)
    log_grant(progress, decision.plan)
