"""The start path's bytecode in one file: it is used only while it is true, and only if it can be trusted."""

import os
import subprocess
import sys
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


MODULES = {
    "first": '''"""Imports ahead."""
from __future__ import annotations
from gpu_runtime.plan import second
from gpu_runtime.plan.inner.third import Value
def describe(value: Undefined) -> Undefined:
    """Nothing else."""
result = (second.__name__, second.__package__, second.__file__, Value.__annotations__, describe(0))
''',
    "second": "from gpu_runtime.plan import first\nfrom gpu_runtime.plan.sample import value\n",
    "inner/__init__": "",
    "inner/third": "from __future__ import annotations\nclass Value:\n    field: Undefined\n",
    "failing": "from gpu_runtime.plan import broken\n",
    "broken": "'Line 1.'\nraise KeyError\n",
}
SCRIPT = """
import sys, gpu_runtime
from gpu_runtime.cli.launch import Archive
gpu_runtime.__path__[:] = [sys.argv[1]]
sys.meta_path.insert(0, Archive(sys.argv[2], sys.argv[1]))
from gpu_runtime.plan import first
print(first.result, first.second.value, gpu_runtime.plan.inner.__path__)
try:
    from gpu_runtime.plan import failing
except KeyError as error:
    place = error.__traceback__
    while place.tb_next:
        place = place.tb_next
    print(place.tb_lineno, place.tb_frame.f_code.co_filename)
print(sorted(name for name in sys.modules if name.startswith("gpu_runtime")))
"""


def test_cycles_failures_and_stale_modules_go_as_without_an_archive(package, archive):
    (package / "plan/inner").mkdir()
    for name, source in MODULES.items():
        (package / f"plan/{name}.py").write_text(source)
    write_archive(str(archive), str(package))
    (package / "plan/sample.py").write_text("value = 'edited'\n")

    def output(path):
        return subprocess.check_output([sys.executable, "-B", "-c", SCRIPT, package, path], text=True)

    assert imported(archive, "gpu_runtime.plan.inner.third")
    assert output(archive) == output(package / "none")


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
