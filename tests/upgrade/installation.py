"""A virtual environment that holds a release, and then the working tree."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.upgrade.borrowed import REPOSITORY, lacking

WHEELS = REPOSITORY / "build/upgrade-wheels"


class Release(NamedTuple):
    version: str
    commit: str


def read_releases():
    lines = Path(__file__).with_name("releases.txt").read_text().splitlines()
    return [Release(*line.split()) for line in lines if line and not line.startswith("#")]


class Installation:
    """Installs a release with pip, and upgrades it in place with pip.

    That is too slow to repeat for each test, so the environment is saved as it was before and after.
    `roll_back` and `upgrade` move one or the other to the path at which pip made both.
    """

    def __init__(self, release, directory):
        self.release_source = directory / "source"
        self.venv = directory / "venv"
        self._before, self._after = directory / "before", directory / "after"

        _export(release, self.release_source)
        if not WHEELS.is_dir():
            lacking(f"{WHEELS} is missing. Run scripts/fetch-upgrade-wheels")
        _run(sys.executable, "-m", "venv", self.venv)
        self._pip_install(self.release_source)
        shutil.copytree(self.venv, self._before, symlinks=True)
        self._pip_install(REPOSITORY)

    @property
    def is_upgraded(self):
        return not self._after.exists()

    @property
    def source(self):
        """The source tree of what is installed."""
        return REPOSITORY if self.is_upgraded else self.release_source

    @property
    def release_python(self):
        """The Python that has the release, also after the upgrade."""
        return (self._before if self.is_upgraded else self.venv) / "bin/python"

    def roll_back(self):
        if self.is_upgraded:
            self.venv.rename(self._after)
            self._before.rename(self.venv)

    def upgrade(self):
        assert not self.is_upgraded
        self.venv.rename(self._before)
        self._after.rename(self.venv)

    def _pip_install(self, source):
        offline = ("--no-index", "--find-links", WHEELS, "--no-cache-dir", "--disable-pip-version-check")
        _run(self.venv / "bin/pip", "install", *offline, f"{source}[kubernetes]")


def _export(release, directory):
    """Writes the release's source tree, from the repository's history."""
    if not shutil.which("git"):
        lacking("git is not installed")
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", release.commit], capture_output=True)
    if archive.returncode != 0:
        lacking(
            f"release {release.version} (commit {release.commit}) is not in this checkout's history. "
            f"Use a full clone, or run `git fetch --unshallow`. git said: {archive.stderr.decode().strip()}"
        )
    directory.mkdir()
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, (
        f"{' '.join(map(str, command))} failed. If a package is missing, run scripts/fetch-upgrade-wheels.\n"
        f"{result.stdout}{result.stderr}"
    )
