"""The node labels by which the chart's DaemonSets follow one another: detector, installer, and then a service."""

from __future__ import annotations

import structlog

from gpu_runtime.config.settings import Settings
from gpu_runtime.kubernetes.common.cluster import Cluster, Object
from gpu_runtime.kubernetes.common.own_node import OWNED_LABELS, label_patch
from gpu_runtime.node import platforms, procfs

DETECTED = "nvidia.com/gpu-runtime.detected"
INSTALLED = "nvidia.com/gpu-runtime.installed"


def mark_detected(cluster: Cluster, host_root: str) -> None:
    """Labels the Node as having an NVIDIA GPU or not. The PCI bus tells that before any driver is installed."""
    gpus = procfs.pci_gpus(host_root)
    # WSL2 and Orin show none there.
    platform = platforms.choose_platform(
        Settings(host_root=host_root, driver_root=host_root, dev_root=host_root)
    )
    has_gpu = gpus or platform is not platforms.USUAL
    cluster.patch_node({"metadata": {"labels": {DETECTED: "true" if has_gpu else "false"}}})
    structlog.get_logger().info("detected", gpus=gpus)


def mark_installed(cluster: Cluster, node: Object, version: str) -> None:
    if labels_of(node).get(INSTALLED) != version:
        cluster.patch_node({"metadata": {"labels": {INSTALLED: version}}})


def clear_marks(cluster: Cluster, node: Object, mark: str) -> None:
    """Removes a mark from a Node, with all the labels that the services have kept there."""
    metadata = node["metadata"]
    keys = (key for key in metadata.get("annotations") or () if key.startswith(OWNED_LABELS))
    patch = label_patch(metadata, {key.removeprefix(OWNED_LABELS): {} for key in keys})
    if mark in labels_of(node):
        patch["labels"] = patch.get("labels", {}) | {mark: None}
    if patch:
        cluster.patch_node({"metadata": patch}, metadata["name"])


def labels_of(node: Object) -> dict[str, str]:
    return node["metadata"].get("labels") or {}
