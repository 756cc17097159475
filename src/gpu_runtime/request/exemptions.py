"""Which containers of pods are exempt from `kubernetes.allocation-policy`.

A tenant chooses a pod's name, but not a namespace in which it may create none. So every exemption has a namespace.
"""

from __future__ import annotations

from gpu_runtime.config.settings import Settings

# How the API server names a DaemonSet's pod: SimpleNameGenerator in k8s.io/apiserver's pkg/storage/names, with
# the characters of k8s.io/apimachinery's pkg/util/rand.
_LONGEST_PREFIX, _SUFFIX_LENGTH = 58, 5
_SUFFIX_CHARACTERS = frozenset("bcdfghjklmnpqrstvwxz2456789")


def is_exempt(namespace: str, pod: str, container: str, settings: Settings) -> bool:
    """Whether the container is in an exempt namespace, or is a part of an exempt workload."""
    if namespace and namespace in settings.exempt_namespaces:
        return True
    prefix, suffix = pod[:-_SUFFIX_LENGTH], pod[-_SUFFIX_LENGTH:]
    for entry in settings.exempt_workloads if _SUFFIX_CHARACTERS.issuperset(suffix) else ():
        its_namespace, daemon_set, *its_container = entry.split("/")
        is_its_pod = (its_namespace, f"{daemon_set}-"[:_LONGEST_PREFIX]) == (namespace, prefix)
        if is_its_pod and its_container in ([], [container]):
            return True
    return False
