"""The check of a host without NVIDIA's Linux driver. Its platform says what is wrong, as it does to a start."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_runtime.base.errors import Refusal
from gpu_runtime.diagnostics.doctor.finding import Finding, counted, ok, refused, warning
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.node.cache import without_caches
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.platforms import choose_platform


def check_platform(host: Host) -> Iterator[Finding]:
    """Checks that the platform finds its driver, its GPUs and their nodes. A refusal's code becomes the id."""
    warnings: list[str] = []
    try:
        node = load_node(without_caches(host.settings), Scope(drm=True), warnings)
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
    name = choose_platform(host.settings).name
    yield ok("platform.ok", f"{name}, with driver {node.driver.version}: {' and '.join(parts)}")
    for text in warnings:
        cause, _, cure = text.partition(". ")
        yield warning("platform.warning", cause.removesuffix("."), cure)
