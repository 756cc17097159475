"""The parts of a spec that say which pod it is for, as CRI-O 1.30 to 1.34 writes them. CRI-O itself has not run.

A later annotation replaces an earlier one of the same name, so the order of each union here is CRI-O's.
"""

import json

POD = "839d72b2-2fcb-4351-ba41-4e29a128af2a"
_ID, _SANDBOX_ID = "5c" * 32, "a7" * 32


def crio_container(uid=POD, namespace="team", *, pod_annotations=None, own_annotations=None):
    """A pod's container (internal/factory/container/container.go, SpecAddAnnotations).

    `own_annotations` are a device plugin's, or those of a checkpoint image (server/container_restore.go).
    """
    labels = _labels(uid, namespace, "main")
    own = {"io.kubernetes.container.hash": "1f0e9a3b", "io.kubernetes.container.restartCount": "0"}
    own |= own_annotations or {}
    annotations = _of_pod(pod_annotations) | _crios("container", _ID, labels, own) | own | labels
    return _spec(annotations, uid, _ID)


def crio_infra(uid=POD, namespace="team", *, pod_annotations=None):
    """The infra container, which runs if a pod has shareProcessNamespace (server/sandbox_run_linux.go)."""
    labels, of_pod = _labels(uid, namespace, "POD"), _of_pod(pod_annotations)
    return _spec(_crios("sandbox", _SANDBOX_ID, labels, of_pod) | of_pod | labels, uid, _SANDBOX_ID)


def _labels(uid, namespace, container):
    fields = {"pod.name": "train", "pod.namespace": namespace, "pod.uid": uid, "container.name": container}
    return {f"io.kubernetes.{name}": value for name, value in fields.items()}


def _of_pod(annotations):
    return (annotations or {}) | {"kubernetes.io/config.source": "api"}


def _crios(kind, container_id, labels, annotations):
    """CRI-O's own keys (internal/annotations/annotations.go)."""
    fields = {
        "ContainerType": kind,
        "ContainerID": container_id,
        "SandboxID": _SANDBOX_ID,
        "Labels": json.dumps(labels, separators=(",", ":"), sort_keys=True),
        "Annotations": json.dumps(annotations, separators=(",", ":"), sort_keys=True),
    }
    keys = {f"io.kubernetes.cri-o.{name}": value for name, value in fields.items()}
    return keys | {"io.container.manager": "cri-o"}


def _spec(annotations, uid, container_id):
    cgroup = f"kubepods-burstable-pod{uid.replace('-', '_')}.slice:crio:{container_id}"
    return {"annotations": annotations, "linux": {"cgroupsPath": cgroup}}
