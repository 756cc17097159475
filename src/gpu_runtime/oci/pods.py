"""Which Kubernetes container a spec is for, judged only by what a pod's author cannot set."""

from __future__ import annotations

from gpu_runtime.base import fastjson
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.oci import spec as specs

_CONTAINERD = "io.kubernetes.cri."
_CRIO_LABELS = "io.kubernetes.cri-o.Labels"
_UID_CHARACTERS = frozenset("0123456789abcdef-")


class PodContainer(NamedTuple):
    """A container of a pod. A field that is not known is empty; Docker tells only the pod's UID."""

    uid: str = ""
    name: str = ""
    namespace: str = ""


def pod_container(spec: specs.Spec) -> PodContainer | None:
    """Identifies the container by its engine's annotations and its cgroup, or gives None if it is in no pod.

    If those sources disagree, one has been forged, and nothing is taken as known.
    """
    annotations, cgroup = specs.get(spec, "annotations", dict), specs.get(spec, "linux.cgroupsPath", str)
    identities = []
    if _CONTAINERD + "container-type" in annotations or _CONTAINERD + "sandbox-uid" in annotations:
        keys = ("sandbox-uid", "container-name", "sandbox-namespace")
        identities.append(PodContainer(*(str(annotations.get(_CONTAINERD + key, "")) for key in keys)))
    if _CRIO_LABELS in annotations:
        identities.append(_from_crio(str(annotations[_CRIO_LABELS])))
    if len(set(identities)) > 1:
        # Each engine can pass a pod's own annotations on, and so those that the other engine would set.
        return PodContainer()
    if "kubepods" not in cgroup:
        return identities[0] if identities else None
    known, uid = identities[0] if identities else PodContainer(), _uid_in(cgroup)
    return PodContainer() if uid and known.uid not in ("", uid) else known._replace(uid=known.uid or uid)


def _from_crio(text: str) -> PodContainer:
    """Reads the labels that the kubelet gave the container, which CRI-O passes on as JSON."""
    try:
        labels = fastjson.loads(text.encode("utf-8", "replace"))
        keys = ("pod.uid", "container.name", "pod.namespace")
        return PodContainer(*(str(labels.get(f"io.kubernetes.{key}", "")) for key in keys))
    except (ValueError, AttributeError):
        return PodContainer()


def _uid_in(cgroup: str) -> str:
    """Finds the pod's UID in /kubepods/burstable/pod<uid>/ID, or in kubepods-burstable-pod<uid>.slice:docker:ID."""
    for part in cgroup.replace(":", "/").split("/"):
        uid = part.removesuffix(".slice").rpartition("pod")[2].replace("_", "-")
        if "pod" in part and len(uid) >= 32 and _UID_CHARACTERS.issuperset(uid):
            return uid
    return ""
