"""Publishes labels as a NodeFeature, from which Node Feature Discovery labels the Node.

The name and the shape are gpu-feature-discovery's, so either program takes over the object of the other.
"""

from __future__ import annotations

import contextlib

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.cluster import Cluster, ClusterError, Object
from gpu_runtime.kubernetes.common.labeller import Output
from gpu_runtime.kubernetes.common.labels import Labels
from gpu_runtime.kubernetes.common.options import ServiceConfig

_NODE_NAME_LABEL = "nfd.node.kubernetes.io/node-name"


def to_node_feature(config: ServiceConfig, namespace: str, pod_name: str) -> Output:
    if not config.node_name:
        raise Refusal(
            "a NodeFeature needs the node's name",
            cure="Give --node-name, or --use-node-feature-api=false to write a file.",
            code="command.no-node-name",
        )
    cluster, name = Cluster(config.kubeconfig, config.node_name), f"nvidia-features-for-{config.node_name}"

    def write(labels: Labels | None) -> None:
        if labels is None:
            return
        stored = cluster.node_feature(namespace, name)
        if stored and stored.get("spec", {}).get("labels", {}) == labels:
            return
        metadata: Object = stored["metadata"] if stored else {"name": name, "namespace": namespace}
        metadata["labels"] = metadata.get("labels", {}) | {_NODE_NAME_LABEL: config.node_name}
        if pod_name:
            with contextlib.suppress(ClusterError):  # labels that outlive the DaemonSet are better than none
                metadata["ownerReferences"] = _daemon_sets(cluster.pod_owners(namespace, pod_name))
        cluster.save_node_feature({"metadata": metadata, "spec": {"labels": labels}})

    return write


def _daemon_sets(owners: list[Object]) -> list[Object]:
    """Leaves out blockOwnerDeletion, which takes a permission of its own."""
    wanted = ("apiVersion", "kind", "name", "uid")
    return [{key: owner[key] for key in wanted} for owner in owners if owner["kind"] == "DaemonSet"]
