"""Tells whether an image's linker cache is up to date, so that ldconfig would find nothing new.

ldconfig (`search_dir` in glibc's elf/ldconfig.c) opens each file with a library's name in each directory, and lists
it under its SONAME. Even one system call for each library would cost a large image too much. So the directories'
listings are compared with the cache's names, and only what those leave unexplained is opened. That shows:

- Every directory in the cache is one that ldconfig would search, and still has all its names.
- Every library in those directories has its SONAME link, and has its entry or loses to an earlier one anyway.
- Of entries with one name, the first is in the earliest directory, and is a library.

It takes three things on trust. Only the first applies to a directory that is newer than the cache, where every
library is opened. So file times can only add to the checks.

- ldconfig wrote the cache: it is in order, and an entry's name is its file's.
- A name in the cache is the library that it was. The same goes for libfoo.so.1.2, if the link libfoo.so.1 is in the
  cache and no other file is named like that.
- That link leads to that file. This is checked, unless a directory has more than `LINKER_CHECKED_LINKS` such pairs.
"""

from __future__ import annotations

import os
import stat

from gpu_runtime.base import limits
from gpu_runtime.base.errors import quoted
from gpu_runtime.container.linker.conf import configured_directories
from gpu_runtime.container.linker.library_dirs import is_library_name
from gpu_runtime.container.links import ASIDE_SUFFIX
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.confined import Directory, Root, quoted_reason
from gpu_runtime.linux.machine import CACHE_FLAGS, ELF_MACHINES, GLIBC_LOADER
from gpu_runtime.plan.image import COMPAT_DIR, DEBIAN_DIRS, DRIVER_DIRS, LINKER_CACHE, OTHER_DIRS, Image

# Subdirectories for certain processors. Before 2.37, ldconfig also searched those after the first: see
# `is_hwcap_platform` in elf/ldconfig.c.
_HWCAPS_DIRS = frozenset(
    ("glibc-hwcaps", "tls", "sse2", "x86_64", "avx512_1", "i586", "i686", "haswell", "xeon_phi", "aarch64", "atomics")
)  # fmt: skip

# A library to the loader: its name, and the part of an entry's flags that gives its ABI.
Key = tuple[str, int]


def why_stale(root: Root, image: Image, first_dirs: tuple[str, ...], driver: dict[str, int]) -> str | None:
    """Says why the cache may be out of date, or gives None if it is not. It changes nothing.

    `first_dirs` go ahead of the image's directories. `driver` has the word size of each path that a merge would add.
    """
    try:
        # The host's ldconfig adds its own family's system directories, whichever the image's is.
        system_dirs = (*image.system_dirs, image.library32_dir, *DEBIAN_DIRS, *OTHER_DIRS)
        paths = [*first_dirs, *configured_directories(root), *system_dirs]
        _Check(root, driver).run(paths, has_compat=COMPAT_DIR in first_dirs)
    except (OSError, ValueError) as error:
        return quoted_reason(error)
    return None


class _Check:
    """One comparison of a cache with an image. The first doubt raises ValueError or OSError."""

    def __init__(self, root: Root, driver: dict[str, int]) -> None:
        self.root = root
        self.driver = {(path.rpartition("/")[2], _abi(bits)) for path, bits in driver.items()}
        self.opens_left = limits.LINKER_CHECKED_FILES
        self.index = ldcache.read_index(root.read(LINKER_CACHE, limits.LINKER_CACHE_BYTES))
        self.written = (status := root.status(LINKER_CACHE)) and status.st_mtime_ns
        # The cache's names and their ABIs in each directory, by its path without links, in the order of the search.
        self.cached: dict[str, dict[str, int]] = {}

    def run(self, paths: list[str], *, has_compat: bool) -> None:
        """Checks the directories at `paths`. The merge itself lists the driver's, and with `has_compat` CUDA's."""
        if self.index.has_hwcaps:
            raise ValueError("the cache has entries for certain processors")
        real_paths = {}
        for path in dict.fromkeys(paths):
            real, status = self.root.locate(path)
            real_paths[path] = real
            if status and not real.startswith(DRIVER_DIRS):
                self.cached.setdefault(real, {})
        if len(self.index.directories) > limits.LINKER_DIRECTORIES:
            raise ValueError(f"the cache has more than {limits.LINKER_DIRECTORIES} directories")
        for path, names in self.index.directories.items():
            if path.startswith(DRIVER_DIRS):
                continue
            real = real_paths[path] = real_paths.get(path) or self.root.real_path(path)
            if real not in self.cached:
                raise ValueError(f"the cache lists {quoted(path)}, which ldconfig would not search")
            self.cached[real].update(names)
        winners = self._winners(real_paths)
        for path in self.cached:
            if not (has_compat and path == real_paths[COMPAT_DIR]):
                with self.root.directory(path) as directory:
                    self._check_directory(path, directory, winners.get(path, set()))

    def _winners(self, real_paths: dict[str, str]) -> dict[str, set[str]]:
        """Checks the order of entries with one name, and gives by directory those that hide another."""
        rank = {path: position for position, path in enumerate(self.cached)}
        winners: dict[str, set[str]] = {}
        for (name, abi), paths in self.index.namesakes.items():
            if (name, abi) not in self.driver:
                places = [real_paths[path] for path in paths if not path.startswith(DRIVER_DIRS)]
                if len(places) > 1:
                    if places[0] != min(places, key=rank.__getitem__):
                        raise ValueError(f"the cache prefers another {quoted(name)} than ldconfig would")
                    winners.setdefault(places[0], set()).add(name)
        return winners

    def _check_directory(self, path: str, directory: Directory, winners: set[str]) -> None:
        cached = self.cached[path]
        names, links = directory.names_and_links()
        if gone := cached.keys() - names:
            raise ValueError(f"the cache lists {quoted(f'{path}/{min(gone)}')}, which is missing")
        for name in sorted(_HWCAPS_DIRS & names):
            if self.root.names(f"{path}/{name}"):
                raise ValueError(f"{quoted(f'{path}/{name}')} may hold libraries for certain processors")

        # The loader needs no entry, since every program has it already.
        unlisted = names.difference(cached, [GLIBC_LOADER.rpartition("/")[2]])
        if os.fstat(directory.fd).st_mtime_ns > (self.written or 0):
            doubtful = unlisted.union(cached)
        else:
            pairs = _pair_with_links(unlisted - links, links.intersection(cached))
            if len(pairs) <= limits.LINKER_CHECKED_LINKS:
                pairs = {link: file for link, file in pairs.items() if directory.link_target(link) == file}
            doubtful = unlisted.difference(pairs.values()) | winners
        if any(name.endswith(ASIDE_SUFFIX) for name in doubtful):
            raise ValueError(f"an earlier grant has set files aside in {quoted(path)}")

        to_open = sorted(filter(is_library_name, doubtful))
        self.opens_left -= len(to_open)
        if self.opens_left < 0:
            raise ValueError(
                f"it would take opening more than {limits.LINKER_CHECKED_FILES} libraries to tell"
            )
        for name in to_open:
            self._check_file(path, name, directory.link_target(name) if name in links else None, names)

    def _check_file(self, parent: str, name: str, target: str | None, siblings: set[str]) -> None:
        """Checks that the cache has what ldconfig would make of one file, or of a link to `target`."""
        path, cached = f"{parent}/{name}", self.cached[parent]
        is_ours = target is not None and target.startswith(DRIVER_DIRS)
        key = None if is_ours else self._key_of(path, is_link=target is not None)
        if key is None:
            if any(name == ours for ours, _ in self.driver):
                return
            if name in cached and not is_ours:
                raise ValueError(f"the cache lists {quoted(path)}, which is no library")
            if target and name.endswith(".so") and any(ours.startswith(name) for ours, _ in self.driver):
                raise ValueError(f"{quoted(path)} may lead to the driver")
        elif key not in self.driver:
            if name in cached and key != (name, cached[name]):
                raise ValueError(f"{quoted(path)} is not the library that the cache lists")
            if name not in cached and not (key[0] in siblings and self._is_served(key, parent)):
                raise ValueError(f"the cache lacks {quoted(path)}, or its link {quoted(key[0])} is broken")

    def _is_served(self, key: Key, parent: str) -> bool:
        """Whether the loader gets a library for `key` from the directory `parent`, or from an earlier one."""
        name, abi = key
        for path, cached in self.cached.items():
            if cached.get(name) == abi:
                return self._key_of(f"{path}/{name}", is_link=True) == key
            if path == parent:
                break
        return False

    def _key_of(self, path: str, *, is_link: bool) -> Key | None:
        """Gives the key under which ldconfig would list a file, or None for a linker script or a dead link."""
        status = self.root.status(path)
        if not (status and stat.S_ISREG(status.st_mode)):
            return None
        with open(self.root.open_regular(path), "rb", buffering=0) as file:
            if file.read(4) != b"\x7fELF":
                return None
        from gpu_runtime.linux.elf import read_elf_in

        elf = read_elf_in(self.root, path)
        if elf is None or elf.machine != ELF_MACHINES[elf.bits]:
            raise ValueError(f"{quoted(path)} is damaged, or is for another processor")
        name = path.rpartition("/")[2]
        soname = elf.soname or name
        is_for_linking = is_link and name.endswith(".so") and soname.startswith(name)
        return name if is_for_linking else soname, _abi(elf.bits)


def _abi(bits: int) -> int:
    return CACHE_FLAGS[bits] & ldcache.ABI_MASK


def _pair_with_links(files: set[str], links: set[str]) -> dict[str, str]:
    """Gives each link the file that is named like it but for a longer version, if there is just one."""
    pairs: dict[str, str] = {}
    contested = []
    for file in files:
        link = file.rpartition(".")[0]
        while link and link not in links:
            link = link.rpartition(".")[0]
        # A plain libfoo.so is for linking, and says nothing of the SONAME.
        if ".so." in link and pairs.setdefault(link, file) != file:
            contested.append(link)
    for link in contested:
        pairs.pop(link, None)
    return pairs
