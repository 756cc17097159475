"""Makes up for running ldconfig before the container's volumes are mounted, and on a read-only image.

The result is as if the container had run it: libraries in volumes are listed, and SONAME links exist.
"""

from __future__ import annotations

import errno
import os

from gpu_runtime.base import limits
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.files import is_within
from gpu_runtime.plan.image import DRIVER_DIRS, Image

_CONF_DIR = "/etc/ld.so.conf.d"
_NEVER_LIBRARIES = ("/dev/", "/proc/", "/sys/", "/run/", "/var/run/", "/etc/host", "/etc/resolv.conf")
_MOST_CONF_FILES = 256
_MOST_DIRS = 1024
_MOST_NEW_LINKS = 256


def library_volumes(root: Root, image: Image) -> dict[str, str]:
    """Finds the bind mounts that ldconfig would look into, such as a host's CUDA: sources by destination."""
    candidates = {
        path: volume.source
        for path, volume in image.volumes.items()
        if volume.source.startswith("/") and not (path + "/").startswith(_NEVER_LIBRARIES) and path != "/"
    }
    if not candidates:
        return {}
    text = image.linker_conf or ""
    for name in root.names(_CONF_DIR)[:_MOST_CONF_FILES]:
        if len(text) > limits.MIB:
            break
        try:
            text += "\n" + os.fsdecode(root.read(f"{_CONF_DIR}/{name}", limits.IMAGE_TEXT_BYTES))
        except OSError:
            continue
    lines = text.split("\n", limits.REQUEST_ITEMS)[: limits.REQUEST_ITEMS]
    uncommented = dict.fromkeys(line.partition("#")[0].strip() for line in lines)
    named = [line for line in uncommented if line.startswith("/")][:_MOST_DIRS]
    directories = {root.real_path(path) for path in {*named, *image.system_dirs, _CONF_DIR}}
    ordered = sorted(directory + "/" for directory in directories)
    # A volume counts if it covers one of those directories, or is mounted directly in one.
    chosen = {
        path: source
        for path, source in candidates.items()
        if _starting_with(ordered, path + "/") or os.path.dirname(path) in directories
    }
    # A configuration that is itself mounted can name any of the others.
    return candidates if any(is_within(path, root.real_path(_CONF_DIR)) for path in chosen) else chosen


def _starting_with(ordered: list[str], prefix: str) -> range:
    """Gives the positions, in a sorted list, of the strings that start with `prefix`."""
    from bisect import bisect_left

    return range(bisect_left(ordered, prefix), bisect_left(ordered, prefix + "\U0010ffff"))


def make_mount_points(root: Root, volumes: dict[str, str]) -> None:
    """Makes the volumes' mount points, for the sandbox. The runtime would make them a moment later."""
    for path, source in volumes.items():
        try:
            if os.path.isdir(source):
                os.close(root.handle(path, create=True))
            elif os.path.isfile(source) and root.locate(path)[1] is None:
                root.write(path, b"")
        except OSError:
            continue


def make_soname_links(root: Root, image: Image, cache: bytes) -> None:
    """Makes the links that `cache` names and the image lacks. Some images leave those to the runtime."""
    from gpu_runtime.linux.elf import read_elf_in

    budget = _MOST_NEW_LINKS
    for parent, names in list(ldcache.names_by_directory(cache).items())[:_MOST_DIRS]:
        if parent.startswith(DRIVER_DIRS) or image.volume_over(root.real_path(parent)):
            continue
        present = root.names(parent)
        for soname in sorted(names.difference(present)) if present else ():
            for at in reversed(_starting_with(present, soname.partition(".so")[0])):
                name = present[at]
                budget -= 1
                if budget < 0:
                    return
                elf = read_elf_in(root, f"{parent}/{name}")
                if elf and elf.soname == soname:
                    try:
                        root.link(f"{parent}/{soname}", name)
                    except OSError as error:
                        if error.errno != errno.EXDEV:  # a volume, which is passed over like the known ones
                            raise
                    break
