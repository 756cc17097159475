"""The wrapper's way in: it grants by editing the bundle before runc reads it."""

from __future__ import annotations

from gpu_runtime.container.linker.ldconfig import Ldconfig
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.editor import take_back
from gpu_runtime.start.log import log_grant
from gpu_runtime.start.progress import Progress
from gpu_runtime.start.request import read_bundle_request


def grant_gpus(bundle: Bundle, config: str, progress: Progress) -> None:
    """Gives the container what it asks for, in place of any grant that its bundle has from an earlier start."""
    took_back = take_back(bundle.spec)
    settings, requested = read_bundle_request(bundle, config, progress)
    if requested.is_empty and not (took_back or requested.was_withheld):
        return
    with Ldconfig(early=requested.request is not None and settings.linker_cache == "ldconfig") as ldconfig:
        # Most of our code is behind this import, so it waits until ldconfig's sandbox is on its way.
        from gpu_runtime.start.bundle_edit import (
            clear_earlier_grant,
            edit_spec,
            prepare_bundle,
            prepare_node_grants,
        )

        edit = edit_spec(bundle, requested, settings, progress)
        if not (edit.changed or took_back):
            return
        data = bundle.encode()
        is_replacing = took_back and data != bundle.stored()
        prepare_node_grants(bundle, settings, progress)
        if edit.grant:
            prepare_bundle(bundle, edit.grant, ldconfig, progress, is_replacing=is_replacing)
        elif is_replacing:
            clear_earlier_grant(bundle.container())
        bundle.save(data)
    if not requested.is_empty:
        log_grant(progress, edit.grant.decision.plan if edit.grant else None)
