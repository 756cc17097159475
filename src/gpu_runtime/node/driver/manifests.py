"""Reads the small files by which the loaders of OpenCL, Vulkan and EGL find a vendor's library."""

from __future__ import annotations

import os

from gpu_runtime.base import fastjson, limits
from gpu_runtime.linux.confined import Root
from gpu_runtime.node.driver import contents

_MOST_MANIFESTS = 64


def named_library(root: Root, path: str) -> str:
    """Gives the library that a loader's file names, as it names it, or "" if that cannot be told."""
    try:
        data = root.read(path, limits.CONFIG_BYTES)
        if path.endswith(".icd"):
            return os.fsdecode(data).strip()
        document = fastjson.loads(data)
        entry = document.get("ICD") or document.get("layer") or document["layers"][0]
        return str(entry["library_path"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return ""


def vulkan_manifests(root: Root, directories: list[str]) -> dict[str, str]:
    """Finds the Vulkan manifests that name NVIDIA's driver, and gives each one's library by its path.

    They are known by what they say, because every distribution names them differently. A link that an
    earlier grant left in an image leads nowhere yet, and its target stands in place of the library.
    """
    found = {}
    for directory in (os.path.join(base, contents.VULKAN_DIR) for base in directories):
        names = [name for name in root.names(directory) if name.endswith(".json") and "layers" not in name]
        for path in (f"{directory}/{name}" for name in names[:_MOST_MANIFESTS]):
            library = named_library(root, path)
            if contents.stem(os.path.basename(library)) in contents.VULKAN_LIBRARIES:
                found[path] = library
            elif not library and (target := root.real_path(path)).endswith(tuple(contents.VULKAN_MANIFESTS)):
                found[path] = target
    return found
