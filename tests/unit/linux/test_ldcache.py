import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_runtime.linux import ldcache, machine
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import find_program
from tests.unit.properties import mutations, seeded

LDCONFIG = find_program("ldconfig.real") or find_program("ldconfig")


@pytest.fixture(scope="module", params=["new", "compat"])
def cache(request, library, tmp_path_factory):
    if not LDCONFIG:
        lacking("ldconfig is not installed")
    root = tmp_path_factory.mktemp("root")
    for directory in ("opt/lib", "opt/lib/glibc-hwcaps/x86-64-v2"):
        (root / directory).mkdir(parents=True)
        shutil.copy(library, root / directory / "libanswer.so.1")
    (root / "conf").write_text("/opt/lib\n")
    # With -r it touches nothing of the host's, not even its auxiliary cache.
    subprocess.run([LDCONFIG, "-r", root, "-c", request.param, "-f", "/conf", "-C", "/cache"], check=True)
    return root / "cache"


def test_the_entries_are_those_that_ldconfig_prints(cache):
    # In the compat format, ldconfig prints stray bytes for the name of a hwcaps directory.
    printed = subprocess.check_output([LDCONFIG, "-p", "-C", cache]).decode(errors="replace")
    found = [(entry.name, entry.path) for entry in ldcache.read_entries(cache.read_bytes())]
    assert found == re.findall(r"\t(\S+) .* => (.*)", printed)
    assert ("libanswer.so.1", "/opt/lib/libanswer.so.1") in found


@pytest.mark.skipif(machine.ARCH != "x86_64", reason="the directory is named for x86")
def test_entries_for_particular_processors_can_be_singled_out(cache):
    entries = ldcache.read_entries(cache.read_bytes(), only_hwcaps=True)
    assert [entry.path for entry in entries] == ["/opt/lib/glibc-hwcaps/x86-64-v2/libanswer.so.1"]


def header(count):
    return (ldcache.MAGIC + count.to_bytes(4, "little")).ljust(ldcache.HEADER_SIZE, b"\0")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a glibc linker cache"),
        (ldcache.MAGIC, "not a glibc linker cache"),
        (b"ld.so-1.7.0\0\xff\xff\xff\xff", "not a glibc linker cache"),
        (header(2**32 - 1), "cut short"),
        (header(1) + ldcache.ENTRY.pack(3, 9999, 0, 0, 0), "points outside itself"),
    ],
    ids=["empty", "no-header", "old-format", "huge-count", "wild-offset"],
)
def test_a_malformed_cache_is_rejected(data, cause):
    with pytest.raises(ValueError, match=cause):
        ldcache.read_entries(data)


@seeded
@given(data=st.data())
def test_a_damaged_cache_gives_usable_paths_or_a_value_error(cache, data):
    damaged = data.draw(mutations(cache.read_bytes()))
    try:
        entries = ldcache.read_entries(damaged)
    except ValueError as error:
        assert "linker cache" in str(error)
    else:
        assert all("\0" not in entry.name + entry.path for entry in entries)
