"""What a full filesystem leaves behind, and what we say of it."""

import os

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi.publish import write_spec
from gpu_runtime.linux.files import write_record
from tests.harness import kernel

PAGE = os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def disk(workdir, in_sandbox):
    """A filesystem of two pages, of which `ballast` takes one."""
    directory = workdir / "disk"
    directory.mkdir()
    kernel.mount("tmpfs", directory, f"size={2 * PAGE}")
    (directory / "ballast").write_bytes(b"x")
    yield directory
    kernel.unmount(directory)


@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_a_record_that_does_not_fit_leaves_no_part(disk, mode):
    first = b"a" * (PAGE - 10) + b"\n"
    with (disk / "log").open(mode) as log:
        assert write_record(log.fileno(), first)
        assert not write_record(log.fileno(), b"b" * 20 + b"\n")
        (disk / "ballast").unlink()
        assert write_record(log.fileno(), b"c" * 20 + b"\n")

    assert (disk / "log").read_bytes() == first + b"c" * 20 + b"\n"


def test_the_cure_for_a_full_disk_is_to_free_space(disk):
    with pytest.raises(Refusal) as refusal:
        write_spec(str(disk / "spec.json"), {"kind": "x" * 2 * PAGE})

    assert refusal.value.cure == "Free some space on that filesystem."
    assert os.listdir(disk) == ["ballast"]
