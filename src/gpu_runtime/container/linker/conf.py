"""Reads an image's ld.so.conf as ldconfig does: `parse_conf` and `add_dir_1` in glibc's elf/ldconfig.c."""

from __future__ import annotations

from gpu_runtime.base import limits
from gpu_runtime.base.errors import quoted
from gpu_runtime.linux.confined import Root
from gpu_runtime.plan.image import DROP_IN, LINKER_CONF

_C_SPACES = " \t\n\v\f\r"


def configured_directories(root: Root) -> list[str]:
    """Lists the directories that the image's configuration names, in order. Our own drop-in is left out.

    Raises OSError or ValueError wherever ldconfig might read it differently, rather than guess.
    """
    directories: list[str] = []
    includes = 0

    def read(path: str) -> None:
        nonlocal includes
        for line in _lines(root, path):
            if line.startswith(("include ", "include\t")):
                for pattern in filter(None, line.replace("\t", " ").split(" ")[1:]):
                    absolute = pattern if pattern.startswith("/") else f"{path.rpartition('/')[0]}/{pattern}"
                    matches = _expand(root, absolute)
                    includes += len(matches) or 1
                    if includes > limits.LINKER_CONF_FILES:
                        raise ValueError(f"{LINKER_CONF} includes more than {limits.LINKER_CONF_FILES} files")
                    for included in matches:
                        read(included)
            elif line.startswith("/") and "=" not in line:
                directories.append(line.rstrip(_C_SPACES).rstrip("/"))
                if len(directories) > limits.LINKER_DIRECTORIES:
                    raise ValueError(f"{LINKER_CONF} names more than {limits.LINKER_DIRECTORIES} directories")
            elif not line.lower().startswith(("hwcap ", "hwcap\t")):
                raise ValueError(f"{quoted(path)} has the unusual line {quoted(line)}")

    read(LINKER_CONF)
    return [directory for directory in directories if directory]


def _lines(root: Root, path: str) -> list[str]:
    """Gives a file's lines without comments and leading space. A missing file has none."""
    try:
        data = b"" if path == DROP_IN else root.read(path, limits.IMAGE_TEXT_BYTES)
    except FileNotFoundError:
        return []
    lines = data.decode("utf-8", "surrogateescape").split("\n")
    if len(lines) > limits.LINKER_DIRECTORIES or b"\0" in data:
        raise ValueError(f"{quoted(path)} is no short text")
    return [text for line in lines if (text := line.partition("#")[0].lstrip(_C_SPACES))]


def _expand(root: Root, pattern: str) -> list[str]:
    """Expands a pattern with at most one `*`, in its last part. `glob` is too slow to import, and not confined."""
    parent, _, last = pattern.rpartition("/")
    start, star, end = last.partition("*")
    if "*" in parent + end or any(special in pattern for special in "?[\\"):
        raise ValueError(f"{LINKER_CONF} includes the unusual pattern {quoted(pattern)}")
    if not star:
        return [pattern]
    try:
        with root.directory(parent) as directory:
            names = directory.names()
    except FileNotFoundError:
        names = []
    matches = [name for name in names if name.startswith(start) and name[len(start) :].endswith(end)]
    visible = [name for name in matches if start or not name.startswith(".")]
    in_c_order = sorted(visible, key=lambda name: name.encode("utf-8", "surrogateescape"))
    return [f"{parent}/{name}" for name in in_c_order]
