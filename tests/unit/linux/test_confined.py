import errno
import os

import pytest

from gpu_runtime.linux.confined import Root


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("host")
    return tmp_path / "outside"


@pytest.fixture
def image(tmp_path, outside):
    image = tmp_path / "image"
    (image / "usr/lib").mkdir(parents=True)
    (image / "usr/lib/file").write_text("image")
    os.mkfifo(image / "fifo")
    links = {
        "lib": "usr/lib",
        "usr/absolute": "/usr/lib",
        "usr/up": "../../../..",
        "out-absolute": outside,
        "out-relative": "../outside",
        "out-file": outside / "file",
        "self": "self",
        "ping": "pong",
        "pong": "/ping",
    }
    for name, target in links.items():
        (image / name).symlink_to(target)
    return image


@pytest.fixture
def root(image):
    before = os.listdir("/proc/self/fd")
    with Root(str(image)) as root:
        yield root
    assert len(os.listdir("/proc/self/fd")) <= len(before), "a descriptor leaked"


@pytest.mark.parametrize(
    "path",
    [
        "usr//./lib/file",
        "/lib/file",
        "/usr/absolute/file",
        "/../../usr/lib/file",
        "/usr/up/lib/file",
        "/lib/../lib/file",
        "/usr/absolute/../../usr/lib/file",
    ],
)
def test_paths_resolve_as_they_would_in_the_container(root, path):
    assert root.locate(path)[0] == "/usr/lib/file"
    assert root.read(path, 100) == b"image"


@pytest.mark.parametrize(
    ("path", "number"),
    [
        ("/out-absolute/file", errno.ENOENT),
        ("/out-relative/file", errno.ENOENT),
        ("/out-file", errno.ENOENT),
        ("/../outside/file", errno.ENOENT),
        ("/usr/up/outside/file", errno.ENOENT),
        ("/missing/../../outside/file", errno.ENOENT),
        ("/self", errno.ELOOP),
        ("/ping/file", errno.ELOOP),
        ("/lib/file/below", errno.ENOTDIR),
        ("/fifo", errno.EINVAL),
        ("/usr", errno.EINVAL),
        ("/a\0b", errno.EINVAL),
        pytest.param("/a" * 1000, errno.ENAMETOOLONG, id="deep"),
    ],
)
def test_only_regular_files_of_the_image_can_be_read(root, path, number):
    with pytest.raises(OSError) as caught:
        root.read(path, 100)
    assert (caught.value.errno, caught.value.filename) == (number, path)


def test_a_read_stops_at_its_limit(root):
    assert root.read("/lib/file", 5) == b"image"
    with pytest.raises(OSError, match="larger than the limit of 4 bytes"):
        root.read("/lib/file", 4)


@pytest.mark.parametrize("path", ["/out-absolute/file", "/out-relative/new", "/../outside/file", "/out-file"])
def test_writes_and_links_stay_inside(root, image, outside, path):
    root.write(path, b"ours")
    assert (image / root.locate(path)[0].lstrip("/")).read_bytes() == b"ours"
    root.link(path, "/lib/file")
    assert root.read(path, 100) == b"image"
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"file": "host"}


def test_a_write_does_not_go_through_a_hard_link(root, image, outside):
    os.link(outside / "file", image / "shared")
    root.write("/shared", b"ours")
    assert ((outside / "file").read_text(), (image / "shared").read_text()) == ("host", "ours")


def test_a_directory_swapped_for_a_link_after_opening_is_not_followed(root, image, outside):
    with root.directory("/usr/lib") as directory:
        (image / "usr/lib").rename(image / "usr/moved")
        (image / "usr/lib").symlink_to(outside)
        directory.write("new", b"ours")
    assert (image / "usr/moved/new").exists()
    assert not (outside / "new").exists()


def test_a_mode_is_changed_only_below_the_given_directory(root, image, outside):
    for path in ("/lib/file", "/fifo", "/out-file", "/lib/missing"):
        root.change_mode(path, 0o701, below="/usr")
    files = (image / "usr/lib/file", image / "fifo", outside / "file")
    assert [file.stat().st_mode & 0o777 == 0o701 for file in files] == [True, False, False]


def test_a_mode_is_changed_on_the_file_that_was_checked(root, image, monkeypatch):
    walk = root._walk

    def walk_then_swap(path):
        found = walk(path)
        (image / "lib").unlink()
        (image / "lib").symlink_to("volume")
        return found

    (image / "volume").mkdir()
    (image / "volume/file").touch(0o600)
    monkeypatch.setattr(root, "_walk", walk_then_swap)

    root.change_mode("/lib/file", 0o701, below="/usr")

    modes = [(image / name).stat().st_mode & 0o777 for name in ("usr/lib/file", "volume/file")]
    assert modes == [0o701, 0o600]


def test_a_link_replaces_an_empty_directory_but_not_a_full_one(root, image):
    (image / "usr/empty").mkdir()
    root.link("/usr/empty", "lib")
    with pytest.raises(OSError, match="not empty"):
        root.link("/usr/lib", "elsewhere")
    assert root.names("/usr/empty") == ["file"]
    assert root.names("/usr") == ["absolute", "empty", "lib", "up"]


@pytest.mark.parametrize("path", ["/out-absolute", "/self", "/missing"])
def test_what_cannot_be_reached_looks_absent(root, path):
    assert (root.status(path), root.names(path)) == (None, [])


@pytest.mark.skipif(os.geteuid() != 0, reason="giving files away takes root")
def test_what_is_created_belongs_to_the_given_owner(image):
    with Root(str(image), (1234, 2345)) as root:
        root.write("/new/file", b"")
        root.link("/new/link", "file")
    statuses = [(image / name).lstat() for name in ("new", "new/file", "new/link")]
    assert {(status.st_uid, status.st_gid) for status in statuses} == {(1234, 2345)}
