"""What an engine calls a container, from its bundle and the engine's own files."""

from __future__ import annotations

import os
import re
from typing import Any

from gpu_runtime.diagnostics.ps.model import Container, Pod
from gpu_runtime.diagnostics.ps.origins import Origin
from gpu_runtime.diagnostics.ps.records import field, read_record

# In the order of Pod's fields.
_CONTAINERD_POD = tuple(
    f"io.kubernetes.cri.{key}"
    for key in ("sandbox-namespace", "sandbox-name", "sandbox-uid", "container-name")
)
_KUBELET_POD = tuple(
    f"io.kubernetes.{key}" for key in ("pod.namespace", "pod.name", "pod.uid", "container.name")
)
_PODMAN_INFRA = re.compile(r"[0-9a-f]{12}-infra")


class Names:
    """Images can set labels and annotations. So those count only under an engine that overwrites them."""

    def __init__(self) -> None:
        self._stores: dict[str, dict[str, str]] = {}

    def describe(self, pid: int, origin: Origin) -> Container:
        spec = read_record(f"{origin.bundle}/config.json") if origin.bundle else None
        annotations = field(spec, dict, "annotations")
        container = Container(pid, origin.engine, origin.id, origin.name, device_paths=_device_paths(spec))
        if origin.engine == "docker":
            return _with_docker_names(container, spec)
        if origin.engine == "podman":
            # conmon has the name from before any `podman rename`.
            name = self._stored_name(origin) or origin.name
            return container._replace(name=name, is_pause=bool(_PODMAN_INFRA.fullmatch(name)))
        if origin.engine == "cri":
            container = container._replace(engine="containerd")
            return _in_pod(container, annotations, _CONTAINERD_POD, "io.kubernetes.cri.container-type")
        # With conmon-rs for a supervisor, CRI-O's containers are found through the runtime's state.
        if origin.engine == "crio" or field(annotations, str, "io.container.manager") == "cri-o":
            container = container._replace(engine="crio")
            return _in_pod(container, annotations, _KUBELET_POD, "io.kubernetes.cri-o.ContainerType")
        return container._replace(name=field(annotations, str, "nerdctl/name"))

    def _stored_name(self, origin: Origin) -> str:
        store = os.path.dirname(os.path.dirname(origin.bundle))
        if store not in self._stores:
            self._stores[store] = {
                field(entry, str, "id"): field(name, str)
                for file in ("containers.json", "volatile-containers.json")
                for entry in field(read_record(f"{store}/{file}"), list)
                for name in field(entry, list, "names")[:1]
            }
        return self._stores[store].get(origin.id, "")


def _in_pod(container: Container, labels: Any, keys: tuple[str, ...], type_key: str) -> Container:
    pod = Pod(*(field(labels, str, key) for key in keys))
    is_pause = field(labels, str, type_key) in ("sandbox", "podsandbox")
    if not pod.name:
        return container._replace(is_pause=is_pause)
    return container._replace(name=pod.container, pod=pod, is_pause=is_pause)


def _with_docker_names(container: Container, spec: Any) -> Container:
    # The container's /etc/hostname gives away where the data root is.
    tail = f"/containers/{container.id}"
    parents = (os.path.dirname(field(mount, str, "source")) for mount in field(spec, list, "mounts"))
    directory = next((each for each in parents if each.endswith(tail)), f"/var/lib/docker{tail}")
    record = read_record(f"{directory}/config.v2.json")
    container = container._replace(name=field(record, str, "Name").removeprefix("/"))
    if container.name.startswith("k8s_"):  # cri-dockerd's
        labels = field(record, dict, "Config", "Labels")
        return _in_pod(container, labels, _KUBELET_POD, "io.kubernetes.docker.type")
    return container


def _device_paths(spec: Any) -> tuple[str, ...]:
    made = [field(device, str, "path") for device in field(spec, list, "linux", "devices")]
    # Not every mount: a look at a volume could hang on a file server.
    bound = [
        field(mount, str, "destination")
        for mount in field(spec, list, "mounts")
        if "/dev/nvidia" in field(mount, str, "source")
    ]
    return (*made, *bound)
