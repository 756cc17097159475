"""The store of holds: a hold counts exactly while its process lives, and nothing else in the directory does."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from gpu_runtime.node import holds


@pytest.fixture
def draft(tmp_path):
    draft = holds.draft_hold(str(tmp_path), ["GPU-a", "MIG-b"])
    holds.prepare_directory(draft)
    return draft


@pytest.fixture
def process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


def held(root):
    return [(hold.uuids, hold.container, hold.pid) for hold in holds.read_holds(str(root))]


def test_a_hold_ends_with_its_process_even_before_that_is_reaped(tmp_path, draft, process):
    path = holds.write_hold(draft, holds.RUNNING, process.pid, "a name")
    assert held(tmp_path) == [(("GPU-a", "MIG-b"), "a name", process.pid)]

    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert held(tmp_path) == []
    assert os.path.exists(path), "reading changes nothing"
    holds.Reader(str(tmp_path), sweep=True).read()
    assert os.listdir(draft.directory) == []


def test_a_later_process_with_the_same_pid_does_not_inherit_a_hold(tmp_path, draft, process):
    path = Path(holds.write_hold(draft, holds.RUNNING, process.pid, "c"))
    kind, pid, started, nonce = path.name.split("-")
    path.rename(path.with_name(f"{kind}-{pid}-{int(started) - 1}-{nonce}"))
    assert held(tmp_path) == []


def test_a_hold_of_an_earlier_boot_is_none(tmp_path, draft, process):
    holds.write_hold(draft, holds.RUNNING, process.pid, "c")
    boot_id = tmp_path / "proc/sys/kernel/random/boot_id"
    boot_id.parent.mkdir(parents=True)
    boot_id.write_text("another\n")
    assert held(tmp_path) == []


def test_a_container_whose_runtime_still_runs_is_listed_once(tmp_path, draft, process):
    holds.write_hold(draft, holds.STARTING, os.getpid(), "c")
    holds.write_hold(draft, holds.RUNNING, process.pid, "c")
    assert [pid for _, _, pid in held(tmp_path)] == [process.pid]


def test_the_hook_writes_the_same_hold_and_takes_the_id_as_text(tmp_path, draft, process):
    state = {"ociVersion": "1.2.0", "id": "$(id)*%s", "status": "creating", "pid": process.pid, "bundle": "/"}
    subprocess.run(
        ["/bin/sh", "-c", holds.hook_script("createRuntime")],
        input=json.dumps(state | {"annotations": {"pid": "1", "id": "other"}}, separators=(",", ":")),
        env=dict(variable.split("=", 1) for variable in draft.hook_env),
        text=True,
        check=True,
    )
    assert held(tmp_path) == [(("GPU-a", "MIG-b"), "$(id)*%s", process.pid)]


def test_a_hook_that_may_write_no_file_does_not_fail_the_start(tmp_path, draft, process):
    subprocess.run(
        ["/bin/sh", "-c", "ulimit -f 0; " + holds.hook_script("createContainer") + "exit 0"],
        input=b'{"id":"c"}',
        env=dict(variable.split("=", 1) for variable in draft.hook_env),
        check=True,
    )
    assert held(tmp_path) == []


def test_a_users_hold_is_its_owners_whatever_it_says(tmp_path, process):
    users = Path(f"{tmp_path}{holds.USERS_DIR}")
    users.mkdir(parents=True)
    forged = holds.Draft(str(users), f"1 {holds.boot_id(str(tmp_path))} 4242 GPU-a web")
    holds.write_hold(forged, holds.RUNNING, process.pid, "c")
    assert [(hold.uid, hold.name) for hold in holds.read_holds(str(tmp_path))] == [(os.geteuid(), "web")]


def test_whatever_else_users_put_in_their_directory_is_passed_over(tmp_path, draft, process):
    real = Path(holds.write_hold(draft, holds.RUNNING, process.pid, "real"))
    users = Path(f"{tmp_path}{holds.USERS_DIR}")
    users.mkdir()
    os.mkfifo(users / f"{real.name}1")
    (users / f"{real.name}2").symlink_to(real)
    (users / f"{real.name}3").mkdir()
    (users / f"{real.name}4").write_bytes(b"\xff " * 100_000)
    (users / f"{real.name}5").write_bytes(real.read_bytes()[:-1])
    for name in ("running", "running-0-0-", "running--1-1", f"running-{'9' * 18}-1-", "running-²-²"):
        (users / name).write_bytes(real.read_bytes())
    (users / "running-0-1-link").symlink_to(real)

    assert [hold.container for hold in holds.Reader(str(tmp_path), sweep=True).read()] == ["real"]
    assert real.exists()
