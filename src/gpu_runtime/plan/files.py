"""Which of the driver's files a container gets, and under which names.

Functions here pass around dictionaries from a library or a file to the reason that it was chosen.
"""

from __future__ import annotations

import os

from gpu_runtime.node.driver import contents
from gpu_runtime.node.model import DriverFile, Library, Node
from gpu_runtime.plan.image import DRIVER_DIRS, Image
from gpu_runtime.plan.model import DriverDirectory, Link, Mount
from gpu_runtime.request.model import Request

# Where libraries of each width go, below the driver directory.
_SUBDIRS = {64: "", 32: "/lib32"}


def choose_driver_dir(image: Image) -> str:
    """Chooses where in the container the driver is mounted: the first place that the container would see."""
    return next((path for path in DRIVER_DIRS if not image.obstacle(path)), DRIVER_DIRS[-1])


def _reason_for(capabilities: tuple[str, ...], request: Request) -> str | None:
    """Says why the request needs a file that any of these capabilities brings, or None if it does not."""
    if not capabilities:
        return "every GPU container"
    return next((f"the {name} capability" for name in capabilities if name in request.capabilities), None)


def select_files(request: Request, node: Node) -> dict[DriverFile, str]:
    """Chooses the programs, firmware, data files and sockets. A feature's files come only with its nodes."""
    chosen = {}
    for file in (*node.driver.files, *node.services):
        if file.feature:
            is_wanted = file.feature in request.features and node.devices.features.get(file.feature)
            why = f"the feature {file.feature}" if is_wanted else None
        else:
            why = _reason_for(file.capabilities, request)
        if _word_size(file) == 32 and "compat32" not in request.capabilities:
            continue
        if why and not request.leaves_out(file.path):
            chosen[file] = why
    return chosen


def select_libraries(request: Request, node: Node, files: dict[DriverFile, str]) -> dict[Library, str]:
    """Chooses the libraries: those of the capabilities, those that `files` name, and all that these need."""
    widths = (64, 32) if "compat32" in request.capabilities else (64,)
    offered = {
        (library.bits, library.name): library for library in node.driver.libraries if library.bits in widths
    }
    named = {_named_stem(file): f"named by {file.path}" for file in files if file.library}
    chosen: dict[Library, str] = {}
    for library in offered.values():
        for_itself = None if library.only_if_needed else _reason_for(library.capabilities, request)
        if why := for_itself or named.get(contents.stem(library.name)):
            chosen[library] = why
    pending = list(chosen)
    while pending:
        library = pending.pop()
        for needed in (offered[library.bits, name] for name in library.needs):
            if needed not in chosen:
                chosen[needed] = f"needed by {library.soname}"
                pending.append(needed)
    return chosen


def _named_stem(file: DriverFile) -> str:
    """Gives the stem of the library that a loader's configuration, such as a Vulkan ICD file, names."""
    return contents.stem(os.path.basename(file.library))


def _word_size(file: DriverFile) -> int:
    """Gives the word size of the library that a loader's configuration names."""
    return contents.VULKAN_MANIFESTS.get(file.path, 64)


def library_dirs(directory: str, libraries: dict[Library, str]) -> list[str]:
    """Lists the directories below the driver's `directory` that the loader has to search."""
    widths = {library.bits for library in libraries}
    return [directory + subdir for bits, subdir in _SUBDIRS.items() if bits in widths]


def plan_driver_dir(
    directory: str, libraries: dict[Library, str], files: dict[DriverFile, str]
) -> DriverDirectory:
    """Lays out the driver directory: a mount for each library and file, and a link for each other name."""
    mounts, links = [], []
    for library, reason in libraries.items():
        base = directory + _SUBDIRS[library.bits]
        mounts.append(Mount(library.source, f"{base}/{library.name}", reason))
        if library.soname != library.name:
            links.append(Link(f"{base}/{library.soname}", library.name, f"the SONAME of {library.name}"))
        for alias in library.aliases:
            links.append(Link(f"{base}/{alias}", library.soname, f"another name of {library.name}"))
    for file, reason in files.items():
        if not _is_directory(file):
            mounts.append(_file_mount(file, _path_in(directory, file), reason))
    return DriverDirectory(directory, tuple(mounts), tuple(links))


def library_links(
    request: Request,
    image: Image,
    directory: str,
    libraries: dict[Library, str],
    files: dict[DriverFile, str],
) -> list[Link]:
    """Gives links at the paths that programs hard-code for libraries. The loader needs none of them."""
    links = []
    for library in libraries:
        usual = image.library_dir if library.bits == 64 else image.library32_dir
        base, stem = directory + _SUBDIRS[library.bits], contents.stem(library.name)
        links += links_in(usual, directory, library, f"the usual path of {library.name}")
        target = f"{base}/{library.soname}"
        plug_in, capabilities = contents.PLUG_INS.get(stem, ("", ()))
        if request.capabilities.intersection(capabilities):
            links.append(Link(f"{usual}/{plug_in}", target, f"where {library.name} is sought as a plug-in"))
        for file in files:
            if file.library.startswith("/") and (_word_size(file), _named_stem(file)) == (library.bits, stem):
                # A host's place for 32-bit libraries can be the image's for 64-bit ones.
                place = image.real_path(os.path.dirname(file.library))
                if library.bits == 64 or place != image.real_path(image.library_dir):
                    links.append(Link(file.library, target, f"named by {file.path}"))
    return links


def host_path_links(node: Node, directory: DriverDirectory) -> list[Link]:
    """Gives links at the further paths that the platform names for the files that are mounted."""
    targets = {mount.source: mount.destination for mount in directory.mounts} if node.driver.links else {}
    return [
        Link(path, targets[source], "its path on the host")
        for path, source in node.driver.links
        if source in targets
    ]


def links_in(place: str, directory: str, library: Library, reason: str) -> list[Link]:
    """Gives a link in `place` for each name that a library has in the driver's `directory`."""
    names = dict.fromkeys([library.name, library.soname, *library.aliases])
    return [Link(f"{place}/{name}", f"{directory}{_SUBDIRS[library.bits]}/{name}", reason) for name in names]


def place_files(
    image: Image, directory: str, files: dict[DriverFile, str], warnings: list[str]
) -> tuple[list[Link], list[Mount]]:
    """Makes each file appear at its usual path.

    That is done with a link into the driver directory where one can be made. A directory, which cannot replace
    the image's by a link, is mounted in place, and so is a file whose link a volume would hide.
    """
    links, mounts = [], []
    for file, reason in files.items():
        obstacle, volume = image.obstacle(file.path), image.volume_over(file.path)
        if obstacle is None and not _is_directory(file):
            links.append(Link(file.path, _path_in(directory, file), reason))
        elif file.kind == "program" or image.real_path(file.path) in image.volumes:
            pass  # PATH leads to programs, and what the user mounted on this very path stays
        elif obstacle is None or (volume and volume.writable):
            mounts.append(_file_mount(file, file.path, reason))
            if file.kind == "pipes":
                warnings.append(
                    f"the host's {file.path} is mounted, so CUDA will use the host's MPS server. If none is "
                    "meant to run, remove that directory."
                )
        else:
            warnings.append(f"the container does not get {file.path}: {obstacle}.")
    return links, mounts


def _is_directory(file: DriverFile) -> bool:
    return file.kind in ("directory", "tree", "pipes")


def _path_in(directory: str, file: DriverFile) -> str:
    """Gives the file's mount point in the driver directory."""
    subdir = {"program": "bin", "firmware": "firmware"}.get(file.kind)
    if file.path.startswith(contents.WINE_DIR):
        subdir = contents.WINE_SUBDIR
    return (
        f"{directory}/{subdir}/{os.path.basename(file.path)}" if subdir else f"{directory}/files{file.path}"
    )


def _file_mount(file: DriverFile, destination: str, reason: str) -> Mount:
    writable = file.kind in ("socket", "pipes")
    return Mount(
        file.source, destination, reason, writable, _is_directory(file), has_code=file.kind == "tree"
    )
