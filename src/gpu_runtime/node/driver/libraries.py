"""Finds the libraries that match the loaded kernel module."""

from __future__ import annotations

import os

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.versions import parse_version
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.elf import Elf, read_elf_in
from gpu_runtime.linux.machine import ELF_MACHINES
from gpu_runtime.node.driver import contents
from gpu_runtime.node.driver.contents import CORE_LIBRARIES, stem
from gpu_runtime.node.driver.search import Search, foreign_owner
from gpu_runtime.node.model import Library

# The ABI note of the libnvidia-tls that works with today's glibc: Linux 2.3.99.
_MODERN_TLS = b"".join(number.to_bytes(4, "little") for number in (0, 2, 3, 99))

_USUAL_LINKER_CACHE = "/etc/ld.so.cache"

_Found = dict[tuple[int, str], tuple[str, Elf]]
"""The real path and the ELF header of each library, by its bits and its stem."""


def find_libraries(
    search: Search, version: str, extra_dirs: tuple[str, ...], linker_cache: str
) -> list[Library]:
    """Finds the best file for each library, in each of 32 and 64 bits, or refuses if the core is missing."""
    listings = {
        path: search.root.names(path) for path in _directories(search, version, extra_dirs, linker_cache)
    }
    found: _Found = {}

    def consider(directory: str, name: str) -> None:
        real = search.file(os.path.join(directory, name))
        if real is None or not _suits(os.path.basename(real), version):
            return
        elf = read_elf_in(search.root, real)
        if elf is None or elf.machine != ELF_MACHINES[elf.bits]:
            return
        key = (elf.bits, stem(os.path.basename(real)))
        if key not in found or _rank(real, elf, version) > _rank(*found[key], version):
            found[key] = (real, elf)

    for directory, names in listings.items():
        for name in names:
            listed = stem(name) in contents.LIBRARIES
            if name.startswith("lib") and (listed or name.endswith(f".so.{version}")):
                consider(directory, name)
    core = (found[64, name][0] for name in CORE_LIBRARIES if (64, name) in found)
    if not any(real.endswith(version) for real in core):
        raise _mismatch(search, version, listings)

    # A library that no table lists and no version marks is still the driver's if one of the others needs it.
    sought: set[str] = set()
    while wanted := _needed_nvidia_libraries(found) - sought:
        sought |= wanted
        for directory, names in listings.items():
            for name in sorted(wanted.intersection(names)):
                consider(directory, name)

    names_on_host = {name for names in listings.values() for name in names}
    return [
        _library(search, real, elf, version, found, names_on_host) for _, (real, elf) in sorted(found.items())
    ]


def _needed_nvidia_libraries(found: _Found) -> set[str]:
    return {name for _, elf in found.values() for name in elf.needed if name.startswith("libnv")}


def _directories(search: Search, version: str, extra_dirs: tuple[str, ...], linker_cache: str) -> list[str]:
    """Lists the directories to look in: the usual ones, and those where the host's links and linker cache lead."""
    branch = version.partition(".")[0]
    candidates = [*extra_dirs, *contents.LIBRARY_DIRS, *(prefix + branch for prefix in contents.BRANCH_DIRS)]
    search.watch(linker_cache)
    try:
        entries = ldcache.read_entries(search.root.read(linker_cache, limits.LINKER_CACHE_BYTES))
    except (OSError, ValueError):
        entries = []
    if linker_cache != _USUAL_LINKER_CACHE:
        # It was named for the driver's sake, but may be older than the driver, as on Talos (siderolabs/extensions#940).
        candidates += dict.fromkeys(os.path.dirname(entry.path) for entry in entries)
    links = [entry.path for entry in entries if stem(entry.name) in contents.LIBRARIES]
    links += [f"{directory}/{name}.so.1" for directory in candidates for name in CORE_LIBRARIES]
    candidates += [os.path.dirname(real) for link in links if (real := search.file(link))]
    bases = list(dict.fromkeys(filter(None, map(search.directory, candidates))))
    below = (
        search.directory(os.path.join(base, name)) for base in bases for name in contents.LIBRARY_SUBDIRS
    )
    return list(dict.fromkeys([*bases, *filter(None, below)]))


def _driver_version_in(name: str) -> str | None:
    suffix = name.partition(".so.")[2]
    numbers = parse_version(suffix)
    return suffix if numbers and numbers[0] >= 100 and "." in suffix else None


def _suits(name: str, version: str) -> bool:
    """Whether a file can be of the driver `version`. Some packages install a library under its SONAME alone."""
    if stem(name) in contents.NOT_INJECTED:
        return False
    if stem(name) in CORE_LIBRARIES:
        return name.endswith(f".so.{version}")
    return _driver_version_in(name) in (None, version)


def _rank(real: str, elf: Elf, version: str) -> tuple[object, ...]:
    """Ranks the files for one library. The highest wins, and among equals the first that was found."""
    name = os.path.basename(real)
    modern = stem(name) == "libnvidia-tls" and any(note.body == _MODERN_TLS for note in elf.notes)
    return name.endswith(version), modern, parse_version(name.partition(".so.")[2]) or ()


def _library(
    search: Search,
    real: str,
    elf: Elf,
    version: str,
    found: _Found,
    names_on_host: set[str],
) -> Library:
    name = os.path.basename(real)
    soname = elf.soname if elf.soname and "/" not in elf.soname else name
    aliases = {*contents.ALIASES.get(stem(name), ()), *names_on_host.intersection([stem(name) + ".so"])}
    needed = (found[key][0] for wanted in elf.needed if (key := (elf.bits, stem(wanted))) in found)
    return Library(
        source=search.host_path(real),
        name=name,
        bits=elf.bits,
        soname=soname,
        aliases=tuple(sorted(aliases - {name, soname})),
        needs=tuple(map(os.path.basename, needed)),
        capabilities=contents.LIBRARIES.get(stem(name), ()),
        only_if_needed=stem(name) not in contents.LIBRARIES and not name.endswith(version),
    )


def _mismatch(search: Search, version: str, listings: dict[str, list[str]]) -> Refusal:
    """Explains why the core libraries of `version` were not found, by the versions that are on disk."""
    core = (name for names in listings.values() for name in names if stem(name) in CORE_LIBRARIES)
    on_disk = set(filter(None, map(_driver_version_in, core)))
    if any(stem(os.path.basename(path)) in CORE_LIBRARIES for path in search.passed_over if version in path):
        return foreign_owner(search.describe_passed_over())
    if version in on_disk:
        return Refusal(
            f"the libraries of driver {version} under {search.root.path} are damaged or unreadable",
            cure="Reinstall the driver.",
            code="node.libraries-damaged",
        )
    if on_disk:
        return Refusal(
            f"the loaded NVIDIA kernel module is {version}, but the libraries under {search.root.path} are "
            f"{' and '.join(sorted(on_disk))}: the driver was upgraded while it was loaded",
            cure=f"Reboot or reload the module, or reinstall {version}. "
            "The setting keep-driver avoids this next time.",
            code="node.libraries-mismatch",
        )
    return Refusal(
        f"the NVIDIA kernel module {version} is loaded, but its libraries (libnvidia-ml.so.{version}) are not "
        f"under {search.root.path}",
        cure="Install them, or say where they are with driver-root or library-dirs.",
        code="node.libraries-missing",
    )
