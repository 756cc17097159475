"""A small image must not buy much of root's time or memory, which no container's limits cover."""

import errno
import resource

import pytest

from gpu_runtime.base import limits
from gpu_runtime.container.linker import library_dirs
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.confined import Root
from gpu_runtime.plan.image import Image
from tests.harness.bundles import bind_mount
from tests.harness.specs import asking_for

MEMORY = 256 * limits.MIB


def start_in_little_memory(launcher, bundle):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))

    return launcher.run("create", "--bundle", bundle.path, bundle.id, preexec_fn=limit)


def test_a_long_line_in_the_linker_configuration_takes_little_memory(
    fake_runc_launcher, make_bundle, workdir
):
    (workdir / "volume").mkdir()
    bundle = make_bundle(env=asking_for("0"), mounts=[bind_mount(workdir / "volume", "/data")])
    (bundle.rootfs / "etc/ld.so.conf.d/long.conf").write_text("/a" * 100_000)

    result = start_in_little_memory(fake_runc_launcher, bundle)

    assert result.returncode == 0, result.stderr


def test_a_cache_whose_entries_share_one_long_name_takes_little_memory(
    install, fake_runc, make_bundle, in_sandbox
):
    count, name = 50_000, b"/" + b"x" * 4000 + b"\0"
    at = ldcache.HEADER_SIZE + count * ldcache.ENTRY.size
    header = ldcache.MAGIC + count.to_bytes(4, "little") + len(name).to_bytes(4, "little")
    cache = header.ljust(ldcache.HEADER_SIZE, b"\0") + ldcache.ENTRY.pack(0x303, at, at, 0, 1) * count + name
    bundle = make_bundle(env=asking_for("0"))
    (bundle.rootfs / "etc/ld.so.cache").write_bytes(cache)

    result = start_in_little_memory(install(fake_runc, {"linker-cache": "merge"}), bundle)

    assert result.returncode == 0, result.stderr


def test_links_cannot_make_one_path_take_thousands_of_steps(tmp_path):
    (tmp_path / "d").mkdir()
    for number in range(30):
        (tmp_path / str(number)).symlink_to("d/../" * 800 + str(number + 1))

    with Root(str(tmp_path)) as root, pytest.raises(OSError) as caught:
        root.locate("/0")

    assert caught.value.errno == errno.ENAMETOOLONG


def test_links_cannot_have_one_large_directory_listed_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_DIRECTORY_ENTRIES", 10)
    for number in range(10):
        (tmp_path / str(number)).symlink_to(".")

    with Root(str(tmp_path)) as root:
        sizes = [len(root.names(f"/{number}")) for number in range(10)]

    assert (sizes[0], sizes[-1]) == (10, 0)


def test_a_cache_cannot_send_us_through_directories_without_end(tmp_path, monkeypatch):
    entries = [ldcache.Entry(f"lib{n}.so", f"/{n}/lib{n}.so", 0x303, 0) for n in range(3000)]
    visited = []

    with Root(str(tmp_path)) as root:
        open_directory = root.directory
        monkeypatch.setattr(root, "directory", lambda path: visited.append(path) or open_directory("/"))
        library_dirs.make_soname_links(root, Image(), ldcache.merge_entries(ldcache.EMPTY, entries))

    assert 0 < len(visited) <= 1024
