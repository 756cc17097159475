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
from gpu_runtime.request.capabilities import only_monitors
from gpu_runtime.request.ids import any_of
from gpu_runtime.request.model import Request, Requested, RequestInput
from gpu_runtime.request.read import read_requested
from gpu_runtime.request.sources import amd_variables
from gpu_runtime.start.progress import Progress


def read_bundle_request(
    bundle: Bundle, config: str, progress: Progress, *, annotations: bool = True
) -> tuple[Settings, Requested]:
    """Gives the settings in the file `config`, and what the container may have of all that it asks for."""
    given = specs.read_request_input(bundle.spec)
    if is_sandbox(given.annotations):
        given = RequestInput(env={})
    given = given._replace(annotations=container_annotations(given.annotations) if annotations else {})
    progress.env, progress.pod = given.env, pod_container(bundle.spec)
    settings = _settings_for(given, config)
    progress.log_file = settings.log_file
    progress.requested = _read_for_this_host(given, settings, progress.warnings)
    if progress.requested.is_empty:
        return settings, progress.requested
    from gpu_runtime.oci.names import container_name

    if progress.requested.others:
        from gpu_runtime.start.node_grants import without_absent_vendors

        progress.requested = without_absent_vendors(progress.requested, settings, progress.warnings)
    progress.container_name = container_name(bundle.spec, progress.container_id)
    if progress.pod:
        from gpu_runtime.start.enforce import hold_to_allocation

        settings = settings_for_pods(settings)
        progress.requested = hold_to_allocation(progress, progress.pod, settings)
    elif settings.indices_as_counts and (request := progress.requested.request):
        progress.requested = progress.requested._replace(request=_as_count(request, given.env))
    return settings, progress.requested


def settings_for_pods(settings: Settings) -> Settings:
    """Turns `exclusive` off. The kubelet decides which containers of pods share a GPU."""
    return settings._replace(sharing_policy="shared")


def _read_for_this_host(given: RequestInput, settings: Settings, warnings: list[str]) -> Requested:
    """Reads the request. On a host with no AMD GPU, AMD's variables are ignored, whatever they say.

    Images and Compose files that serve several kinds of host set them, and must start on this one too.
    """
    if variables := amd_variables(given.env, settings):
        from gpu_runtime.node.vendors import has_amd_gpu

        if not has_amd_gpu(settings):
            warnings.append(f"{' and '.join(variables)} is ignored, because this host has no AMD GPU.")
            return read_requested(given, settings, warnings, with_amd=False)
    return read_requested(given, settings, warnings)


def _as_count(request: Request, env: dict[str, str]) -> Request:
    """Reads the indices 0 to N-1 as any:N. A monitor keeps its indices: it wants to see busy GPUs."""
    keys = [device_id.key for device_id in request.ids]
    if not keys or keys != list(map(str, range(len(keys)))) or only_monitors(request, env):
        return request
    source = f"{request.source}={','.join(keys)}, under sharing.indices-as-counts,"
    return request._replace(source=source, ids=(any_of(len(keys)),))


def _settings_for(given: RequestInput, config: str) -> Settings:
    """Loads the settings. A broken configuration stops only a container that might be asking for a device."""
    try:
        return load_settings(config)
    except (Refusal, ImportError):
        most_open = default_settings()._replace(accept_volume_mounts=True)
        try:
            if _read_for_this_host(given, most_open, []).is_empty:
                return most_open
        except Refusal:
            pass  # it is asking, however badly
        raise
