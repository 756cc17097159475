"""Reads and extends glibc's /etc/ld.so.cache. It may be hostile: a malformed one raises ValueError.

The file is a header, a table of entries, their strings, and then optional extensions. Before glibc 2.32 it
began with a cache in an older format, or had only that.
"""

from __future__ import annotations

import os
import struct

from gpu_runtime.base import limits
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.linux.machine import ARCH

MAGIC = b"glibc-ld.so.cache1.1"
# The magic, the number of entries, the size of the strings, the byte order, and where the extensions are.
_HEADER = struct.Struct("<20sIIB3xI12x")
HEADER_SIZE = _HEADER.size
EMPTY = MAGIC.ljust(HEADER_SIZE, b"\0")

# An entry as it is on disk. A plain tuple, since a start may go through thousands.
Row = tuple[int, ...]
ENTRY = struct.Struct("<iIIIQ")
_FLAGS, _NAME_AT, _PATH_AT, _KERNEL_ABI, _HWCAP = range(5)
_ENTRY_WORDS = ENTRY.size // 4
ABI_MASK = 0xFF00  # FLAG_REQUIRED_MASK in glibc's sysdeps/generic/ldconfig.h
# With these as its top two bits, hwcap is a position in the extension that names the glibc-hwcaps directories.
_HWCAP_IS_POSITION = range(1 << 62, 2 << 62)

_EXTENSIONS = struct.Struct("<II")  # a magic, and the number of sections
_SECTION = struct.Struct("<I4xII")  # its tag, offset and size
_EXTENSION_MAGIC = 0xEAA42174
_HWCAPS_TAG = 1

_OLD_MAGIC = b"ld.so-1.7.0"
_OLD_HEADER_SIZE = 16  # the magic, and from byte 12 the number of entries
_OLD_ENTRY = struct.Struct("<iII")  # the first three fields of a Row

_PATH_MAX = 4096
_REUSED_BYTES = 64 * 1024
_LITTLE_ENDIAN = 2
_CHAR_IS_SIGNED = ARCH != "aarch64"


class Entry(NamedTuple):
    """One library in a cache. `flags` gives its word size, and `hwcap` is 0 unless it is for certain processors."""

    name: str
    path: str
    flags: int
    hwcap: int


class Index(NamedTuple):
    """The files that a cache names. An ABI is the part of an entry's flags that `ABI_MASK` leaves."""

    directories: dict[str, dict[str, int]]
    """The names in each directory, with their ABIs."""
    namesakes: dict[tuple[str, int], list[str]]
    """For a name and an ABI with several entries, their directories. The loader takes the first."""
    has_hwcaps: bool


def _split_cache(data: bytes) -> tuple[bytes, bytes]:
    """Gives the cache in the new format alone, and its table of entries."""
    if data.startswith(_OLD_MAGIC):
        end = _OLD_HEADER_SIZE + _OLD_ENTRY.size * int.from_bytes(data[12:16], "little")
        start = (end + 7) // 8 * 8
        if data.startswith(MAGIC, start):
            data = data[start:]
        elif end <= len(data):
            data = _from_old_format(data[_OLD_HEADER_SIZE:end], data[end:])
    if not data.startswith(MAGIC) or len(data) < HEADER_SIZE:
        raise ValueError("not a glibc linker cache")
    _, count, *_ = _HEADER.unpack_from(data)
    end = HEADER_SIZE + ENTRY.size * count
    if end > len(data):
        raise ValueError("the linker cache is cut short")
    _check_count(count)
    return data, data[HEADER_SIZE:end]


def _check_count(count: int) -> None:
    if count > limits.LINKER_CACHE_ENTRIES:
        raise ValueError(f"the linker cache has more than {limits.LINKER_CACHE_ENTRIES} entries")


def _from_old_format(table: bytes, strings: bytes) -> bytes:
    """Converts a cache that has only the old format, in which offsets count from the first string."""
    _check_count(len(table) // _OLD_ENTRY.size)
    rows: list[Row] = [(*row, 0, 0) for row in _OLD_ENTRY.iter_unpack(table)]
    if any(max(row[_NAME_AT], row[_PATH_AT]) >= len(strings) for row in rows):
        raise ValueError("the linker cache points outside itself")
    return _assemble(rows, strings, [], HEADER_SIZE + ENTRY.size * len(rows))


def _string_at(cache: bytes | bytearray, offset: int) -> bytes:
    """Reads the NUL-terminated string at an offset."""
    end = cache.find(b"\0", offset, offset + _PATH_MAX)
    if end < 0:
        raise ValueError("the linker cache points outside itself")
    return bytes(cache[offset:end])


def read_entries(data: bytes, *, only_hwcaps: bool = False) -> list[Entry]:
    """Lists the entries, or with `only_hwcaps` those for certain processors, which the loader prefers."""
    cache, table = _split_cache(data)
    entries = []
    # Entries may share their strings, so a small file could fill any amount of memory.
    budget = most = 2 * limits.LINKER_CACHE_BYTES
    for flags, name_at, path_at, _, hwcap in ENTRY.iter_unpack(table):
        if hwcap or not only_hwcaps:
            name, path = _string_at(cache, name_at), _string_at(cache, path_at)
            budget -= len(name) + len(path)
            if budget < 0:
                raise ValueError(f"the linker cache's names come to more than {most} bytes")
            entries.append(Entry(os.fsdecode(name), os.fsdecode(path), flags, hwcap))
    return entries


def check_header(data: bytes) -> None:
    """Raises ValueError unless `data` begins as a cache does, and has its whole table."""
    _split_cache(data)


def read_index(data: bytes) -> Index:
    """Sorts the cache's paths by directory. A start does this for thousands, so it goes by columns where it can."""
    cache, table = _split_cache(data)
    words = struct.unpack(f"<{len(table) // 4}I", table)
    flags, starts = words[_FLAGS::_ENTRY_WORDS], words[_PATH_AT::_ENTRY_WORDS]
    ends = [cache.find(0, start, start + _PATH_MAX) for start in starts]
    if -1 in ends:
        raise ValueError("the linker cache points outside itself")
    if sum(ends) - sum(starts) > 2 * limits.LINKER_CACHE_BYTES:
        raise ValueError(f"the linker cache's names come to more than {2 * limits.LINKER_CACHE_BYTES} bytes")
    paths = os.fsdecode(b"\0".join([cache[start:end] for start, end in zip(starts, ends, strict=True)]))

    has_hwcaps = any(words[_HWCAP::_ENTRY_WORDS]) or any(words[_HWCAP + 1 :: _ENTRY_WORDS])
    directories: dict[str, dict[str, int]] = {}
    namesakes: dict[tuple[str, int], list[str]] = {}
    # Entries of one name are neighbours.
    last_name, last_abi, last_directory = "", 0, "\0"
    for path, flag in zip(paths.split("\0"), flags, strict=False):
        directory, _, name = path.rpartition("/")
        abi = flag & ABI_MASK
        if directory != last_directory:
            names = directories.setdefault(directory, {})
        names[name] = abi
        if name == last_name and abi == last_abi:
            namesakes.setdefault((name, abi), [last_directory]).append(directory)
        last_name, last_abi, last_directory = name, abi, directory
    return Index(directories, namesakes, has_hwcaps)


def merge_entries(data: bytes, new: list[Entry], drop_within: tuple[str, ...] = ()) -> bytes:
    """Gives the cache with `new` ahead of their namesakes, and no entry at or below a path in `drop_within`."""
    cache, table = _split_cache(data)
    rows: list[Row] = list(ENTRY.iter_unpack(table))
    strings_at = HEADER_SIZE + len(table)
    _, _, strings_size, byte_order, extensions_at = _HEADER.unpack_from(cache)
    strings = cache[strings_at : strings_at + strings_size]
    hwcaps = _hwcaps_names(data, extensions_at) if extensions_at else []
    lacks_hwcaps = not hwcaps and any(row[_HWCAP] in _HWCAP_IS_POSITION for row in rows if row[_HWCAP])
    if byte_order & 3 not in (0, _LITTLE_ENDIAN) or lacks_hwcaps:
        raise ValueError("the linker cache is of a kind that cannot be extended")
    offsets = [*hwcaps, *[row[_NAME_AT] for row in rows], *[row[_PATH_AT] for row in rows]]
    if offsets and not (
        strings_at <= min(offsets) <= max(offsets) < strings_at + len(strings) and strings[-1] == 0
    ):
        raise ValueError("the linker cache points outside itself")
    paths = [path for path in map(os.fsencode, drop_within) if path in strings]
    if prefixes := tuple(path + end for path in paths for end in (b"/", b"\0")):
        rows = [row for row in rows if not cache.startswith(prefixes, row[_PATH_AT])]

    merged = _Table(rows, cache[:strings_at] + strings, strings_at)
    added = [merged.insert(entry) for entry in new]
    # Checking the whole order would take much of the time that merging saves.
    if not all(map(merged.loader_finds, added)):
        raise ValueError("the linker cache is out of order")
    _check_count(len(rows))
    return _assemble(rows, bytes(merged.text[strings_at:]), hwcaps, ENTRY.size * len(rows) - len(table))


class _Table:
    """Rows in descending order of their names, which the loader searches by halves."""

    def __init__(self, rows: list[Row], text: bytes, strings_at: int) -> None:
        self.rows = rows
        self.text = bytearray(text)
        # An earlier merge left its strings at the end. Using them again keeps a lasting rootfs's cache from growing.
        self._reusable = max(strings_at, len(text) - _REUSED_BYTES)
        self._keys: dict[int, list[int]] = {}

    def _key(self, row: Row) -> list[int]:
        if row[_NAME_AT] not in self._keys:
            self._keys[row[_NAME_AT]] = sort_key(_string_at(self.text, row[_NAME_AT]))
        return self._keys[row[_NAME_AT]]

    def _offset_of(self, string: bytes) -> int:
        at = self.text.find(string + b"\0", self._reusable)
        if at < 0:
            at = len(self.text)
            self.text += string + b"\0"
        return at

    def insert(self, entry: Entry) -> Row:
        """Adds an entry ahead of the others of its name, and gives its row."""
        name, path = os.fsencode(entry.name), os.fsencode(entry.path)
        path_at = self._offset_of(path)
        name_at = path_at + len(path) - len(name) if path.endswith(name) else self._offset_of(name)
        row = (entry.flags, name_at, path_at, 0, 0)
        rows, key = self.rows, self._key(row)
        low, high = 0, len(rows)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self._key(rows[middle]) > key else (low, middle)
        while high < len(rows) and self._key(rows[high]) == key:
            high += 1
            if high - low > limits.LINKER_CACHE_NAMESAKES:
                raise ValueError(
                    f"the linker cache has more than {limits.LINKER_CACHE_NAMESAKES} entries of one name"
                )
        namesakes = [other for other in rows[low:high] if not self._is_superseded(other, entry.flags, path)]
        # 64 bits before 32, as ldconfig has it: programs take the first line that `ldconfig -p` prints.
        rows[low:high] = sorted([row, *namesakes], key=lambda namesake: -namesake[_FLAGS])
        return row

    def _is_superseded(self, row: Row, flags: int, path: bytes) -> bool:
        """Whether `row` has to go when an entry of its name is added: it repeats that one, or would beat it.

        The loader prefers an entry for a particular processor, wherever it stands.
        """
        has_same_path = self.text.startswith(path + b"\0", row[_PATH_AT])
        return row[_FLAGS] == flags and (has_same_path or row[_HWCAP] != 0)

    def loader_finds(self, row: Row) -> bool:
        """Whether the loader's own search would reach `row`. In a table that is out of order, it may not."""
        rows, key = self.rows, self._key(row)
        left, right = 0, len(rows) - 1
        while left <= right:
            middle = (left + right) // 2
            found = self._key(rows[middle])
            if found == key:
                return self._is_near(row, middle)
            left, right = (middle + 1, right) if found > key else (left, middle - 1)
        return False

    def _is_near(self, row: Row, middle: int) -> bool:
        """Whether only entries of the same name lie between `middle` and `row`."""
        reach = limits.LINKER_CACHE_NAMESAKES + 1
        for side in (self.rows[middle : middle + reach], self.rows[max(0, middle - reach) : middle][::-1]):
            for other in side:
                if other == row:
                    return True
                if self._key(other) != self._key(row):
                    break
        return False


def sort_key(name: bytes) -> list[int]:
    """Gives a name's place in glibc's order: a run of digits is a C int, which wraps, and is above any letter."""
    key: list[int] = []
    number = None
    for byte in name + b"\0":
        if 48 <= byte <= 57:  # a digit
            number = ((number or 0) * 10 + byte - 48) & 0xFFFFFFFF
            continue
        if number is not None:
            key.append(256 + (number ^ 0x80000000))
        key.append(byte - 256 if byte > 127 and _CHAR_IS_SIGNED else byte)
        number = None
    return key


def _hwcaps_names(file: bytes, extensions_at: int) -> list[int]:
    """Gives the offsets of the glibc-hwcaps directory names, to which entries refer by position.

    Those count from the new format's header, but the offsets that lead to them count from the start of the file.
    """
    try:
        magic, count = _EXTENSIONS.unpack_from(file, extensions_at)
        if magic != _EXTENSION_MAGIC or count > 16:
            raise struct.error
        sections_at = extensions_at + _EXTENSIONS.size
        for position in range(count):
            tag, offset, size = _SECTION.unpack_from(file, sections_at + _SECTION.size * position)
            if tag == _HWCAPS_TAG:
                _check_count(size // 4)
                return list(struct.unpack_from(f"<{size // 4}I", file, offset))
    except struct.error as error:
        raise ValueError("the linker cache's extension is damaged") from error
    return []


def _assemble(rows: list[Row], strings: bytes, hwcaps: list[int], shift: int) -> bytes:
    """Writes a cache in the new format. `shift` is how far the strings have moved from the offsets given."""
    pack = ENTRY.pack
    table = [pack(flags, name + shift, path + shift, abi, hwcap) for flags, name, path, abi, hwcap in rows]
    body = b"".join(table) + strings + b"\0" * (-len(strings) % 4)
    extensions_at = HEADER_SIZE + len(body) if hwcaps else 0
    if hwcaps:
        names_at = extensions_at + _EXTENSIONS.size + _SECTION.size
        body += _EXTENSIONS.pack(_EXTENSION_MAGIC, 1) + _SECTION.pack(_HWCAPS_TAG, names_at, 4 * len(hwcaps))
        body += struct.pack(f"<{len(hwcaps)}I", *(offset + shift for offset in hwcaps))
    return _HEADER.pack(MAGIC, len(rows), len(strings), _LITTLE_ENDIAN, extensions_at) + body
