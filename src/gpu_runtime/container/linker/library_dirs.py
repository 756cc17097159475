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
# A link is not made in a volume, or in a part of the rootfs that cannot be written. ldconfig would go on too.
_PASSED_OVER = (errno.EXDEV, errno.EROFS, errno.EACCES, errno.EPERM)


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
    for name in root.names(_CONF_DIR)[: limits.LINKER_CONF_FILES]:
        if len(text) > limits.MIB:
            break
        try:
            text += "\n" + os.fsdecode(root.read(f"{_CONF_DIR}/{name}", limits.IMAGE_TEXT_BYTES))
        except OSError:
            continue
    lines = text.split("\n", limits.REQUEST_ITEMS)[: limits.REQUEST_ITEMS]
    uncommented = dict.fromkeys(line.partition("#")[0].strip() for line in lines)
    named = [line for line in uncommented if line.startswith("/")][: limits.LINKER_DIRECTORIES]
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


def is_library_name(name: str) -> bool:
    """Whether ldconfig would open a file of this name: `_dl_is_dso` in glibc's elf/dl-is_dso.h."""
    return (name.startswith(("lib", "ld-")) and ".so" in name) or name.startswith(("ld.so.", "ld64.so."))


def make_soname_links(root: Root, image: Image, cache: bytes) -> None:
    """Makes the links that `cache` names and that are missing or dead. Some images leave those to the runtime."""
    from gpu_runtime.linux.elf import read_elf_in

    opens_left = limits.LINKER_OPENED_FOR_LINKS
    for parent, listed in list(ldcache.read_index(cache).directories.items())[: limits.LINKER_DIRECTORIES]:
        if parent.startswith(DRIVER_DIRS) or image.volume_over(root.real_path(parent)):
            continue
        wanted, candidates = _lacking_links(root, parent, set(listed))
        stems = {soname.partition(".so")[0] for soname in wanted}
        # A library is nearly always named like its SONAME, so the others are opened only if that is not enough.
        likely = [name for name in candidates if name.partition(".so")[0] in stems]
        unlikely = [name for name in candidates if name.partition(".so")[0] not in stems]
        found: dict[str, list[str]] = {}
        for group in (likely, unlikely):
            for name in group[:opens_left] if len(found) < len(wanted) else ():
                opens_left -= 1
                if (elf := read_elf_in(root, f"{parent}/{name}")) and elf.soname in wanted:
                    found.setdefault(elf.soname, []).append(name)
        for soname, names in found.items():
            try:
                root.link(
                    f"{parent}/{soname}", max(names, key=lambda name: ldcache.sort_key(os.fsencode(name)))
                )
            except OSError as error:
                if error.errno not in _PASSED_OVER:
                    raise


def _lacking_links(root: Root, parent: str, listed: set[str]) -> tuple[set[str], list[str]]:
    """Gives the `listed` names that lead nowhere in a directory, and the files to which they might belong.

    A link to another directory is left alone, since it may lead into a mount that is yet to be made.
    """
    try:
        with root.directory(parent) as directory:
            names, links = directory.names_and_links()
            targets = {name: directory.link_target(name) or "/" for name in links & listed}
    except OSError:
        return set(), []
    dead = {name for name, target in targets.items() if "/" not in target and target not in names}
    wanted = listed - names | dead
    return wanted, sorted(filter(is_library_name, names - listed)) if wanted else []
