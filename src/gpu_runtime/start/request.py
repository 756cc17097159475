"""The first two steps of a start from a bundle: load the settings, and read what the container asks for.

This is apart from `pipeline` because many containers turn out to ask for nothing, and should import little.
"""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.load import default_settings, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.oci import spec as specs
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.pods import container_annotations, is_sandbox, pod_container
from gpu_runtime.request.model import Requested, RequestInput
from gpu_runtime.request.read import read_requested
from gpu_runtime.start.progress import Progress


def read_bundle_request(
    bundle: Bundle, config: str, progress: Progress, *, annotations: bool = True
) -> tuple[Settings, Requested]:
    """Gives the settings in the file `config`, and what the container may have of all that it asks for."""
    given = specs.read_request_input(bundle.spec)
    if is_sandbox(given.annotations):
        given = RequestInput(env={})
    given = given._replace(annotations=container_annotations(given.annotations) if annotations else {})
    progress.env = given.env
    settings = _settings_for(given, config)
    progress.log_file = settings.log_file
    progress.requested = read_requested(given, settings, progress.warnings)
    if not progress.requested.is_empty and (pod := pod_container(bundle.spec)):
        from gpu_runtime.start.enforce import hold_to_allocation

        progress.requested = hold_to_allocation(
            progress.requested, pod, given.env, settings, progress.warnings
        )
    return settings, progress.requested


def _settings_for(given: RequestInput, config: str) -> Settings:
    """Loads the settings. A broken configuration stops only a container that might be asking for a device."""
    try:
        return load_settings(config)
    except (Refusal, ImportError):
        most_open = default_settings()._replace(accept_volume_mounts=True)
        try:
            if read_requested(given, most_open, []).is_empty:
                return most_open
        except Refusal:
            pass  # it is asking, however badly
        raise
