import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_runtime.base import limits
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.ldcache import EMPTY, Entry, merge_entries, read_entries
from tests.harness.compiler import compile_library
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import find_program
from tests.unit.properties import mutations, seeded

WIDE, NARROW = 0x0303, 0x0003
NAMES = (
    "liba.so", "liba.so.1", "liba.so.2", "liba.so.10", "liba.so.1.1", "liba9.so", "liba010.so", "libaZ.so",
    "liba-.so", "libaé.so", "libé.so", "lib4.so", "libb4294967298.so", "libb3.so", "libb1.so", "libbz.so",
)  # fmt: skip


def entry(name, directory="/host", flags=WIDE):
    return Entry(name, f"{directory}/{name}", flags, 0)


def cache_of(names, repeat=1):
    """With the entries in just this order."""
    rows, strings = b"", b""
    start = ldcache.HEADER_SIZE + ldcache.ENTRY.size * len(names) * repeat
    for name in names:
        rows += ldcache.ENTRY.pack(WIDE, start + len(strings) + 1, start + len(strings), 0, 0) * repeat
        strings += f"/{name}\0".encode()
    sizes = (len(names) * repeat).to_bytes(4, "little") + len(strings).to_bytes(4, "little")
    return (ldcache.MAGIC + sizes).ljust(ldcache.HEADER_SIZE, b"\0") + rows + strings


@pytest.fixture(scope="module")
def caches(library, tmp_path_factory):
    """What ldconfig makes of NAMES, by format."""
    ldconfig = (
        find_program("ldconfig.real") or find_program("ldconfig") or lacking("ldconfig is not installed")
    )
    root, placeholder = tmp_path_factory.mktemp("root"), b"lib" + b"N" * 40
    template = compile_library(root / "template", placeholder.decode()).read_bytes()
    (root / "opt/glibc-hwcaps/v2").mkdir(parents=True)
    for name in NAMES:
        (root / "opt" / name).write_bytes(template.replace(placeholder, name.encode().ljust(43, b"\0")))
    shutil.copy(library, root / "opt/glibc-hwcaps/v2/libanswer.so.1")
    (root / "conf").write_text("/opt\n")
    for form in ("new", "compat", "old"):
        subprocess.run([ldconfig, "-r", root, "-c", form, "-f", "/conf", "-C", f"/{form}"], check=True)
    return {form: (root / form).read_bytes() for form in ("new", "compat", "old")}


@seeded
@given(st.permutations(NAMES))
def test_the_order_is_ldconfigs_whatever_the_order_of_adding(caches, names):
    merged = merge_entries(EMPTY, [entry(name) for name in names])
    expected = [entry.name for entry in read_entries(caches["new"]) if entry.name in NAMES]
    assert [entry.name for entry in read_entries(merged)] == expected


@pytest.mark.parametrize("form", ["new", "compat", "old"])
def test_every_format_keeps_its_entries(caches, form):
    merged = read_entries(merge_entries(caches[form], [entry("libz.so")]))
    merged.remove(entry("libz.so"))
    assert merged == read_entries(caches[form])
    assert {entry.path for entry in merged} >= {f"/opt/{name}" for name in NAMES}


def test_ours_come_before_namesakes_and_64_bits_before_32():
    theirs = [entry("liba.so", "/opt"), entry("liba.so", "/opt32", NARROW)]
    ours = [entry("liba.so"), entry("liba.so", "/host32", NARROW)]
    merged = merge_entries(merge_entries(EMPTY, theirs), ours)
    assert read_entries(merged) == [ours[0], theirs[0], ours[1], theirs[1]]


def test_only_what_is_at_or_below_a_dropped_path_goes():
    entries = [
        entry("libc.so", "/host"),
        entry("libb.so", "/hostile"),
        entry("liba.so.1", "/x"),
        entry("liba.so", "/x"),
    ]
    assert (
        read_entries(merge_entries(merge_entries(EMPTY, entries), [], ("/host", "/x/liba.so")))
        == entries[1:3]
    )


def test_merging_again_changes_nothing(caches):
    new = [entry("libcuda.so.1"), entry("liba.so.2", "/compat")]
    once = merge_entries(caches["new"], new, ("/host",))
    assert merge_entries(once, new, ("/host",)) == once


def test_a_cache_in_which_the_loader_would_miss_ours_is_rejected():
    with pytest.raises(ValueError, match="out of order"):
        merge_entries(cache_of(["liba", "libb", "libx", "libc", "liby", "libz"]), [entry("libm")])


@pytest.mark.parametrize(
    ("name", "repeat", "cause"),
    [
        ("libother", limits.LINKER_CACHE_ENTRIES + 1, f"more than {limits.LINKER_CACHE_ENTRIES} entries"),
        ("libcuda.so.1", limits.LINKER_CACHE_NAMESAKES + 1, "entries of one name"),
    ],
)
def test_too_many_entries_are_rejected(name, repeat, cause):
    with pytest.raises(ValueError, match=cause):
        merge_entries(cache_of([name], repeat), [entry("libcuda.so.1")])


def test_a_small_cache_cannot_fill_memory_by_sharing_one_long_name():
    with pytest.raises(ValueError, match="names come to more than"):
        read_entries(cache_of(["x" * 4000], 10_000))


@seeded
@given(data=st.data(), form=st.sampled_from(["new", "compat", "old"]))
def test_a_damaged_cache_is_rejected_or_gains_ours_and_nothing_else(caches, data, form):
    damaged, ours = data.draw(mutations(caches[form])), entry("libcuda.so.1")
    try:
        merged = merge_entries(damaged, [ours])
    except ValueError as error:
        assert "linker cache" in str(error)
    else:
        assert set(read_entries(merged)) == {ours, *read_entries(damaged)}
