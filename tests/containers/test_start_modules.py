"""The exact list of modules that a warm start loads. Each one is paid for by every GPU container."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_runtime.linux.python import import_path
from tests.harness.caller import Caller
from tests.harness.specs import asking_for, gpu_minors

PINNED = Path(__file__).with_name("start_modules.txt")
OTHER_PYTHONS = [f"3.{minor}" for minor in range(10, 14) if minor != sys.version_info.minor]
# What a launcher runs, but for the exec of runc. What `os` brings in is unavoidable, and differs between Pythons.
START = """
import os, sys
print(*sys.modules)
def report(*_):
    print(*sys.modules, flush=True)
    os._exit(0)
os.execve = report
sys.path += sys.argv.pop(1).split(":")
from gpu_runtime.cli.launch import main
main()
"""
INSTALL = (
    "import sys; sys.path += sys.argv[1].split(':'); import gpu_runtime.cli.archive as a; a.write_archive()"
)


def find_python(version):
    """The interpreter itself, where the program of that name may be pyenv's stand-in."""
    command = [f"python{version}", "-c", "import sys; print(sys.executable)"]
    try:
        return subprocess.check_output(
            command, env=os.environ | {"PYENV_VERSION": version}, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"Python {version} is not installed")


@pytest.mark.private
@pytest.mark.parametrize(
    "version", ["own", *(pytest.param(version, marks=pytest.mark.exhaustive) for version in OTHER_PYTHONS)]
)
def test_a_warm_start_loads_exactly_the_pinned_modules(
    node, fake_runc_launcher, fake_runc, make_bundle, version
):
    python = (sys.executable if version == "own" else find_python(version), "-I", "-S", "-B", "-c")
    subprocess.run([*python, INSTALL, import_path()], check=True)
    for _ in ("cold", "warm"):
        bundle = make_bundle(env=asking_for("0"))
        call = (
            "1",
            "wrapper",
            fake_runc_launcher.config,
            fake_runc,
            "create",
            "--bundle",
            bundle.path,
            bundle.id,
        )
        result = Caller().run(*python, START, import_path(), *call)
        assert result.returncode == 0, result.stderr
    assert gpu_minors(bundle.spec, node) == {node.gpus[0].minor}

    unavoidable, loaded = (set(line.split()) for line in result.stdout.splitlines())
    pinned = {line for line in PINNED.read_text().splitlines() if not line.startswith("#")} | unavoidable
    added, gone = sorted(loaded - pinned), sorted(pinned - loaded)
    assert not added and not gone, (
        f"In {PINNED}, add the lines {added} and remove the lines {gone}. But first see whether each new module "
        "can be imported inside the function that needs it, so that only those who use it pay for it."
    )
