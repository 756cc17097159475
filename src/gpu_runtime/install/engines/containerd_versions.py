"""The versions of containerd's files. Each has its own name for the CRI plugin's table.

Releases disagree on which table counts when files mix versions, so the files can only suggest an order to try.
"""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, listed
from gpu_runtime.install.engines.document import Document

PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}


def names_plugins(document: Document) -> bool:
    """Whether the file may name a plugin. If not, it means the same in every version: only those names differ."""
    return any(
        document.data.get(key) for key in ("plugins", "disabled_plugins", "required_plugins", "imports")
    )


def declared_version(layer: Document) -> int:
    """Gives the version that a file declares, or 0. Those after 3 kept its name for the table."""
    declared = layer.expect(("version",), int)
    if declared is not None and declared < 1:
        cause = f"{layer.path} has version = {declared}, but containerd's start at 1"
        raise Refusal(cause, cure="Correct it.", code="install.invalid-engine-file")
    return min(declared or 0, 3)


def _versions_used(layers: list[Document]) -> list[int]:
    """Lists the versions whose table for CRI is in any of the files."""
    return [
        version
        for version, name in PLUGINS.items()
        if any(layer.get(("plugins", name)) is not None for layer in layers)
    ]


def version_of(layers: list[Document]) -> int:
    """Gives the version whose table is likeliest to count. If the files name no plugin it is 2, which all can read.

    Up to 2.2, containerd merges `version` like any other key, and does not migrate runtimes over those of version 3.
    """
    declared = [version for version in map(declared_version, layers) if version]
    if any(layer.get(("plugins", PLUGINS[3], "containerd", "runtimes")) for layer in layers):
        return 3
    if declared:
        return declared[-1]
    return next(iter(_versions_used(layers[:1])), 1 if names_plugins(layers[0]) else 2)


def versions_to_try(layers: list[Document]) -> list[int]:
    """Lists the versions whose table may count, the likeliest first."""
    likeliest = version_of(layers)
    others = {*_versions_used(layers), *map(declared_version, layers)} - {0}
    # containerd 2.1 drops the runtimes of version 1, but reads the table of version 3 in any file.
    return list(dict.fromkeys([likeliest, *sorted(others, reverse=True), *([3] if likeliest == 1 else [])]))


def version_warnings(layers: list[Document]) -> list[str]:
    """Warns if the files' versions make some release ignore their runtimes."""
    main = layers[0]
    versions = {layer.path: declared_version(layer) for layer in layers if declared_version(layer)}
    if main.path not in versions and 1 in _versions_used([main]):
        versions = {main.path: 1, **versions}
    if len(set(versions.values())) > 1:
        mixture = listed(f"{path} is of version {version}" for path, version in versions.items())
        return [
            f"containerd's files mix versions: {mixture}. Releases differ in whose runtimes they ignore, and 2.3 "
            "does not start if an import is newer than the main file. Give them one version, and run install again."
        ]
    version = next(iter(versions.values()), version_of(layers))
    if version == 1:
        return [
            f"{main.path} is of version 1, whose runtimes containerd 2 ignores before 2.3. For those releases, "
            "convert it with `containerd config migrate`, and run install again."
        ]
    if not versions and names_plugins(main):
        return [
            f"{main.path} uses the names of version {version} but has no version line, so containerd can "
            f"ignore them. Put `version = {version}` at its top."
        ]
    return []
