"""What an ELF file says about itself. It may be hostile: every read is bounded, and nothing is loaded."""

from __future__ import annotations

import os
import struct

from gpu_runtime.base.values import NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from gpu_runtime.linux.confined import Root

_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_NOTE = 1, 2, 3, 4
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SONAME = 0, 1, 5, 14
_SHT_NOTE = 7
_MAX_HEADERS = 256
_MAX_TAGS = 1024
_MAX_PART = 64 * 1024

# By how a little-endian file starts.
_WORD_SIZES = {b"\x7fELF\x01\x01": 32, b"\x7fELF\x02\x01": 64}
# The structures of elf.h by word size, with the fields that we use. The others are skipped as padding.
_HEADER = {32: "<18xH8xII8xH2xH", 64: "<18xH12xQQ8xH2xH"}  # e_machine, e_phoff, e_shoff, e_phnum, e_shnum
_SEGMENT = {32: "<III4xI12x", 64: "<I4xQQ8xQ16x"}  # p_type, p_offset, p_vaddr, p_filesz
_SECTION = {32: "<4xI8xII16x", 64: "<4xI16xQQ24x"}  # sh_type, sh_offset, sh_size
_DYNAMIC = {32: "<II", 64: "<QQ"}  # d_tag, d_val
_NOTE = struct.Struct("<III")  # n_namesz, n_descsz, n_type


class Note(NamedTuple):
    """A vendor's record in a file. CUDA's compat library lists its driver branches in one."""

    owner: bytes
    kind: int
    body: bytes


class Elf(NamedTuple):
    """What we need to know of a library or a program. One without an interpreter is statically linked."""

    bits: int
    machine: int
    soname: str | None
    needed: tuple[str, ...]
    has_interpreter: bool
    notes: tuple[Note, ...]


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int


def read_elf_in(root: Root, path: str) -> Elf | None:
    """Parses the file at `path` inside `root`. Anything but a well-formed little-endian ELF file gives None."""
    try:
        fd = root.open_regular(path)
        try:
            return _parse(fd)
        finally:
            os.close(fd)
    except (struct.error, OverflowError, OSError):
        return None


def read_identity(fd: int) -> Elf | None:
    """Parses an open file, but for its notes. Gives None if it is not ELF, and raises ValueError if it is damaged."""
    try:
        return _parse(fd, with_notes=False)
    except (struct.error, OverflowError) as error:
        raise ValueError("an ELF file is damaged") from error


def _read(fd: int, offset: int, size: int) -> bytes:
    """Reads a part of the file, and no more than _MAX_PART whatever size the file claims for it."""
    return os.pread(fd, min(size, _MAX_PART), offset)


def _parse(fd: int, *, with_notes: bool = True) -> Elf | None:
    header = _read(fd, 0, 64)
    bits = _WORD_SIZES.get(header[:6])
    if bits is None:
        return None
    fields = struct.unpack_from(_HEADER[bits], header)
    machine, segments_at, sections_at, segment_count, section_count = fields
    rows = _table(fd, _SEGMENT[bits], segments_at, min(segment_count, _MAX_HEADERS))
    segments = [_Segment(*row) for row in rows if row[0] <= _PT_NOTE]
    names = _dynamic_names(fd, bits, segments)

    areas = []
    if with_notes:
        # A note that is not loaded into memory has only a section.
        sections = _table(fd, _SECTION[bits], sections_at, min(section_count, _MAX_HEADERS))
        areas = [(offset, size) for kind, offset, size in sections if kind == _SHT_NOTE]
        areas = areas or [(segment.offset, segment.size) for segment in segments if segment.kind == _PT_NOTE]

    return Elf(
        bits=bits,
        machine=machine,
        soname=next((name for tag, name in names if tag == _DT_SONAME), None),
        needed=tuple(name for tag, name in names if tag == _DT_NEEDED),
        has_interpreter=any(segment.kind == _PT_INTERP for segment in segments),
        notes=tuple(note for offset, size in areas[:16] for note in _notes(_read(fd, offset, size))),
    )


def _table(fd: int, layout: str, offset: int, count: int) -> Iterator[tuple[int, ...]]:
    """Reads `count` structures, or as many whole ones as the file has."""
    size = struct.calcsize(layout)
    data = _read(fd, offset, size * count)
    return struct.iter_unpack(layout, data[: len(data) - len(data) % size])


def _dynamic_names(fd: int, bits: int, segments: list[_Segment]) -> list[tuple[int, str]]:
    """Gives the tag and the string of each DT_SONAME and DT_NEEDED."""
    tags = []
    if dynamic := next((segment for segment in segments if segment.kind == _PT_DYNAMIC), None):
        count = min(dynamic.size // struct.calcsize(_DYNAMIC[bits]), _MAX_TAGS)
        for tag, value in _table(fd, _DYNAMIC[bits], dynamic.offset, count):
            if tag == _DT_NULL:
                break
            tags.append((tag, value))
    # The string table is known by its address in memory. The segment that is loaded there gives its offset.
    address = next((value for tag, value in tags if tag == _DT_STRTAB), -1)
    for segment in segments:
        if segment.kind == _PT_LOAD and 0 <= address - segment.address < segment.size:
            start = segment.offset + address - segment.address
            found = [(tag, _read(fd, start + at, 256)) for tag, at in tags if tag in (_DT_SONAME, _DT_NEEDED)]
            return [(tag, os.fsdecode(name)) for tag, text in found if (name := text.partition(b"\0")[0])]
    return []


def _notes(data: bytes) -> Iterator[Note]:
    """Splits an area of notes. Each owner and each body is padded to four bytes."""
    at = 0
    while (owner_at := at + _NOTE.size) <= len(data):
        owner_size, body_size, kind = _NOTE.unpack_from(data, at)
        body_at = owner_at + (owner_size + 3) // 4 * 4
        owner = data[owner_at : owner_at + owner_size].rstrip(b"\0")
        yield Note(owner, kind, data[body_at : body_at + body_size])
        at = body_at + (body_size + 3) // 4 * 4
