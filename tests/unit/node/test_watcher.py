"""When the node watcher looks again, and what it says of a failure."""

import pytest
from structlog.testing import capture_logs

from gpu_runtime.service import watcher

VERSION = "proc/driver/nvidia/version"


class Recorder(watcher.Watcher):
    """Notes at each update whether it could have loaded modules."""

    def __init__(self, settings):
        super().__init__()
        self.settings, self.error, self.updates = settings, None, []

    def _settings(self):
        return self.settings

    def _has_own_reason(self):
        return False

    def _update(self, settings, warnings):
        with self._turn_to_load_modules(settings) as may_load:
            self.updates.append(may_load)
            if self.error:
                raise self.error
        return watcher.NEVER

    def _failed(self, refusal, settings):
        pass


def test_it_updates_after_a_change_and_loads_modules_once_for_each_load_of_the_driver(settings, write):
    recorder = Recorder(settings)
    for version in ("", "", "NVRM 550.1", "NVRM 550.1", "", "NVRM 550.1"):
        write(VERSION, version)
        recorder.check()
    recorder.refresh()
    recorder.check()
    assert recorder.updates == [False, True, False, True, False]


def test_a_failure_is_retried_ever_more_rarely_and_logged_once(settings, monkeypatch):
    recorder, seconds = Recorder(settings), []
    recorder.error = OSError("no")
    with capture_logs() as log:
        for now in range(100):
            monkeypatch.setattr(watcher.time, "monotonic", lambda now=now: now)
            seconds += [now] if recorder.check() else []
    assert seconds == [0, 1, 3, 7, 15, 31, 61, 91]
    assert len(log) == 1


@pytest.mark.parametrize("function", ["load_node", "fingerprint"])
def test_a_bug_is_shown_as_ours(settings, monkeypatch, function):
    monkeypatch.setattr(watcher, "load_settings", lambda _: settings)
    monkeypatch.setattr(watcher, function, lambda *_, **__: {}["x"])
    node_watcher = watcher.NodeWatcher(watcher.WatchOptions(), lambda: None)
    with capture_logs():
        node_watcher.check()
    assert node_watcher.observation.refusal.code == "internal.bug"
    problem = node_watcher.observation.problem
    assert problem.startswith("internal error at ") and "KeyError: 'x'. Please report" in problem
