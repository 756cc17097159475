"""The check of a host without NVIDIA's Linux driver. Its platform says what is wrong, as it does to a start."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_runtime.base.errors import Refusal
from gpu_runtime.diagnostics.doctor.finding import WARNING, Finding, counted, ok, refused, warning
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.node.cache import without_caches
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.platforms import choose_platform


def check_platform(host: Host) -> Iterator[Finding]:
    """Checks that the platform finds its driver, its GPUs and their nodes. A refusal's code becomes the id."""
    warnings: list[str] = []
    try:
        node = load_node(without_caches(host.settings), Scope(drm=True, vendor=host.vendors[0]), warnings)
    except Refusal as refusal:
        if refusal.step != "node":
            raise
        yield refused(f"platform.{refusal.code.partition('.')[2]}", refusal)
        return
    host.driver, host.gpus, host.nodes = node.driver, node.gpus, tuple(node.devices.nodes.values())
    parts = (
        counted(len(node.driver.libraries) + len(node.driver.files), "file"),
        counted(len(host.nodes), "device node"),
    )
    name = choose_platform(host.settings, host.vendors[0]).name
    yield ok("platform.ok", f"{name}, with driver {node.driver.version}: {' and '.join(parts)}")
    yield from _as_findings("platform.warning", warnings)


def check_other_vendors(host: Host) -> Iterator[Finding]:
    """Checks the GPUs beside the first vendor's. A fault only warns, since they may just drive a display."""
    for vendor in host.vendors[1:]:
        warnings: list[str] = []
        try:
            node = load_node(host.settings, Scope(vendor=vendor), warnings)
        except Refusal as refusal:
            yield refused("vendors.unusable", refusal, status=WARNING)
            continue
        yield ok("vendors.ok", f"{vendor.variable} can ask for {counted(len(node.gpus), 'GPU')}")
        yield from _as_findings("vendors.warning", warnings)


def _as_findings(id: str, warnings: list[str]) -> Iterator[Finding]:
    for text in warnings:
        cause, _, cure = text.partition(". ")
        yield warning(id, cause.removesuffix("."), cure)
