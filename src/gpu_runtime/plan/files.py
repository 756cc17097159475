"""Which of the driver's files a container gets, and under which names."""

from __future__ import annotations

import os

from gpu_runtime.node.driver import catalog
from gpu_runtime.node.model import DriverFile, Library, Node
from gpu_runtime.plan.image import DRIVER_DIRS, Image
from gpu_runtime.plan.model import DriverDirectory, Link, Mount
from gpu_runtime.request.model import Request

_SUBDIRS = {64: "", 32: "/lib32"}


def choose_driver_dir(image: Image) -> str:
    return next((path for path in DRIVER_DIRS if not image.obstacle(path)), DRIVER_DIRS[-1])


def _reason(capabilities: tuple[str, ...], request: Request) -> str | None:
    if not capabilities:
        return "every GPU container"
    for name in capabilities:
        if name in request.capabilities:
            return f"the {name} capability"
        if name in request.features:
            return f"the feature {name}"
    return None


def select_files(request: Request, node: Node) -> dict[DriverFile, str]:
    """Each with its reason."""
    services = [
        each for each in node.services if each.capabilities != ("gds",) or node.devices.features.get("gds")
    ]
    wanted = (file for file in (*node.driver.files, *services) if not request.leaves_out(file.path))
    return {file: why for file in wanted if (why := _reason(file.capabilities, request))}


def select_libraries(request: Request, node: Node, files: dict[DriverFile, str]) -> dict[Library, str]:
    """Each with its reason."""
    widths = (64, 32) if "compat32" in request.capabilities else (64,)
    offered = {(each.bits, each.name): each for each in node.driver.libraries if each.bits in widths}
    named_by = {catalog.stem(os.path.basename(each.library)): each.path for each in files if each.library}
    chosen: dict[Library, str] = {}
    for library in offered.values():
        stem = catalog.stem(library.name)
        if why := _reason(library.capabilities, request) or (
            stem in named_by and f"named by {named_by[stem]}"
        ):
            chosen[library] = why
    pending = list(chosen)
    while pending:
        library = pending.pop()
        for needed in (offered[library.bits, name] for name in library.needs):
            if needed not in chosen:
                chosen[needed] = f"needed by {library.soname}"
                pending.append(needed)
    return chosen


def library_dirs(directory: str, libraries: dict[Library, str]) -> list[str]:
    return [
        directory + subdir
        for bits, subdir in _SUBDIRS.items()
        if any(each.bits == bits for each in libraries)
    ]


def _place(directory: str, file: DriverFile) -> str:
    if file.kind in ("program", "firmware"):
        return f"{directory}/{'bin' if file.kind == 'program' else 'firmware'}/{os.path.basename(file.path)}"
    return f"{directory}/files{file.path}"


def file_mount(file: DriverFile, destination: str, reason: str) -> Mount:
    return Mount(
        file.source,
        destination,
        reason,
        file.kind in ("socket", "pipes"),
        file.kind in ("directory", "pipes"),
    )


def plan_driver_dir(
    directory: str, libraries: dict[Library, str], files: dict[DriverFile, str]
) -> DriverDirectory:
    mounts, links = [], []
    for library, reason in libraries.items():
        base = directory + _SUBDIRS[library.bits]
        mounts.append(Mount(library.source, f"{base}/{library.name}", reason))
        if library.soname != library.name:
            links.append(Link(f"{base}/{library.soname}", library.name, f"the SONAME of {library.name}"))
        links += [
            Link(f"{base}/{alias}", library.soname, f"another name of {library.name}")
            for alias in library.aliases
        ]
    mounts += [
        file_mount(file, _place(directory, file), why) for file, why in files.items() if is_linked(file)
    ]
    return DriverDirectory(directory, tuple(mounts), tuple(links))


def is_linked(file: DriverFile) -> bool:
    """A directory of the image cannot be replaced by a link, so ours are mounted in place."""
    return file.kind not in ("directory", "pipes")


def library_links(
    request: Request,
    image: Image,
    directory: str,
    libraries: dict[Library, str],
    files: dict[DriverFile, str],
) -> list[Link]:
    """The paths that programs hard-code. The loader needs none of them."""
    links = []
    for library in libraries:
        usual = image.library_dir if library.bits == 64 else image.library32_dir
        base, stem = directory + _SUBDIRS[library.bits], catalog.stem(library.name)
        for name in dict.fromkeys([library.name, library.soname, *library.aliases]):
            links.append(Link(f"{usual}/{name}", f"{base}/{name}", f"the usual path of {library.name}"))
        path, capabilities = catalog.PLUG_INS.get(stem, ("", ()))
        if request.capabilities.intersection(capabilities):
            links.append(
                Link(
                    f"{usual}/{path}",
                    f"{base}/{library.soname}",
                    f"where {library.name} is sought as a plug-in",
                )
            )
        for file in files:
            if (
                library.bits == 64
                and file.library.startswith("/")
                and catalog.stem(os.path.basename(file.library)) == stem
            ):
                links.append(Link(file.library, f"{base}/{library.soname}", f"named by {file.path}"))
    return links


def place_files(
    image: Image, directory: str, files: dict[DriverFile, str], warnings: list[str]
) -> tuple[list[Link], list[Mount]]:
    """A link at each file's usual path or, where a volume would hide the link, a mount inside the volume."""
    links, mounts = [], []
    for file, reason in files.items():
        obstacle, volume = image.obstacle(file.path), image.volume_over(file.path)
        if obstacle is None and is_linked(file):
            links.append(Link(file.path, _place(directory, file), reason))
        elif file.kind == "program" or image.real_path(file.path) in image.volumes:
            pass  # PATH leads to programs, and what the user mounted on this very path stays
        elif obstacle is None or (volume and volume.writable):
            mounts.append(file_mount(file, file.path, reason))
        else:
            warnings.append(f"the container does not get {file.path}: {obstacle}.")
    return links, mounts
