"""Gives a container one Vulkan manifest for each word size. With two, programs see every GPU twice.

A manifest that names its library by SONAME serves both word sizes, and one that gives a path serves only one.
"""

from __future__ import annotations

import os

from gpu_runtime.node.driver import contents
from gpu_runtime.node.model import DriverFile, Library
from gpu_runtime.plan.image import Image
from gpu_runtime.plan.model import Link

# They list the only manifests to read (Vulkan-Loader, LoaderDriverInterface.md).
_OVERRIDES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")


def fit_manifests(
    links: list[Link],
    image: Image,
    files: dict[DriverFile, str],
    libraries: dict[Library, str],
    warnings: list[str],
) -> list[Link]:
    """Gives `links` without those to the host's manifests that would repeat another manifest.

    The image's own are never removed, because its scripts may name them.
    """
    granted = {item.bits for item in libraries if contents.stem(item.name) in contents.VULKAN_LIBRARIES}
    ours = {file.path: file for file in files if file.path in contents.VULKAN_MANIFESTS}
    # A manifest at one of our own paths is about to be replaced.
    theirs = {
        path: _sizes_served(library, image) for path, library in image.vulkan_manifests if path not in ours
    }
    named = [path for name in _OVERRIDES for path in image.env.get(name, "").split(":")]

    def fitted(link: Link) -> Link | None:
        library = ours[link.path].library
        sizes = granted & ({contents.VULKAN_MANIFESTS[link.path]} if "/" in library else {64, 32})
        if sizes == {32} and _sizes_served(library, image) == {64}:
            warnings.append(f"32-bit programs get no Vulkan: in this image, {library} is a 64-bit library.")
            return None
        if earlier := next((path for path, target in image.vulkan_manifests if target == link.target), None):
            return link._replace(path=earlier)
        rivals = [path for path, served in theirs.items() if served & sizes]
        if not rivals or link.path in named or os.path.dirname(link.path) in named:
            return link
        if sizes.issubset(size for path in rivals for size in theirs[path]):
            return None
        return link._replace(path=rivals[0], reason="the image's own manifest serves only one word size")

    return list(filter(None, (fitted(link) if link.path in ours else link for link in links)))


def _sizes_served(library: str, image: Image) -> set[int]:
    """Gives the word sizes for which a manifest's library leads to one of our links at the usual paths."""
    if "/" not in library:
        return {64, 32}
    usual = {image.real_path(image.library32_dir): {32}, image.real_path(image.library_dir): {64}}
    return usual.get(image.real_path(os.path.dirname(library)), set())
