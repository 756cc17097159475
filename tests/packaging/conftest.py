"""The built package, and clean Debian hosts for it. Both are made beforehand: the sandbox has no network."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.harness import REPOSITORY
from tests.harness.containers import Container
from tests.harness.prerequisites import lacking
from tests.packaging.machine import Machine


@pytest.fixture(scope="session")
def deb(session_dir):
    built = list(REPOSITORY.glob("dist/gpu-runtime_*.deb"))
    if not built:
        lacking("there is no package in dist/: run packaging/build-deb")
    return Path(shutil.copy(built[0], session_dir))


@pytest.fixture(scope="session")
def clean_root(in_sandbox):
    if not (REPOSITORY / ".tools/debian-12/packages").exists():
        lacking("there is no Debian root: run packaging/fetch-test-root")
    return REPOSITORY / ".tools/debian-12/root"


@pytest.fixture(scope="session")
def boot(clean_root, session_dir):
    """`with boot(cgroup=, systemd=, base=) as machine`. It sees all of the tests' directories."""

    def boot(base=clean_root, **options):
        return Machine(base, Path(tempfile.mkdtemp()), session_dir, **options)

    return boot


@pytest.fixture(scope="session")
def installed_root(boot, deb):
    """A root with the package installed, for tests that need not wait for that."""
    with boot() as machine:
        machine.sh(f"dpkg -i {deb}")
    return machine.layers


@pytest.fixture
def start(machine, make_bundle):
    """`start(program, **bundle options)` gives a running Container on the module's `machine`."""
    made = []

    def start(program="/usr/bin/gpu-runtime", **options):
        made.append(Container(program, make_bundle(**options), machine))
        return made[-1].start()

    yield start
    for container in made:
        container.program = "runc"  # the test may have removed the launcher
        container.delete()
