"""Finds the pods that hold devices, from the kubelet alone, so that no service needs the right to read pods."""

from __future__ import annotations

import os
from collections import defaultdict

from gpu_runtime.kubernetes.common.events import PodRef
from gpu_runtime.kubernetes.common.podresources import list_resources
from gpu_runtime.linux import files
from gpu_runtime.linux.confined import Root

# The kubelet's default podLogsDir. Each pod has NAMESPACE_NAME_UID there (BuildPodLogsDirectory, in
# pkg/kubelet/kuberuntime/helpers.go), and neither a namespace nor a name can hold an underscore.
_POD_LOGS = "/var/log/pods"


def find_holders(kubelet_root_dir: str, host_mount: str) -> dict[PodRef, set[str]]:
    """Gives the UUIDs, in lower case, that each running pod has from a device plugin or a claim."""
    held = defaultdict[tuple[str, str], set[str]](set)
    for (namespace, pod, _), resources in list_resources(kubelet_root_dir).items():
        held[namespace, pod] |= resources.uuids
    uids = _pod_uids(host_mount)
    return {PodRef(*pod, uids.get(pod, "")): uuids for pod, uuids in held.items() if uuids}


def _pod_uids(host_mount: str) -> dict[tuple[str, ...], str]:
    """Gives the pods' UIDs by namespace and name. Of several pods that have had one name, the newest counts."""
    with Root(host_mount or "/") as host:
        directory = files.under(host.path, host.real_path(_POD_LOGS))

    def age(name: str) -> float:
        status = files.status_of(os.path.join(directory, name))
        return status.st_mtime if status else 0

    parts = (name.split("_") for name in sorted(files.list_names(directory), key=age))
    return {tuple(part[:2]): part[2] for part in parts if len(part) == 3}
