"""Counting grants and refusals from the log."""

import json
import os

import pytest

from gpu_runtime.service.start_counter import StartCounter

GRANT = json.dumps({"event": "grant", "via": "hook"}) + "\n"


def refusal(code):
    return json.dumps({"event": "refusal", "code": code}) + "\n"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def counter():
    counter = StartCounter()
    yield counter
    counter.close()


@pytest.mark.parametrize("before", [None, GRANT * 3])
def test_it_counts_from_its_start_and_only_whole_records(counter, log, before):
    if before:
        log.write_text(before)
    counter.follow(str(log))
    append(
        log, GRANT + '{"event": "gra\n[]\n\xff\n' + "[" * 5000 + "\n" + refusal("devices.failed") + GRANT[:9]
    )
    counter.follow(str(log))
    assert (+counter.grants, counter.refusals) == ({"hook": 1}, {"devices.failed": 1})
    append(log, GRANT[9:])
    counter.follow(str(log))
    assert counter.grants == {"hook": 2, "wrapper": 0, "cdi": 0, "nvidia-container-cli": 0}


@pytest.mark.parametrize("rotate", ["rename", "truncate"])
def test_no_record_is_lost_or_counted_twice_when_the_log_is_rotated(counter, log, rotate):
    counter.follow(str(log))
    append(log, GRANT * 2)
    counter.follow(str(log))
    if rotate == "rename":
        append(log, GRANT)
        log.rename(log.with_suffix(".1"))
        counter.follow(str(log))
    log.write_text(GRANT)
    counter.follow(str(log))
    assert counter.grants["hook"] == {"rename": 4, "truncate": 3}[rotate]


def test_a_log_full_of_strange_codes_makes_only_so_many_series(counter, log):
    counter.follow(str(log))
    append(log, "".join(map(refusal, [[], *map(str, range(1000))])))
    counter.follow(str(log))
    assert (len(counter.refusals), counter.refusals.total()) == (256, 1001)


def test_a_pipe_is_left_to_its_reader_and_no_log_is_no_error(counter, log):
    os.mkfifo(log)
    with pytest.raises(OSError, match="not a regular file"):
        counter.follow(str(log))
    counter.follow("")
    assert not counter.is_following
