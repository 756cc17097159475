"""`--dry-run`: what the wrapper would do, with nothing done."""

from __future__ import annotations

import json
from collections.abc import Iterator

from gpu_runtime.container.linker.cache import Choice
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.editor import take_back
from gpu_runtime.plan.image import LINKER_CACHE
from gpu_runtime.start.bundle_edit import Grant, edit_spec
from gpu_runtime.start.progress import Progress
from gpu_runtime.start.request import read_bundle_request


def dry_run(bundle: Bundle, config: str, progress: Progress) -> tuple[bytes, list[str]]:
    """Gives the spec that runc would get, and lines that say what would be done outside it."""
    took_back = take_back(bundle.spec)
    settings, requested = read_bundle_request(bundle, config, progress)
    edit = edit_spec(bundle, requested, settings, progress, dry_run=True)
    lines = [f"warning: {warning}" for warning in progress.warnings]
    if not (edit.changed or took_back):
        return bundle.stored(), [*lines, "the container gets no GPU, and its spec is unchanged"]
    if took_back:
        lines.append("would take back the earlier grant")
    if requested.is_empty:
        lines.append("the container gets no GPU")
    lines += [f"would add the CDI device {name}" for name in requested.cdi_names]
    for granted in progress.node_grants:
        vendor = granted.request.vendor.name
        lines += [f"would grant {vendor} {one.label}: {one.gpu.name}" for one in granted.accelerators]
    if edit.grant:
        lines += _describe(edit.grant, progress.linker_cache)
    return json.dumps(json.loads(bundle.encode()), indent=2).encode() + b"\n", lines


def _describe(grant: Grant, choice: Choice | None) -> Iterator[str]:
    """Says what `bundle_edit.prepare_bundle` would do."""
    plan = grant.decision.plan
    for accelerator in plan.accelerators:
        yield f"would grant {accelerator.label}: {accelerator.gpu.name} ({accelerator.uuid})"
    for device in plan.devices:
        if not device.node.exists and not device.anticipated:
            yield f"would create {device.node.source} on the host, if run as root"
    yield f"would write the mount points and the /proc view to {grant.stage.path}"
    for link in plan.links:
        yield f"rootfs: would link {link.path} -> {link.target}"
    for text in plan.texts:
        yield f"rootfs: would write {text.path}"
    if choice:
        first = ", ".join(plan.library_dirs)
        yield f"rootfs: would rebuild {LINKER_CACHE} with {first} first, by {choice.method}: {choice.reason}"
