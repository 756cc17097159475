"""Our links in an image: making them, and removing those that are out of date."""

from __future__ import annotations

import os

from gpu_runtime.linux.confined import Directory, Root
from gpu_runtime.node.driver import catalog
from gpu_runtime.plan.image import DRIVER_DIRS, DROP_IN, EGL_PROFILE, Image
from gpu_runtime.plan.model import Link

_OUR_TARGETS = tuple(path + "/" for path in DRIVER_DIRS)
_ASIDE = ".{}.before-gpu-runtime"


def make_links(root: Root, links: tuple[Link, ...], image: Image, warnings: list[str]) -> None:
    by_parent: dict[str, dict[str, str]] = {}
    for link in links:
        parent, name = os.path.split(link.path)
        by_parent.setdefault(parent, {})[name] = link.target
    # The image was committed from a GPU container. In a plain directory, other containers may be using the links.
    if os.path.ismount(root.path) and root.status(DROP_IN):
        remove_links(root, image, keep=links)
    for parent, wanted in by_parent.items():
        try:
            with root.directory(parent, create=True) as directory:
                for name, target in wanted.items():
                    try:
                        replace_with_link(root, directory, name, target)
                    except OSError as error:
                        warnings.append(f"cannot link {parent}/{name} in the image: {error.strerror}.")
        except OSError as error:
            warnings.append(f"cannot make links in the image's {parent}: {error.strerror}.")


def _is_ours(directory: Directory, name: str) -> bool:
    return (directory.link_target(name) or "").startswith(_OUR_TARGETS)


def replace_with_link(root: Root, directory: Directory, name: str, target: str) -> None:
    if directory.exists(name) and not _is_ours(directory, name) and not _is_overlay(root):
        directory.rename(name, _ASIDE.format(name))
    directory.link(name, target)


def _is_overlay(root: Root) -> bool:
    """Then the image keeps its own copy of a file, and renaming ours would only copy it up."""
    from gpu_runtime.linux.mounts import read_mounts

    # Asked for each file that is displaced, and the image decides how many those are.
    if root.is_overlay is None:
        root.is_overlay = any(
            each.point == root.path and "overlay" in each.filesystem for each in read_mounts()
        )
    return root.is_overlay


def remove_links(root: Root, image: Image, keep: tuple[Link, ...] = ()) -> None:
    """Ours, from the usual places, bringing back whatever each displaced."""
    kept = {link.target for link in keep}
    data = [os.path.dirname(f"{base}/{name}") for name, (base, _) in catalog.DATA_FILES.items()]
    firmware = [f"/lib/firmware/nvidia/{version}" for version in root.names("/lib/firmware/nvidia")[:64]]
    sockets = [os.path.dirname(f"/var/run/{name}") for name in catalog.SOCKETS]
    bases = (image.library_dir, image.library32_dir)
    libraries = [base + below for base in bases for below in ("", "/gbm", "/vdpau")]
    libraries += [
        f"{base}/glibc-hwcaps/{name}" for base in bases for name in root.names(base + "/glibc-hwcaps")[:64]
    ]
    xorg = [each.format(lib=base) for each in catalog.XORG_DIRS for base in (image.library_dir, "/usr/lib64")]
    for path in dict.fromkeys(
        ["/usr/bin", *libraries, *xorg, *data, *firmware, *sockets, os.path.dirname(EGL_PROFILE)]
    ):
        try:
            with root.directory(path) as directory:
                for name in directory.names():
                    if not _is_ours(directory, name) or directory.link_target(name) in kept:
                        continue
                    directory.remove(name)
                    if directory.exists(_ASIDE.format(name)):
                        directory.rename(_ASIDE.format(name), name)
        except OSError:
            continue
