"""All that a DRA driver asks of the API server, and so all that its role has to allow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import httpx2
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.generic_resource import create_global_resource, create_namespaced_resource

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.base.failure import as_refusal

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""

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
    """A request to the API server has failed."""

    status: int | None = None
    """HTTP's, or None if the server gave none."""


@contextlib.contextmanager
def _asking(what: str) -> Iterator[None]:
    """Turns any failure into a ClusterError, whose cure depends on whose fault it is."""
    try:
        yield
    except Exception as error:
        cause, status = reason(error).rstrip("."), None
        if isinstance(error, ApiError):
            status = error.status.code
            cure, code = _CURES.get(status or 0, "See the API server's log."), "kubernetes.api-refused"
        elif isinstance(error, ConfigError):
            cure, code = _ROLE_CURE, "kubernetes.bad-kubeconfig"
        elif isinstance(error, (httpx2.HTTPError, OSError, ValueError)):  # ValueError: it is no JSON
            cure, code = "Check that the API server can be reached.", "kubernetes.api-unreachable"
        else:
            bug = as_refusal(error)
            cause, cure, code = bug.cause, bug.cure, bug.code
        failure = ClusterError(f"cannot {what}: {cause}", cure=cure, code=code)
        failure.status = status
        raise failure from error


class Cluster:
    """The API server, as one driver on one node sees it. Any thread may use it."""

    def __init__(self, kubeconfig: str, node_name: str, driver: str) -> None:
        """With no `kubeconfig`, it uses the pod's service account."""
        self.node_name, self.driver = node_name, driver
        self._ours: Any = {"spec.nodeName": node_name, "spec.driver": driver}
        try:
            config = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()
            self._client = Client(config)
        except Exception as error:  # lightkube does not validate the file, so a bad one can raise anything
            source = f"the kubeconfig {kubeconfig}" if kubeconfig else "a pod's service account"
            cause = " ".join(reason(error).split())
            raise Refusal(
                f"cannot use {source}: {cause}",
                cure="Give a valid file in --kubeconfig.",
                code="kubernetes.bad-kubeconfig",
            ) from error

    def claim(self, namespace: str, name: str) -> Object:
        with _asking(f"get the ResourceClaim {namespace}/{name}"):
            return dict(self._client.get(_Claim, name, namespace=namespace))

    def node_uid(self) -> str:
        with _asking(f"get the node {self.node_name}"):
            return str(self._client.get(_Node, self.node_name)["metadata"]["uid"])

    def slices(self) -> list[Object]:
        with _asking("list ResourceSlices"):
            return [dict(document) for document in self._client.list(_Slice, fields=self._ours)]

    def slice_changes(self) -> Iterator[None]:
        """Yields once when no later change can be missed, and then at each change to our slices."""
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
        """Replaces a slice, or creates it if it has no name yet. Gives it as it was stored."""
        with _asking("write a ResourceSlice"):
            write: Any = self._client.replace if "name" in document["metadata"] else self._client.create
            return dict(write(_Slice(document)))

    def delete_slice(self, name: str) -> None:
        with _asking(f"delete the ResourceSlice {name}"):
            self._client.delete(_Slice, name)
