"""Many starts that need NVML at the same moment."""

import contextlib
import subprocess

import pytest

from gpu_runtime.base import limits
from gpu_runtime.linux.files import link_target, list_names
from tests.harness import PATIENCE_SECONDS, leaks
from tests.harness.specs import asking_for
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.private, pytest.mark.node("h100-mig")]


@pytest.fixture
def begin(node, fake_runc_launcher, make_bundle):
    """Begins a start. NVML is given so long that only the test ends a hang."""
    fake_runc_launcher.configure({"nvml-timeout": 3600})
    with contextlib.ExitStack() as stack:

        def begin(devices):
            bundle = make_bundle(env=asking_for(devices))
            command = [fake_runc_launcher.path, "create", "--bundle", bundle.path, bundle.id]
            start = stack.enter_context(subprocess.Popen(command, env={}, stdout=subprocess.DEVNULL))
            stack.callback(start.kill)
            return start

        yield begin


def has_open(start, name):
    fds = f"/proc/{start.pid}/fd"
    return any((link_target(f"{fds}/{fd}") or "").endswith(name) for fd in list_names(fds))


def statuses(starts):
    return [start.wait(PATIENCE_SECONDS) for start in starts]


def test_a_cancelled_start_hands_the_query_to_one_waiter(node, begin):
    node.set_fault(None, "hang")
    first = begin("0")
    wait_for(node.nvml_init_count)
    waiters = [begin("0") for _ in range(4)]
    wait_for(lambda: all(has_open(start, "gpus.lock") for start in waiters))

    first.terminate()
    wait_for(lambda: node.nvml_init_count() > 1)
    node.set_fault(None, None)

    assert statuses(waiters) == [0] * 4
    assert node.nvml_init_count() == 2


@pytest.mark.exhaustive
def test_only_so_many_ask_at_once_and_the_rest_follow(node, begin):
    assert statuses([begin("0")]) == [0]
    node.set_fault(None, "hang")
    asking = [begin("1:0") for _ in range(limits.NVML_CHILDREN)]
    wait_for(lambda: node.nvml_init_count() == 1 + len(asking))

    last = begin("1:0")
    wait_for(lambda: has_open(last, "nvml-0.lock"))
    assert statuses([begin("0")]) == [0], "a whole GPU needs no NVML, and so no turn"
    assert sum("nvml.child" in command for command in leaks.processes().values()) == len(asking)

    node.set_fault(None, None)
    assert set(statuses([*asking, last])) == {0}
