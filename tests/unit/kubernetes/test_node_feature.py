"""Labels as a NodeFeature: created, changed, and otherwise left alone."""

import copy

from gpu_runtime.kubernetes.common import node_feature
from gpu_runtime.kubernetes.common.options import ServiceConfig

OWNER = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "gfd", "uid": "1"}


class Cluster:
    def __init__(self):
        self.saved = []

    def node_feature(self, namespace, name):
        return copy.deepcopy(self.saved[-1]) if self.saved else None

    def pod_owners(self, namespace, name):
        return [OWNER | {"blockOwnerDeletion": True}]

    def save_node_feature(self, document):
        self.saved.append(document)


def test_a_node_feature_is_written_only_when_its_labels_differ(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(node_feature, "Cluster", lambda *_: cluster)
    publish = node_feature.to_node_feature(ServiceConfig(node_name="n1"), "nvidia", "gfd-abcde")
    for labels in (None, {"a": "1"}, {"a": "1"}, None, {"a": "2"}):
        publish(labels)
    assert [document["spec"]["labels"] for document in cluster.saved] == [{"a": "1"}, {"a": "2"}]
    assert cluster.saved[0]["metadata"] == {
        "name": "nvidia-features-for-n1",
        "namespace": "nvidia",
        "labels": {"nfd.node.kubernetes.io/node-name": "n1"},
        "ownerReferences": [OWNER],
    }
