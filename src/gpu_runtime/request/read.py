"""Reads a container's whole request."""

from __future__ import annotations

from gpu_runtime.config.settings import Settings
from gpu_runtime.request.capabilities import read_capabilities
from gpu_runtime.request.cdi import annotated_names, is_nvidias, split_cdi_names
from gpu_runtime.request.features import read_features, read_imex_channels
from gpu_runtime.request.ids import ALL, parse_ids
from gpu_runtime.request.model import AMD, MATCH, Request, Requested, RequestInput
from gpu_runtime.request.requirements import read_requirements
from gpu_runtime.request.sources import amd_variables, find_device_list


def read_requested(
    given: RequestInput, settings: Settings, warnings: list[str], *, with_amd: bool = True
) -> Requested:
    """Reads the GPUs and the CDI devices that a container asks for. What is ignored goes to `warnings`."""
    annotated = annotated_names(given, settings)
    requested = _read_nvidias(given, annotated, settings, warnings)
    variables = amd_variables(given.env, settings) if with_amd else []
    if not variables or any(name.startswith(f"{AMD.kind}=") for name in requested.cdi_names):
        return requested
    from gpu_runtime.request import amd

    request, was_withheld = amd.read_request(given, variables, settings, warnings)
    return requested._replace(
        others=(request,) if request else (), was_withheld=requested.was_withheld or was_withheld
    )


def _read_nvidias(
    given: RequestInput, annotated: list[str], settings: Settings, warnings: list[str]
) -> Requested:
    """Reads the request for NVIDIA's GPUs, and the CDI names of any vendor."""
    if any(map(is_nvidias, annotated)):
        # A device plugin has chosen the GPUs, and the image's `all` must not add to them.
        return Requested(cdi_names=tuple(dict.fromkeys(annotated)))

    device_list = find_device_list(given, settings, warnings)
    items, named = split_cdi_names(device_list, settings)
    cdi_names = tuple(dict.fromkeys([*annotated, *named]))
    ids = parse_ids(items, device_list.source)
    if ids is None:
        return Requested(None, cdi_names, device_list.was_withheld)
    request = Request(
        source=device_list.source,
        ids=ids,
        capabilities=read_capabilities(given.env, settings),
        requirements=read_requirements(given.env, settings, warnings),
        features=read_features(given, ids, settings, warnings),
        imex_channels=read_imex_channels(given, settings, warnings),
        match=given.env.get(MATCH, ""),
        every_csv_file=given.env.get("NVIDIA_REQUIRE_JETPACK") == "csv-mounts=all",
    )
    return Requested(request, cdi_names)


def request_for_everything(source: str, settings: Settings) -> Request:
    """Asks for every GPU and every allowed capability, for a way in that cannot see the container."""
    return Request(source, (ALL,), frozenset(settings.allowed_capabilities))


def request_for_nodes(paths: frozenset[str], settings: Settings) -> Request:
    """Asks for the GPUs whose nodes an engine has already given to a container, from one of our CDI specs."""
    return request_for_everything("CDI", settings)._replace(ids=(), given_paths=paths)
