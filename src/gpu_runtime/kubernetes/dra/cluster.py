"""All that the driver asks of the API server, and so all that its role has to allow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from lightkube import ApiError, Client, KubeConfig
from lightkube.generic_resource import create_global_resource, create_namespaced_resource

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.dra.names import DRIVER

Object = dict[str, Any]

# Plain dictionaries, so that nothing depends on the Kubernetes release of lightkube's models.
_Slice: Any = create_global_resource("resource.k8s.io", "v1", "ResourceSlice", "resourceslices")
_Claim: Any = create_namespaced_resource("resource.k8s.io", "v1", "ResourceClaim", "resourceclaims")
_Node: Any = create_global_resource("", "v1", "Node", "nodes")

_WATCH_SECONDS = 300
NOT_FOUND, CONFLICT = 404, 409
_ROLE_CURE = "Check the driver's credentials and its ClusterRole."
_CURES = {
    401: _ROLE_CURE,
    403: _ROLE_CURE,
    NOT_FOUND: "Check that it exists, and that the cluster runs Kubernetes 1.34 or later.",
}


class ClusterError(Refusal):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.status = code
        """HTTP's, or None if the server was not reached."""


@contextlib.contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        code, cause = error.status.code, reason(error).rstrip(".")
        cure = _CURES.get(code or 0, "See the API server's log.")
        raise ClusterError(f"cannot {what}: {cause}. {cure}", code) from None
    # Which HTTP and JSON libraries raise here depends on lightkube's release.
    except Exception as error:
        cause = reason(error).rstrip(".")
        raise ClusterError(f"cannot {what}: {cause}. Check that the API server can be reached.") from None


class Cluster:
    def __init__(self, kubeconfig: str, node_name: str) -> None:
        self.node_name = node_name
        self._ours: Any = {"spec.nodeName": node_name, "spec.driver": DRIVER}
        try:
            config = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()
            self._client = Client(config)
        except Exception as error:
            source = f"the kubeconfig {kubeconfig}" if kubeconfig else "a pod's service account"
            cause = " ".join(reason(error).split())
            raise Refusal(f"cannot use {source}: {cause}. Give a valid file in --kubeconfig.") from None

    def claim(self, namespace: str, name: str) -> Object:
        with _asking(f"get the ResourceClaim {namespace}/{name}"):
            return dict(self._client.get(_Claim, name, namespace=namespace))

    def node_uid(self) -> str:
        with _asking(f"get the node {self.node_name}"):
            return str(self._client.get(_Node, self.node_name)["metadata"]["uid"])

    def slices(self) -> list[Object]:
        with _asking("list ResourceSlices"):
            return [dict(each) for each in self._client.list(_Slice, fields=self._ours)]

    def slice_changes(self) -> Iterator[None]:
        """Yields once when no later change can be missed, and then at each."""
        with _asking("watch ResourceSlices"):
            listing = self._client.list(_Slice, fields=self._ours)
            list(listing)
            yield
            for _ in self._client.watch(
                _Slice,
                fields=self._ours,
                resource_version=listing.resourceVersion,
                server_timeout=_WATCH_SECONDS,
            ):
                yield

    def save_slice(self, document: Object) -> Object:
        """Creates it if it has no name yet. Gives it as it was stored."""
        with _asking("write a ResourceSlice"):
            write: Any = self._client.replace if "name" in document["metadata"] else self._client.create
            return dict(write(_Slice(document)))

    def delete_slice(self, name: str) -> None:
        with _asking(f"delete the ResourceSlice {name}"):
            self._client.delete(_Slice, name)
