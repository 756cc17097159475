"""Who is told to mend what, when a child that works in the image or the container fails."""

import os

import pytest

from gpu_runtime.base.failure import as_refusal
from gpu_runtime.container import live
from gpu_runtime.container.linker import sandbox
from gpu_runtime.container.linker.ldconfig import Ldconfig
from gpu_runtime.plan.model import DriverDirectory

BUG = KeyError("ours")
BAD_IMAGE = NotADirectoryError(20, "Not a directory", "/etc")


def raising(error):
    def work(*_):
        raise error

    return work


def refusal_of(action):
    with pytest.raises(Exception) as caught:
        action()
    return as_refusal(caught.value)


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [(BUG, "internal.bug", "KeyError('ours')"), (BAD_IMAGE, "apply.mount", "/etc")],
)
def test_a_failure_in_the_container(tmp_path, error, code, words):
    refusal = refusal_of(lambda: live.inside(os.getpid(), str(tmp_path), raising(error)))

    assert refusal.code == code
    assert words in refusal.cause


@pytest.mark.parametrize(("error", "code"), [(BUG, "internal.bug"), (BAD_IMAGE, "apply.ldconfig-failed")])
def test_a_failure_in_ldconfigs_sandbox(tmp_path, monkeypatch, error, code):
    monkeypatch.setattr(sandbox, "leave_the_host", raising(error))
    scratch = DriverDirectory("/scratch", (), ())

    with Ldconfig(early=False) as ldconfig:
        assert refusal_of(lambda: ldconfig.run("ldconfig", str(tmp_path), scratch, {}, [], 60)).code == code
