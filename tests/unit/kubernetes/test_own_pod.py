"""A pod that was given no GPU does not blame its host."""

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.load import settings_with
from gpu_runtime.service import watcher


@pytest.mark.parametrize(
    ("code", "fields", "in_pod", "is_reworded"),
    [
        ("node.no-hardware", {}, True, True),
        ("node.libraries-missing", {}, True, True),
        ("node.no-hardware", {}, False, False),
        ("node.libraries-mismatch", {}, True, False),
        ("node.no-hardware", {"host_root": "/host"}, True, False),
        ("node.libraries-missing", {"driver_root": "/driver-root"}, True, False),
    ],
)
def test_only_a_search_of_the_pods_own_files_is_reworded(monkeypatch, code, fields, in_pod, is_reworded):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    if in_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "192.0.2.1")

    def load_node(*_, **__):
        raise Refusal("cause", cure="Cure.", code=code)

    monkeypatch.setattr(watcher, "load_node", load_node)
    monkeypatch.setattr(watcher, "load_settings", lambda _: settings_with(fields))
    looking = watcher.NodeWatcher(watcher.WatchOptions(), lambda: None)
    looking.check()
    assert looking.observation.refusal.code == ("node.pod-without-gpu" if is_reworded else code)
