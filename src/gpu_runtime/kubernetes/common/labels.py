"""Turns a node's features into labels, with the names and values of NVIDIA's gpu-feature-discovery. Pure.

The source is internal/lm of NVIDIA/k8s-device-plugin v0.20.0. docs/reference/labels.md lists the differences.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_runtime.kubernetes.common.features import Features, GpuFeatures
from gpu_runtime.kubernetes.common.names import GPU_RESOURCE, VENDOR, mig_resource
from gpu_runtime.kubernetes.common.selection import Selection, select_gpus
from gpu_runtime.node.model import Gpu, MigDevice

Labels = dict[str, str]
_Values = dict[str, object]

DRIVER_LABELS = f"{VENDOR}cuda."
"""The start of those that describe the driver, and not the hardware."""

_LONGEST_VALUE = 63
_MODES = {"0x030000": "graphics", "0x030200": "compute"}
# By the least compute capability of the family. A major number that is not here is of none.
_FAMILIES = {
    (1, 0): "tesla",
    (2, 0): "fermi",
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada-lovelace",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (12, 0): "blackwell",
    (13, 0): "rubin",
}


class Sharing(NamedTuple):
    """How one resource is shared."""

    replicas: int = 1
    is_renamed: bool = False
    """The replicas have a resource name of their own, so the product need not warn of them."""
    strategy: str = "time-slicing"


class Offering(NamedTuple):
    """How the GPUs are offered to Kubernetes."""

    mig_strategy: str = "none"
    selection: Selection = Selection()
    sharing: Mapping[str, Sharing] = {}
    """By the name that the resource has when it is not shared."""
    mps: bool = False


_NOT_OFFERED = Sharing(replicas=0)


def make_labels(features: Features, offering: Offering, warnings: list[str]) -> Labels:
    """Gives the labels, in the order of their names. A node with no GPU to offer has none."""
    gpus = select_gpus(features.gpus, offering.selection, [])
    if not gpus:
        return {}
    of_node = _versions(features) | _hardware([features.by_uuid[gpu.uuid] for gpu in gpus])
    of_node |= {
        "gpu.machine": features.machine,
        "mig.capable": any(gpu.mig_capable for gpu in gpus),
        "mps.capable": offering.mps,
    }
    if offering.mig_strategy != "none":
        of_node["mig.strategy"] = offering.mig_strategy
    values = _prefixed(VENDOR, of_node) | _whole_gpus(gpus, offering, warnings)
    if offering.mig_strategy == "single":
        values |= _single(gpus, features, offering)
    elif offering.mig_strategy == "mixed":
        for profile, devices in _by_profile(gpus).items():
            values |= _mig_devices(mig_resource(profile), devices, features, offering)
    return {name: label_value(value) for name, value in sorted(values.items())}


def label_value(value: object, longest: int = _LONGEST_VALUE) -> str:
    """Makes a value that Kubernetes accepts: letters, digits and `-_.`, with a letter or a digit at each end."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    words = re.sub(r"[^A-Za-z0-9_. -]", "", text).split()
    return "-".join(words).lstrip("-_.")[:longest].rstrip("-_.")


def as_lines(labels: Mapping[str, str]) -> str:
    """Spells labels as a feature file of Node Feature Discovery does."""
    return "".join(f"{name}={value}\n" for name, value in labels.items())


def _prefixed(prefix: str, values: Mapping[str, object]) -> _Values:
    return {prefix + name: value for name, value in values.items()}


def _versions(features: Features) -> _Values:
    major, minor, revision, *_ = *features.driver_version.split("."), "", ""
    cuda_major, _dot, cuda_minor = features.cuda_version.partition(".")
    driver, cuda = {"major": major, "minor": minor}, {"major": cuda_major, "minor": cuda_minor}
    return (
        _prefixed("cuda.driver-version.", driver | {"revision": revision, "full": features.driver_version})
        | _prefixed("cuda.runtime-version.", cuda | {"full": features.cuda_version})
        | _prefixed("cuda.driver.", driver | {"rev": revision})
        | _prefixed("cuda.runtime.", cuda)
    )


def _hardware(gpus: Sequence[GpuFeatures]) -> _Values:
    classes = {gpu.pci_class for gpu in gpus}
    values: _Values = {"gpu.mode": _MODES.get(classes.pop(), "unknown") if len(classes) == 1 else "unknown"}
    if len(cliques := {gpu.clique for gpu in gpus} - {""}) == 1:
        values["gpu.clique"] = cliques.pop()
    if known := [gpu.vgpu for gpu in gpus if gpu.vgpu]:
        values["vgpu.present"] = any(vgpu.present for vgpu in known)
    for vgpu in known:
        if vgpu.host_version:
            values |= {
                "vgpu.host-driver-version": vgpu.host_version,
                "vgpu.host-driver-branch": vgpu.host_branch,
            }
    return values


def _whole_gpus(gpus: Sequence[Gpu], offering: Offering, warnings: list[str]) -> _Values:
    """Describes one model: of those that are not in MIG mode the most numerous, and of equals the first."""
    counts = Counter(gpu.name for gpu in gpus)
    name = min(gpus, key=lambda gpu: (_is_split(gpu, gpus), -counts[gpu.name], gpu.index)).name
    if len(counts) > 1:
        warnings.append(
            f"this node has {len(counts)} models of GPU, and its labels describe only the {name}. "
            "A pod that selects the node by them may get another. Withhold the others to prevent that."
        )
    gpu = min((gpu for gpu in gpus if gpu.name == name), key=lambda gpu: (not gpu.memory, gpu.mig_enabled))
    sharing = _NOT_OFFERED if gpu.mig_enabled else offering.sharing.get(GPU_RESOURCE, Sharing())
    values = _resource(name, [], counts[name], sharing)
    if gpu.memory:
        values["memory"] = gpu.memory >> 20
    major, minor = map(int, gpu.compute_capability.split("."))
    if major:
        fitting = [family for least, family in _FAMILIES.items() if (major, 0) <= least <= (major, minor)]
        values |= {"family": ["undefined", *fitting][-1], "compute.major": major, "compute.minor": minor}
    return _prefixed(f"{GPU_RESOURCE}.", values)


def _is_split(gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Whether a GPU is in MIG mode. One that failed before it could tell is taken to be as its like are."""
    alike = [other for other in gpus if other.name == gpu.name and not other.fault] if gpu.fault else []
    return gpu.mig_enabled or (bool(alike) and all(other.mig_enabled for other in alike))


def _resource(model: str, suffixes: list[str], count: int, sharing: Sharing) -> _Values:
    """Gives the labels that every resource has. If the product is too long, it is the model that is cut."""
    is_shared = sharing.replicas > 1
    suffix = "".join(f"-{word}" for word in suffixes)
    suffix += "-SHARED" if is_shared and not sharing.is_renamed else ""
    return {
        "product": label_value(model, _LONGEST_VALUE - len(suffix)) + suffix,
        "count": count,
        "replicas": sharing.replicas,
        "sharing-strategy": sharing.strategy if is_shared else "none",
    }


def _by_profile(gpus: Sequence[Gpu]) -> dict[str, list[tuple[Gpu, MigDevice]]]:
    devices: dict[str, list[tuple[Gpu, MigDevice]]] = {}
    for gpu in gpus:
        for mig in gpu.mig_devices:
            if mig.profile:
                devices.setdefault(mig.profile, []).append((gpu, mig))
    return devices


def _single(gpus: Sequence[Gpu], features: Features, offering: Offering) -> _Values:
    """Describes the MIG devices as if they were the GPUs, or says INVALID if they are not all alike."""
    split = [gpu for gpu in gpus if gpu.mig_enabled]
    if not split:
        return {}
    profiles = list(_by_profile(split).values())
    if len(profiles) == 1 and all(gpu.mig_devices or gpu.fault for gpu in gpus):
        return _mig_devices(GPU_RESOURCE, profiles[0], features, offering)
    invalid = _resource(split[0].name, ["MIG", "INVALID"], 0, _NOT_OFFERED)
    return _prefixed(f"{GPU_RESOURCE}.", invalid | {"sharing-strategy": "", "memory": 0})


def _mig_devices(
    resource: str, devices: Sequence[tuple[Gpu, MigDevice]], features: Features, offering: Offering
) -> _Values:
    gpu, mig = devices[0]
    profile = mig_resource(mig.profile).removeprefix(mig_resource(""))
    values = _resource(gpu.name, ["MIG", profile], len(devices), offering.sharing.get(resource, Sharing()))
    values["memory"] = mig.memory >> 20
    return _prefixed(f"{resource}.", values | dict(features.by_uuid[gpu.uuid].migs.get(mig.uuid, {})))
