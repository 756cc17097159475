"""A service's hold on its own Node: what it writes, and how seldom."""

import time

import pytest

from gpu_runtime.kubernetes.common.cluster import Cluster
from gpu_runtime.kubernetes.common.own_node import OwnNode
from tests.harness.waiting import wait_for
from tests.services.dra import NODE


@pytest.fixture
def follow(site, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    def follow(name=NODE):
        own = OwnNode(Cluster(str(site.root / "kubeconfig"), name), lambda: None)
        for thread in own.threads:
            thread.start()
        wait_for(lambda: own.has_answer)
        return own

    return follow


def test_labels_are_read_written_once_and_put_back(site, follow):
    site.api.patch_node(labels={"theirs": "1"})
    own = follow()
    assert own.labels == {"theirs": "1"}
    own.set_labels("test", {"a": "1", "b": ""})
    wait_for(lambda: own.labels == {"theirs": "1", "a": "1", "b": ""})
    own.set_labels("test", {"a": "1", "b": ""})
    site.api.patch_node(labels={"theirs": "2"})
    wait_for(lambda: own.labels["theirs"] == "2")
    time.sleep(0.3)
    assert sorted(site.api.node_requests) == ["list", "patch", "watch"]

    site.api.patch_node(labels={"a": None})
    wait_for(lambda: site.api.labels().get("a") == "1")


def test_only_labels_that_the_group_once_set_are_removed(site, follow):
    earlier = {"gpu-runtime/labels.test": "a,b", "gpu-runtime/labels.other": "c"}
    site.api.patch_node(labels=dict.fromkeys("abcd", "1"), annotations=earlier)
    follow().set_labels("test", {"a": "2"})
    wait_for(lambda: site.api.labels() == {"a": "2", "c": "1", "d": "1"})


def test_a_fight_over_a_label_slows_down(site, follow):
    follow().set_labels("test", {"a": "ours"})
    until = time.monotonic() + 1.5
    while time.monotonic() < until:
        site.api.patch_node(labels={"a": "theirs"})
        time.sleep(0.02)
    assert 1 <= site.api.node_requests.count("patch") <= 5


def test_a_node_that_does_not_exist_has_no_labels(follow):
    assert follow("misspelt").labels is None
