import os

import pytest

from gpu_runtime.linux import cache, files

KEY, VALUE = ("driver", 1), {"gpus": (0, 1)}


@pytest.fixture
def entry(tmp_path):
    cache.store(str(tmp_path / "state"), "entry", KEY, VALUE)
    return tmp_path / "state/entry"


def load(entry, key=KEY):
    return cache.load(str(entry.parent), entry.name, key)


def test_a_value_is_found_only_under_its_key(entry):
    assert load(entry) == VALUE
    assert load(entry, ("driver", 2)) is None


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "group-writable": lambda path: path.chmod(0o664),
    "world-writable": lambda path: path.chmod(0o646),
    "a link": lambda path: path.symlink_to(path.rename(path.with_name("moved"))),
    "a fifo": lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_cannot_be_trusted_is_a_miss_until_it_is_rebuilt(entry, damage):
    DAMAGE[damage](entry)
    assert load(entry) is None
    cache.store(str(entry.parent), entry.name, KEY, VALUE)
    assert load(entry) == VALUE


def test_any_changed_or_missing_byte_is_a_miss(entry):
    data = entry.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            entry.write_bytes(damaged)
            assert load(entry) is None


@pytest.mark.parametrize("mode", [0o775, 0o1777])
def test_a_directory_that_others_can_write_is_not_used(entry, mode):
    entry.parent.chmod(mode)
    cache.store(str(entry.parent), "other", KEY, VALUE)
    assert load(entry) is None
    assert os.listdir(entry.parent) == ["entry"]


@pytest.mark.skipif(os.geteuid() != 0, reason="giving files away takes root")
@pytest.mark.parametrize("name", ["entry", "."])
def test_another_users_cache_is_a_miss(entry, name):
    os.chown(entry.parent / name, 1234, 1234)
    assert load(entry) is None


def test_a_directory_that_cannot_be_made_is_only_a_miss(entry):
    cache.store(str(entry / "below"), "entry", KEY, VALUE)
    assert load(entry / "below/entry") is None


def test_a_killed_writers_file_is_swept_but_a_live_ones_is_not(entry):
    old, new = (entry.with_name(files.temporary_name()) for _ in range(2))
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    cache.store(str(entry.parent), entry.name, KEY, VALUE)
    assert set(entry.parent.iterdir()) == {entry, new}


def test_a_stamp_follows_its_file(entry):
    first = files.stamp(str(entry))
    assert files.stamp(str(entry)) == first
    files.replace_file(str(entry), entry.read_bytes())
    assert files.stamp(str(entry)) != first
    entry.unlink()
    assert files.stamp(str(entry)) is None
