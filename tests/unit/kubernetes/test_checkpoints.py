"""The kubelet's files when they are missing or damaged. tests/kubernetes reads those of a real kubelet."""

import json

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.checkpoints import read_resources

UUID = "GPU-8da3b556-2f2f-5104-abe8-539dbc07840b"


def allocated(root, pod="pod"):
    return read_resources(str(root), str(root / "devices"), {(pod, "main")})[pod, "main"].allocated(UUID)


def test_with_no_files_nothing_is_allocated_but_a_missing_directory_is_refused(tmp_path):
    assert allocated(tmp_path) is False
    with pytest.raises(Refusal, match="nowhere"):
        allocated(tmp_path / "nowhere")


def test_a_claim_that_another_driver_prepared_leaves_only_its_own_pod_unknown(tmp_path):
    claim = {"ClaimUID": "claim", "PodUIDs": {"pod": {}}, "DriverState": {"gpu.nvidia.com": {}}}
    (tmp_path / "dra_manager_state").write_text(
        json.dumps({"Data": json.dumps({"ClaimInfoStateList": [claim]})})
    )
    assert (allocated(tmp_path), allocated(tmp_path, "other")) == (None, False)


@pytest.mark.parametrize("name", ["devices", "dra_manager_state"])
@pytest.mark.parametrize("text", ["", "[]", '{"Data": 1}', '{"Data": "[]"}'])
def test_a_damaged_file_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(Refusal, match=f"/{name}: "):
        allocated(tmp_path)
