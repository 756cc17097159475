"""The stored records of claims, and the wording of the API server's failures."""

import json

import httpx2
import pytest

from gpu_runtime.kubernetes.common.claims import ClaimStore
from gpu_runtime.kubernetes.common.cluster import Cluster, ClusterError
from gpu_runtime.kubernetes.common.names import DraNames

# As release 0.1.0 writes it.
RECORD = {
    "version": 1,
    "claim": {"namespace": "team", "name": "training", "uid": "u1"},
    "boot_id": "b",
    "spec": "/var/run/cdi/k8s.other.example-claim_u1.json",
    "devices": [{"request": "gpu/large", "device": "gpu-0", "admin": False, "uuid": "GPU-0"}],
}


@pytest.fixture
def stored(tmp_path):
    """`stored(document)` gives a store that holds it, its file, and the list of the store's complaints."""

    def stored(document):
        path, complaints = tmp_path / "plugins/other.example/claims/u1.json", []
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(document, indent=2) + "\n")
        return (
            ClaimStore(DraNames("other.example"), str(tmp_path), lambda _, why: complaints.append(why)),
            path,
            complaints,
        )

    return stored


def test_a_record_of_the_first_release_is_read_whole_and_written_the_same(stored):
    store, path, _ = stored(RECORD)
    before, [record] = path.read_bytes(), store.read_all()
    path.unlink()
    store.write(record)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ([], "it must be a section"),
        ({}, "version is missing"),
        ({"version": 2}, "it has version '2', and this release reads 1"),
        (RECORD | {"spec": 1}, "spec must be text"),
        (
            RECORD | {"devices": [RECORD["devices"][0] | {"admin": "no"}]},
            "devices[0].admin must be true or false",
        ),
        (RECORD | {"claim": RECORD["claim"] | {"uid": "u2"}}, "another claim"),
    ],
)
def test_a_damaged_record_is_reported_with_the_cause(stored, document, words):
    store, _, complaints = stored(document)
    assert store.read_all() == []
    [complaint] = complaints
    assert words in complaint


@pytest.mark.parametrize(
    ("error", "code"),
    [(httpx2.ConnectError("refused"), "kubernetes.api-unreachable"), (KeyError("x"), "internal.bug")],
)
def test_only_a_failure_to_connect_is_called_one(tmp_path, monkeypatch, error, code):
    def fail(*_, **__):
        raise error

    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": "http://unused.invalid"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    monkeypatch.setattr("lightkube.Client.get", fail)
    with pytest.raises(ClusterError, match="cannot get the node a") as caught:
        Cluster(str(tmp_path / "kubeconfig"), "a", "other.example").node_uid()
    assert (caught.value.code, caught.value.__cause__) == (code, error)
