"""All that names the version agrees with its one source."""

import re

import yaml

from gpu_runtime import __version__
from tests.harness import REPOSITORY


def test_the_manifests_name_the_image_of_this_version():
    """`scripts/version NEW` keeps this true."""
    files = REPOSITORY.glob("packaging/kubernetes/*/kustomization.yaml")
    images = [image for file in files for image in yaml.safe_load(file.read_text()).get("images", ())]
    chart = yaml.safe_load((REPOSITORY / "packaging/helm/gpu-runtime/Chart.yaml").read_text())
    assert {image["newTag"] for image in images} == {chart["appVersion"]} == {__version__}


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"(?m)^## (.*)", (REPOSITORY / "CHANGELOG.md").read_text())[0] == __version__
