"""The NVML client with its real child: who is blamed for each way of failing."""

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.failure import as_refusal
from gpu_runtime.node.model import Gpu, ProcfsGpu
from gpu_runtime.node.nvml import client
from gpu_runtime.node.nvml.client import Failure
from gpu_runtime.node.nvml.gpus import describe_all, match_with_procfs


def named(*uuids):
    return [Gpu(0, 0, uuid, "", "") for uuid in uuids]


def refusal_of(settings, driver):
    with pytest.raises(Refusal) as raised:
        describe_all(settings, driver)
    return raised.value


def test_a_gpu_that_fails_or_crashes_nvml_costs_only_its_own_answer(nvml, settings, driver):
    nvml("a", "error15", "SIGSEGV", "b")
    report = describe_all(settings, driver)
    assert report.cuda_version == "12.4"
    assert [gpu.fault for gpu in report.gpus] == ["", "error 15", "NVML crashed (SIGSEGV)", ""]
    assert [(gpu.index, gpu.minor) for gpu in report.gpus] == [(n, n) for n in range(4)]


def test_a_gpu_that_makes_nvml_exit_is_not_taken_for_a_broken_installation(nvml, settings, driver):
    nvml("exit", "a")
    assert [gpu.fault for gpu in describe_all(settings, driver).gpus] == ["NVML crashed (exit status 1)", ""]


def test_failures_have_fields(nvml):
    nvml("error15", "SIGABRT")
    answers = client.ask("describe", ["libc.so.6"], named("error15", "SIGABRT"), 60, 2)
    assert [(failure.kind, failure.number) for failure in answers.by_gpu.values()] == [
        (client.ERROR, 15),
        (client.CRASH, None),
    ]


def test_a_new_child_compares_with_the_gpus_that_had_answered(nvml):
    nvml()
    answers = client.ask_about_each("topology", ["libc.so.6"], named("a", "SIGSEGV", "b"), 60)
    assert {uuid: answer["ancestors"] for uuid, answer in answers.items()} == {"a": {}, "b": {"a": 10}}


@pytest.mark.parametrize(
    ("behaviour", "code", "words"),
    [
        ({"at_start": "error4"}, "node.nvml-no-permission", "did not start"),
        ({"at_start": "error9"}, "node.nvml-failed", "error 9"),
        ({"at_start": "SIGBUS"}, "node.nvml-failed", "NVML crashed (SIGBUS)"),
        ({"at_start": "bug"}, "internal.bug", "KeyError: 'x'"),
        ({"also": "import no_such_module"}, "internal.broken-installation", "no_such_module"),
        ({"also": "del NVML_ERROR_NOT_SUPPORTED"}, "internal.broken-installation", "Python bindings"),
        ({"also": "raise SystemExit(1)"}, "internal.broken-installation", "could not run"),
    ],
)
def test_a_child_that_does_not_start_is_refused_with_a_code(nvml, settings, driver, behaviour, code, words):
    nvml("a", **behaviour)
    refusal = refusal_of(settings, driver)
    assert refusal.code == code and words in refusal.cause
    assert ("dmesg" in refusal.cure) == (refusal.step == "node")


def test_a_child_that_is_killed_blames_no_gpu(nvml, settings, driver):
    nvml("a", "SIGKILL")
    refusal = refusal_of(settings, driver)
    assert (refusal.code, refusal.cause) == ("node.nvml-killed", "the NVML child was killed by SIGKILL")


@pytest.mark.parametrize("debug", ["", "1"])
def test_our_bug_blames_no_gpu_and_has_a_traceback(nvml, settings, driver, monkeypatch, capsys, debug):
    monkeypatch.setenv("GPU_RUNTIME_DEBUG", debug)
    nvml("a", "bug")
    assert as_refusal(refusal_of(settings, driver)).code == "internal.bug"
    assert ("in _describe" in capsys.readouterr().err) == bool(debug)


@pytest.mark.parametrize(
    ("answers", "with_nodes", "expected"),
    [
        ("0 1 2", "012", [None, None, None]),
        ("0 failed 2", "012", [None, 1, None]),
        ("failed failed 2", "012", [0, 1, None]),
        ("0 2", "012", [None, 1, None]),  # NVML has dropped one
        ("0 2", "02", [None, None]),  # a container was not granted it
        ("0 failed", "02", [None, 2]),
    ],
)
def test_each_failure_is_paired_with_its_gpu_in_procfs(tmp_path, write, answers, with_nodes, expected):
    listed = [ProcfsGpu(f"0000:0{minor}:00.0", "", None, minor, False) for minor in range(3)]
    for minor in with_nodes:
        write(f"dev/nvidia{minor}", "")
    given = [
        Failure("") if word == "failed" else {"bus_id": f"0000:0{word}:00.0"} for word in answers.split()
    ]
    assert [known and known.minor for _, known in match_with_procfs(given, listed, str(tmp_path))] == expected
