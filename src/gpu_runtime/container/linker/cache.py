"""The image's /etc/ld.so.cache, with the driver in it. Nothing made from one image is ever used for another."""

from __future__ import annotations

import os

from gpu_runtime.base import limits
from gpu_runtime.config.settings import Settings
from gpu_runtime.container.linker.ldconfig import Ldconfig, find_ldconfig
from gpu_runtime.container.linker.library_dirs import library_volumes, make_mount_points, make_soname_links
from gpu_runtime.container.links import replace_with_link
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.machine import CACHE_FLAGS, ELF_MACHINES
from gpu_runtime.node.driver.catalog import stem
from gpu_runtime.plan.image import COMPAT_DIR, DRIVER_DIRS, LINKER_CACHE, LINKER_CONF, Image
from gpu_runtime.plan.model import Plan

_MOST_HWCAPS_DIRS = 64
_MOST_COMPAT_NAMES = 256
_MOST_LEFTOVERS = 256


def update_linker_cache(root: Root, plan: Plan, image: Image, settings: Settings, ldconfig: Ldconfig) -> None:
    volumes = library_volumes(root, image)
    cache = _merged(root, plan) if settings.linker_cache == "merge" and not volumes else None
    if cache is None and (program := find_ldconfig(settings)):
        # The host's ldconfig knows only the host's system directories.
        theirs = [f"include {LINKER_CONF}"] if image.linker_conf else []
        conf = [*plan.library_dirs, *theirs, *image.system_dirs, image.library32_dir]
        make_mount_points(root, volumes)
        cache = ldconfig.run(program, root.path, plan.driver_dir, volumes, conf, settings.ldconfig_timeout)
        make_soname_links(root, image, cache)
        _redirect_hwcaps(root, plan, ldcache.read_entries(cache, only_hwcaps=True))
    # With neither, the cache holds only the driver, and the loader seeks the rest in its default directories.
    root.write(
        LINKER_CACHE,
        cache or _merged(root, plan) or ldcache.merge_entries(ldcache.EMPTY, _entries(root, plan)),
    )


def _merged(root: Root, plan: Plan) -> bytes | None:
    """None if the image's own cache is missing or unusable."""
    try:
        theirs = root.read(LINKER_CACHE, limits.LINKER_CACHE_BYTES)
        cache = ldcache.merge_entries(theirs, _entries(root, plan), (*DRIVER_DIRS, *_leftovers(root, theirs)))
        hwcaps = ldcache.read_entries(theirs, only_hwcaps=True)
    except (OSError, ValueError):
        return None
    _redirect_hwcaps(root, plan, hwcaps)
    return cache


def _leftovers(root: Root, cache: bytes) -> list[str]:
    """An image that was committed from a GPU container lists that container's driver, and our links to it."""
    if not any(os.fsencode(each) in cache for each in DRIVER_DIRS):
        return []
    entries = ldcache.read_entries(cache)
    names = {each.name for each in entries if each.path.startswith(DRIVER_DIRS)}
    paths = [each.path for each in entries if each.name in names and not each.path.startswith(DRIVER_DIRS)]
    return [path for path in paths[:_MOST_LEFTOVERS] if path.startswith("/") and root.status(path) is None]


def _entries(root: Root, plan: Plan) -> list[ldcache.Entry]:
    """Those that ldconfig would make for the plan's directories: each library by its SONAME and its other links."""
    links = plan.driver_dir.links
    has_soname = {
        os.path.join(os.path.dirname(each.path), each.target)
        for each in links
        if not each.path.endswith(".so")
    }
    paths = [each.destination for each in plan.driver_dir.mounts if each.destination not in has_soname]
    paths += [each.path for each in links]
    if COMPAT_DIR in plan.library_dirs:
        paths += _compat_libraries(root)
    entries: dict[tuple[str, int], ldcache.Entry] = {}
    for directory in plan.library_dirs:
        flags = CACHE_FLAGS[32 if directory.endswith("/lib32") else 64]
        for parent, name in map(os.path.split, paths):
            if parent == directory:
                entries.setdefault((name, flags), ldcache.Entry(name, f"{parent}/{name}", flags, 0))
    return list(entries.values())


def _compat_libraries(root: Root) -> list[str]:
    """Only the files can tell: some have the driver's whole version in their SONAME, and some are no libraries."""
    from gpu_runtime.linux.elf import read_elf_in

    paths = []
    for name in root.names(COMPAT_DIR)[:_MOST_COMPAT_NAMES]:
        elf = read_elf_in(root, f"{COMPAT_DIR}/{name}") if name.startswith("lib") and ".so" in name else None
        if elf and elf.machine == ELF_MACHINES[64]:
            soname = elf.soname or name
            if name == soname or (name.endswith(".so") and soname.startswith(name)):
                paths.append(f"{COMPAT_DIR}/{name}")
    return paths


def _redirect_hwcaps(root: Root, plan: Plan, entries: list[ldcache.Entry]) -> None:
    """The loader prefers a copy under glibc-hwcaps/ whatever the order, so each becomes a link to ours."""
    ours = {
        stem(os.path.basename(mount.destination)): mount.destination
        for mount in plan.driver_dir.mounts
        if os.path.dirname(mount.destination) == plan.driver_dir.path
    }
    parents = sorted({os.path.dirname(entry.path) for entry in entries if stem(entry.name) in ours})
    if len(parents) > _MOST_HWCAPS_DIRS:
        raise ValueError(f"more than {_MOST_HWCAPS_DIRS} glibc-hwcaps directories hold copies of the driver")
    for parent in filter(root.names, parents):
        with root.directory(parent) as directory:
            for name in directory.names():
                if ".so" in name and stem(name) in ours:
                    replace_with_link(root, directory, name, ours[stem(name)])
