"""The Event recorder: what reaches the API server, and what a failure of that costs."""

import pytest

from gpu_runtime.kubernetes.common.cluster import Cluster
from gpu_runtime.kubernetes.common.events import LONGEST_MESSAGE, MOST_WAITING, EventRecorder, PodRef
from tests.harness.waiting import wait_for
from tests.services.dra import NODE

POD = PodRef("team-a", "trainer", "1234")


@pytest.fixture
def make_recorder(site, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    def make_recorder(*, start=True):
        recorder = EventRecorder(Cluster(str(site.root / "kubeconfig"), NODE), "tests")
        if start:
            recorder.threads[0].start()
        return recorder

    return make_recorder


def settle(recorder, count):
    wait_for(lambda: recorder.outcomes.total() == count)


def test_a_repeat_is_counted_until_its_event_expires(site, make_recorder):
    recorder = make_recorder()
    for _ in range(3):
        recorder.record("Broken", "It broke.", POD)
    settle(recorder, 3)
    ((path, event),) = site.api.recorded.items()
    assert path.startswith("/api/v1/namespaces/team-a/events/trainer.")
    assert (event["count"], event["type"], event["involvedObject"]["uid"]) == (3, "Warning", "1234")

    site.api.recorded.clear()
    recorder.record("Broken", "It broke.", POD)
    settle(recorder, 4)
    assert [event["count"] for event in site.api.events_of("Broken")] == [1]


def test_an_occurrence_that_two_services_report_is_stored_once(site, make_recorder):
    for recorder in make_recorder(), make_recorder():
        recorder.record("Cut", "It was cut.", POD, occurrence="at noon")
        settle(recorder, 1)
    assert len(site.api.recorded) == 1


def test_an_event_outlasts_an_outage_but_not_a_refusal(site, make_recorder, capsys):
    recorder, site.api.down = make_recorder(), True
    recorder.record("Late", "é\n" * 2000)
    wait_for(lambda: "cannot record an Event" in "".join(capsys.readouterr()))
    site.api.down = False
    (event,) = wait_for(lambda: site.api.events_of("Late"))
    assert len(event["message"].encode()) <= LONGEST_MESSAGE
    assert "\n" not in event["message"]

    site.api.events_forbidden = True
    recorder.record("Forbidden", "No.")
    settle(recorder, 2)
    assert recorder.outcomes == {"written": 1, "dropped": 1}


def test_a_flood_is_dropped_and_holds_up_no_caller(make_recorder):
    recorder = make_recorder(start=False)
    for number in range(MOST_WAITING + 5):
        recorder.record("Flood", str(number))
    assert recorder.outcomes["dropped"] == 5
