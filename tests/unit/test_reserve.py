"""The steps by which two starts that want one GPU come to agree, with the rival's moves made at chosen moments."""

import os
import subprocess

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.node import holds
from gpu_runtime.request.ids import any_of
from gpu_runtime.request.model import Request
from gpu_runtime.start import reserve
from tests.unit.plan.nodes import NODE, WHOLE

SMALL, LARGE = WHOLE._replace(memory=2**33), WHOLE._replace(index=1, uuid="GPU-bb", memory=2**36)
write_hold = holds.write_hold


@pytest.fixture
def take(tmp_path):
    """Asks for `any` on a node with these GPUs, and gives the UUID that was chosen."""
    holds.prepare_directory(holds.draft_hold(str(tmp_path), ()))
    (tmp_path / holds.ADOPTED[1:]).touch()
    settings = Settings(host_root=str(tmp_path), state_dir=str(tmp_path / "state"))
    request = Request("the test", (any_of(1),), frozenset())

    def take(*gpus):
        [chosen] = reserve.reserve_any(request, NODE._replace(gpus=gpus), settings, holds.Holder("ours"))
        return chosen.uuid

    return take


@pytest.fixture
def rival(tmp_path, monkeypatch):
    """`rival(gpu)` writes another start's hold, and gives its path."""
    monkeypatch.setattr(reserve, "load_links", lambda *_: {})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield lambda gpu: write_hold(
            holds.draft_hold(str(tmp_path), [gpu.uuid]), holds.STARTING, process.pid, "rival"
        )


def test_a_start_steps_back_from_a_gpu_that_was_taken_as_it_chose(tmp_path, take, rival, monkeypatch):
    def write_after_the_rival(*arguments):
        monkeypatch.setattr(holds, "write_hold", write_hold)
        rival(SMALL)
        return write_hold(*arguments)

    monkeypatch.setattr(holds, "write_hold", write_after_the_rival)

    assert take(SMALL, LARGE) == LARGE.uuid
    found = sorted((hold.container, *hold.uuids) for hold in holds.read_holds(str(tmp_path)))
    assert found == [("ours", LARGE.uuid), ("rival", SMALL.uuid)]


@pytest.mark.parametrize(
    ("count", "match", "cure"),
    [
        (3, "", "Ask for at most 2."),
        (1, "arch>=80", "Ask for what this node has."),
        (1, "name=A100", "A name must match whole, so write a part of one like name=*A100*."),
        (1, "profile=1g.10gb", "Ask for a profile that this node has: `any` makes no MIG devices."),
        (2, "", "Ask for at most 1, or have the operator put GPUs back in service."),
    ],
)
def test_a_request_that_waiting_cannot_satisfy_is_told_what_would(tmp_path, count, match, cure):
    request = Request("the test", (any_of(count),), frozenset(), match=match)
    node = NODE._replace(gpus=(SMALL, LARGE._replace(drain="for repair")))
    settings = Settings(host_root=str(tmp_path), state_dir=str(tmp_path / "state"))

    with pytest.raises(Refusal) as refusal:
        reserve.reserve_any(request, node, settings, holds.Holder("ours", takes_hold=False))

    assert refusal.value.cure.endswith(cure)


def test_a_hold_that_is_about_to_be_taken_back_refuses_nobody(take, rival, monkeypatch):
    path = rival(SMALL)
    monkeypatch.setattr(reserve.time, "sleep", lambda _: os.unlink(path))
    assert take(SMALL) == SMALL.uuid


def test_a_hold_that_stays_does(take, rival):
    rival(SMALL)
    with pytest.raises(Refusal, match="held by container 'rival'") as refusal:
        take(SMALL)
    assert refusal.value.code == "devices.none-free"
