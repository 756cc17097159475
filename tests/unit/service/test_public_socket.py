"""The socket at which the service answers every user, and what a caller makes of each answer."""

import json
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpu_runtime.base import limits
from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.ps import ask
from gpu_runtime.service.public_socket import PublicSocket, fetch_answer, socket_path
from tests.harness import PATIENCE_SECONDS


@pytest.fixture
def root(tmp_path):
    return str(tmp_path / ("longer-than-an-address" * 6))


@pytest.fixture
def listen(root):
    sockets = []

    def listen(answer):
        sockets.append(PublicSocket(answer))
        sockets[-1].keep(socket_path(root))
        return sockets[-1]

    yield listen
    for one in sockets:
        one.close()


def fetch(root):
    return fetch_answer(root, PATIENCE_SECONDS)


def test_a_second_service_stands_by_and_a_removed_socket_returns(root, listen):
    path = socket_path(root)
    first, second = listen(lambda uid: b"first %d" % uid), listen(lambda _: b"second")
    assert fetch(root) == b"first %d" % os.geteuid()

    first.close()
    assert not Path(path).exists()
    for _ in range(2):
        second.keep(path)
        assert fetch(root) == b"second"
        os.unlink(path)


def test_callers_beyond_a_users_share_are_turned_away_until_others_have_gone(root, listen):
    arrivals, release = queue.Queue(), threading.Event()
    listen(lambda _: arrivals.put(1) or (release.wait(PATIENCE_SECONDS) and b"answer"))

    with ThreadPoolExecutor(limits.PS_CALLERS_OF_A_USER) as pool:
        waiting = [pool.submit(fetch, root) for _ in range(limits.PS_CALLERS_OF_A_USER)]
        for _ in waiting:
            arrivals.get(timeout=PATIENCE_SECONDS)
        assert fetch(root) == b""
        release.set()
        assert {caller.result() for caller in waiting} == {b"answer"}
    assert fetch(root) == b"answer"


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"", "has too many callers"),
        (b'{"version": 1, "rep', "broke off"),
        (b"[]", "another release"),
        (json.dumps({"version": 2, "report": {}}).encode(), "another release"),
        (json.dumps({"version": 1, "problem": "knows of no GPU yet"}).encode(), "knows of no GPU yet"),
    ],
)
def test_a_caller_says_why_it_goes_without_the_service(root, listen, answer, words):
    listen(lambda _: answer)
    warnings = []
    assert ask.ask_service(Settings(host_root=root), warnings) is None
    assert [words in warning for warning in warnings] == [True]


def test_a_caller_does_not_wait_for_ever(root, listen, monkeypatch):
    monkeypatch.setattr(ask, "_PATIENCE_SECONDS", 0.01)
    release, warnings = threading.Event(), []
    listen(lambda _: release.wait(PATIENCE_SECONDS) and b"")
    assert ask.ask_service(Settings(host_root=root), warnings) is None
    release.set()
    assert "gave no answer" in warnings[0]
