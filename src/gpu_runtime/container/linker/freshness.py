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
  In one that has, whatever file a SONAME link of the cache leads to is also taken to have that SONAME. So is a
  further link that leads to such a name.
"""

from __future__ import annotations

import errno
import os

from gpu_runtime.base import limits
from gpu_runtime.base.errors import quoted
from gpu_runtime.container.linker.conf import configured_directories
from gpu_runtime.container.linker.library_dirs import is_library_name
from gpu_runtime.container.links import ASIDE_SUFFIX
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.confined import Directory, Root, quoted_reason
from gpu_runtime.linux.machine import CACHE_FLAGS, ELF_MACHINES, GLIBC_LOADER
from gpu_runtime.plan.image import COMPAT_DIR, DEBIAN_DIRS, DRIVER_DIRS, LINKER_CACHE, OTHER_DIRS, Image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_runtime.linux.elf import Elf

# What opening a dead link gives, or anything but a regular file.
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL)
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
        self.targets: dict[tuple[str, str], str | None] = {}
        self.files: dict[tuple[str, str], Elf | None] = {}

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
            doubtful = _unexplained(unlisted, links, directory) | winners
        if any(name.endswith(ASIDE_SUFFIX) for name in doubtful):
            raise ValueError(f"an earlier grant has set files aside in {quoted(path)}")

        to_open = sorted(filter(is_library_name, doubtful))
        self.opens_left -= len(to_open)
        if self.opens_left < 0:
            raise ValueError(
                f"it would take opening more than {limits.LINKER_CHECKED_FILES} libraries to tell"
            )
        for name in to_open:
            self._check_file(directory, path, name, names)

    def _check_file(self, directory: Directory, parent: str, name: str, siblings: set[str]) -> None:
        """Checks that the cache has what ldconfig would make of one file or link."""
        path, cached, target = f"{parent}/{name}", self.cached[parent], self._target(directory, parent, name)
        is_ours = target is not None and target.startswith(DRIVER_DIRS)
        key = None if is_ours else self._key_of(directory, parent, name)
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
            if name not in cached and not (key[0] in siblings and self._is_served(key, directory, parent)):
                raise ValueError(f"the cache lacks {quoted(path)}, or its link {quoted(key[0])} is broken")

    def _is_served(self, key: Key, directory: Directory, parent: str) -> bool:
        """Whether the loader gets a library for `key` from this directory, or from an earlier one."""
        name, abi = key
        for path, cached in self.cached.items():
            if path == parent:
                break
            if cached.get(name) == abi:
                with self.root.directory(path) as earlier:
                    return self._key_of(earlier, path, name) == key
        return self.cached[parent].get(name) == abi and self._key_of(directory, parent, name) == key

    def _key_of(self, directory: Directory, parent: str, name: str) -> Key | None:
        """Gives the key under which ldconfig would list a file, or None for a linker script or a dead link."""
        # Most links stay in their directory, where several lead to one file. That is then read only once.
        file = name
        for _ in range(limits.LINKS_IN_A_PATH):
            if "/" in file or (target := self._target(directory, parent, file)) is None:
                break
            file = target
        if (parent, file) not in self.files:
            self.files[parent, file] = self._read(directory, parent, file)
        if (elf := self.files[parent, file]) is None:
            return None
        if elf.machine != ELF_MACHINES[elf.bits]:
            raise ValueError(f"{quoted(f'{parent}/{name}')} is for another processor")
        soname = elf.soname or name
        is_for_linking = file != name and name.endswith(".so") and soname.startswith(name)
        return name if is_for_linking else soname, _abi(elf.bits)

    def _target(self, directory: Directory, parent: str, name: str) -> str | None:
        if (parent, name) not in self.targets:
            self.targets[parent, name] = directory.link_target(name)
        return self.targets[parent, name]

    def _read(self, directory: Directory, parent: str, file: str) -> Elf | None:
        from gpu_runtime.linux.elf import read_identity

        try:
            if "/" in file or file == "..":
                fd = self.root.open_regular(os.path.join(parent, file))
            else:
                fd = directory.open_regular(file)
        except OSError as error:
            if error.errno in _NO_FILE:
                return None
            raise
        try:
            return read_identity(fd)
        finally:
            os.close(fd)


def _abi(bits: int) -> int:
    return CACHE_FLAGS[bits] & ldcache.ABI_MASK


def _unexplained(unlisted: set[str], links: set[str], directory: Directory) -> set[str]:
    """Picks the names, of those that the cache lacks, for which none of the cache's links accounts."""
    listed_links = links - unlisted
    pairs = _pair_with_links(unlisted - links, listed_links)
    if len(pairs) <= limits.LINKER_CHECKED_LINKS:
        return unlisted.difference(
            file for link, file in pairs.items() if directory.link_target(link) == file
        )
    # A large directory has many files that are not named like their links. To read a link is cheaper than to open one.
    others = [directory.link_target(link) for link in listed_links.difference(pairs) if ".so." in link]
    aliases = [link for link in links & unlisted if _is_alias(link, listed_links, directory)]
    return unlisted.difference(pairs.values(), others, aliases)


def _is_alias(link: str, listed_links: set[str], directory: Directory) -> bool:
    """Whether a link leads to a SONAME link of the cache, and would get no entry of its own.

    One that begins that SONAME, as libfoo.so does, is for linking, and ldconfig lists it.
    """
    target = (directory.link_target(link) or "") if is_library_name(link) else ""
    return target in listed_links and ".so." in target and not target.startswith(link)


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
