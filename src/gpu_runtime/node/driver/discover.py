"""Finds all the files of one driver. That is slow, so `node.cache` keeps the result."""

from __future__ import annotations

import os

from gpu_runtime.base import fastjson, limits
from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.files import read_text, under
from gpu_runtime.node.driver import contents
from gpu_runtime.node.driver.libraries import find_libraries
from gpu_runtime.node.driver.search import Search
from gpu_runtime.node.model import Driver, DriverFile, Library


def discover_driver(settings: Settings, version: str) -> tuple[Driver, dict[str, object]]:
    """Gives the driver, and the stamps of the paths that the result depends on."""
    try:
        root = Root(settings.driver_root)
    except OSError as error:
        raise Refusal(
            f"cannot open driver-root {reason(error)}",
            cure="Correct it, or start the driver's container.",
            code="node.no-driver-root",
        ) from error
    with root:
        search = Search(root)
        libraries = find_libraries(search, version, settings.library_dirs)
        core = next(
            library
            for library in libraries
            if library.bits == 64 and contents.stem(library.name) in contents.CORE_LIBRARIES
        )
        library_dir = os.path.dirname(core.source).removeprefix(root.path.rstrip("/")) or "/"
        # Outside a system's own directories, a driver is a prefix with lib/, bin/ and share/ side by side.
        parent = os.path.dirname(library_dir)
        prefixes = list(dict.fromkeys([library_dir, parent, os.path.dirname(parent)]))
        found = [
            *_programs(search, prefixes),
            *_firmware(search, prefixes, settings.host_root, version),
            *_data_files(search, prefixes, libraries),
            *_xorg_modules(search, library_dir, version),
        ]
        return Driver(version, tuple(libraries), tuple(found)), search.stamps


def _existing(search: Search, directories: list[str]) -> list[str]:
    return [path for path in dict.fromkeys(directories) if path == "/" or search.directory(path)]


def _programs(search: Search, prefixes: list[str]) -> list[DriverFile]:
    directories = _existing(search, [*(under(prefix, "/bin") for prefix in prefixes), *contents.PROGRAM_DIRS])
    return [
        DriverFile("program", search.host_path(real), f"/usr/bin/{name}", capabilities)
        for name, capabilities in contents.PROGRAMS.items()
        if (real := search.first_file(directories, name))
    ]


def _firmware(search: Search, prefixes: list[str], host_root: str, version: str) -> list[DriverFile]:
    kernel = (read_text(under(host_root, "/proc/sys/kernel/osrelease")) or os.uname().release).strip()
    custom = (read_text(under(host_root, "/sys/module/firmware_class/parameters/path")) or "").strip()
    bases = [custom] if custom.startswith("/") else []
    bases += [pattern.format(kernel=kernel) for pattern in contents.FIRMWARE_DIRS]
    bases += [under(prefix, "/firmware") for prefix in prefixes]
    found: dict[str, DriverFile] = {}
    for directory in _existing(search, [f"{base}/nvidia/{version}" for base in bases]):
        for name in search.root.names(directory):
            if name.startswith("gsp") and ".bin" in name and (real := search.file(f"{directory}/{name}")):
                path = f"/lib/firmware/nvidia/{version}/{name}"
                found.setdefault(name, DriverFile("firmware", search.host_path(real), path, ()))
    return list(found.values())


def _data_files(search: Search, prefixes: list[str], libraries: list[Library]) -> list[DriverFile]:
    beside = [under(prefix, name) for prefix in prefixes for name in ("/share", "/etc", "/.")]
    directories = _existing(search, [*contents.DATA_DIRS, *map(os.path.normpath, beside)])
    stems = {contents.stem(library.name) for library in libraries if library.bits == 64}
    found = []
    for name, (target, capabilities) in contents.DATA_FILES.items():
        real = search.first_file(directories, name)
        if real is None:
            continue
        library = _named_library(search, real) if name.endswith((".json", ".icd")) else ""
        # A loader that is pointed at a missing library can fail for every vendor.
        if not library or contents.stem(os.path.basename(library)) in stems:
            found.append(
                DriverFile("data", search.host_path(real), f"{target}/{name}", capabilities, library)
            )
    return found


def _named_library(search: Search, real: str) -> str:
    """Gives the library that an OpenCL, Vulkan or EGL loader's file names, if it can be told."""
    try:
        data = search.root.read(real, limits.CONFIG_BYTES)
        if real.endswith(".icd"):
            return os.fsdecode(data).strip()
        document = fastjson.loads(data)
        entry = document.get("ICD") or document.get("layer") or document["layers"][0]
        return str(entry["library_path"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return ""


def _xorg_modules(search: Search, library_dir: str, version: str) -> list[DriverFile]:
    directories = _existing(
        search, [pattern.format(lib=library_dir.rstrip("/")) for pattern in contents.XORG_DIRS]
    )
    found = []
    for name in ("nvidia_drv.so", f"libglxserver_nvidia.so.{version}"):
        for directory in directories:
            if real := search.file(f"{directory}/{name}"):
                for alias in dict.fromkeys([name, name.removesuffix(f".{version}")]):
                    found.append(
                        DriverFile("data", search.host_path(real), f"{directory}/{alias}", contents.GRAPHICS)
                    )
                break
    return found
