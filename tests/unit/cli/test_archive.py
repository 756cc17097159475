"""The start path's bytecode in one file: it is used only while it is true, and only if it can be trusted."""

import os
from importlib.util import module_from_spec

import pytest

from gpu_runtime.cli.archive import write_archive
from gpu_runtime.cli.launch import Archive

NAME = "gpu_runtime.plan.sample"


@pytest.fixture
def package(tmp_path):
    for name in ("cli/wrapper.py", "cli/hook.py", "plan/__init__.py", "plan/sample.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("value = 1\n")
    return tmp_path


@pytest.fixture
def archive(package):
    path = package / "__pycache__/start"
    write_archive(str(path), str(package))
    return path


def imported(archive, name=NAME):
    """The module as the archive gives it, or None if it leaves that to Python."""
    spec = Archive(str(archive), str(archive.parents[1])).find_spec(name)
    if spec is None:
        return None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_modules_and_packages_are_as_python_would_make_them(package, archive):
    assert (imported(archive).value, imported(archive).__file__) == (1, str(package / "plan/sample.py"))
    assert imported(archive, "gpu_runtime.plan").__path__ == [str(package / "plan")]
    assert imported(archive, "json") is None


def test_an_edit_that_keeps_size_and_time_is_noticed_and_then_archived(package, archive):
    source = package / "plan/sample.py"
    before = source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:  # the kernel's clock moves in ticks
        source.write_text("value = 2\n")
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert imported(archive) is None
    write_archive(str(archive), str(package))
    assert imported(archive).value == 2


def test_a_current_archive_is_not_written_again(package, archive):
    before = archive.stat().st_ino
    write_archive(str(archive), str(package))
    assert archive.stat().st_ino == before


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


SPOILERS = {
    "writable by others": lambda path: path.chmod(0o664),
    "another user's": give_away,
    "another Python's": lambda path: path.write_bytes(b"\0" + path.read_bytes()[1:]),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_spoiled_archive_is_passed_over_and_made_again(package, archive, spoil):
    spoil(archive)
    assert imported(archive) is None

    write_archive(str(archive), str(package))
    assert imported(archive).value == 1
