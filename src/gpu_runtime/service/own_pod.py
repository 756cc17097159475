"""Tells a pod that was given no GPU from a host that has none. From inside the pod the two look alike."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.sources import VISIBLE_DEVICES


def as_seen_from_pod(refusal: Refusal, settings: Settings) -> Refusal:
    """Rewords a refusal that blames the host, if it is only this pod's own files that were searched."""
    searched = {"node.no-hardware": settings.host_root, "node.libraries-missing": settings.driver_root}
    # The kubelet sets this in every container (getServiceEnvVarMap in pkg/kubelet/kubelet_pods.go).
    if searched.get(refusal.code) != "/" or "KUBERNETES_SERVICE_HOST" not in os.environ:
        return refusal
    return Refusal(
        "this pod was given no GPU, so it cannot see the node's driver",
        cure=f"If the node has GPUs, set {VISIBLE_DEVICES}=all in this container, run it with gpu-runtime "
        "(as the default runtime, or by runtimeClassName), and exempt it where kubernetes.allocation-policy "
        "is enforce. Then delete the pod.",
        code="node.pod-without-gpu",
    )
