"""What `make dist` builds, and what is in the packages."""

import importlib.metadata
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import REPOSITORY
from tests.harness.prerequisites import lacking


@pytest.fixture(scope="module")
def tree(deb, tmp_path_factory):
    directory = tmp_path_factory.mktemp("deb")
    subprocess.run(["dpkg-deb", "--extract", deb, directory], check=True)
    return directory


@pytest.fixture(scope="module")
def carried(tree):
    found = importlib.metadata.distributions(path=[str(tree / "usr/lib/gpu-runtime")])
    return {canonicalize_name(each.metadata["Name"]): each for each in found}


def test_every_path_bears_our_name_so_none_is_nvidias(tree):
    files = [str(path.relative_to(tree)) for path in tree.rglob("*") if not path.is_dir()]
    assert "usr/bin/gpu-runtime-ctl" in files
    assert [path for path in files if "gpu-runtime" not in path] == []


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_pinned_packages_satisfy_each_other_and_us(carried, python):
    environment = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    assert "gpu-runtime" in carried
    for name, package in carried.items():
        assert python in Requirement(f"python{package.metadata.get('Requires-Python', '')}").specifier, name
        for needed in map(Requirement, package.requires or ()):
            if needed.marker is None or needed.marker.evaluate(environment):
                found = carried.get(canonicalize_name(needed.name))
                assert found and found.version in needed.specifier, f"{name} needs {needed}"


def test_each_carried_package_keeps_its_licence(tree):
    private = tree / "usr/lib/gpu-runtime"
    without = [
        info.name
        for info in private.glob("*.dist-info")
        if not [*info.rglob("LICENSE*"), *info.rglob("COPYING")]
    ]
    assert [name.partition("-")[0] for name in without] == ["nvidia_ml_py"]
    assert "Redistribution and use" in (private / "pynvml.py").read_text()


@pytest.fixture
def release():
    """The files that SHA256SUMS lists, by their suffixes."""
    sums = REPOSITORY / "dist/SHA256SUMS"
    if not sums.exists():
        lacking("there is no release in dist/: run `make dist`")
    paths = [sums.with_name(line.split()[1]) for line in sums.read_text().splitlines()]
    return {path.suffix: path for path in paths}


def test_the_checksums_cover_the_three_packages(release):
    assert set(release) == {".whl", ".deb", ".rpm"}
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=REPOSITORY / "dist", check=True)


def test_the_rpm_has_the_debs_files(release, tree, tmp_path):
    query = ["rpm", "--dbpath", tmp_path, "--query", "--list", "--package", release[".rpm"]]
    listed = subprocess.run(query, check=True, capture_output=True, text=True).stdout.splitlines()
    files = {f"/{path.relative_to(tree)}" for path in tree.rglob("*") if not path.is_dir()}
    assert {path for path in listed if not (tree / path[1:]).is_dir()} == files
