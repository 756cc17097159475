"""A container's name, where it is in a spec or a file. `tests/engines/test_sharing.py` has real engines."""

import pytest

from gpu_runtime.oci.names import container_name
from tests.harness.crio import crio_container

ID = "ab" * 32
CONTAINERD = {"sandbox-namespace": "ml", "sandbox-name": "train-0", "container-name": "main"}


@pytest.mark.parametrize(
    ("annotations", "name"),
    [
        ({f"io.kubernetes.cri.{key}": value for key, value in CONTAINERD.items()}, "ml/train-0/main"),
        ({"nerdctl/name": "web"}, "web"),
        ({"nerdctl/name": "w" * 300}, "w" * 256),
        ({"nerdctl/name": "two words"}, ""),
        ({"nerdctl/name": "two\nlines"}, ""),
        ({}, ""),
    ],
    ids=["pod", "nerdctl", "long", "space", "newline", "none"],
)
def test_a_name_from_annotations_is_one_short_word(annotations, name):
    assert container_name({"annotations": annotations}, ID) == name


def test_crio_names_a_container_by_its_pod():
    spec = crio_container("839d72b2")
    labels = [f"io.kubernetes.{key}" for key in ("pod.namespace", "pod.name", "container.name")]
    assert container_name(spec, ID).split("/") == [spec["annotations"][label] for label in labels]


@pytest.mark.parametrize(("stored", "name"), [('{"Name": "/web"}', "web"), ("[]", ""), ("{}", ""), ("{", "")])
def test_dockers_name_is_found_in_any_data_root(tmp_path, stored, name):
    directory = tmp_path / "containers" / ID
    directory.mkdir(parents=True)
    (directory / "config.v2.json").write_text(stored)
    assert container_name({"mounts": [{"source": f"{directory}/hostname"}]}, ID) == name
