"""GPU_RUNTIME_DEBUG=1, and the fields of a refusal that programs read."""

import json
import os
import subprocess
import sys

import pytest

PROGRAMS = {"wrapper": ["--dry-run", "--bundle", "{bundle}"], "hook": ["prestart"]}


def run(module, bundle, **env):
    """Runs the wrapper or the hook on a bundle that is refused before any GPU is looked for."""
    config = bundle / "config.yaml"
    config.write_text(f"version: 1\nstate-dir: {bundle}/state\nlog-file: {bundle}/log\n")
    arguments = [argument.format(bundle=bundle) for argument in PROGRAMS[module]]
    command = [sys.executable, "-c", f"from gpu_runtime.cli.{module} import main; main()", *arguments]
    env = os.environ | {"GPU_RUNTIME_CONFIG": str(config), "GPU_RUNTIME_DEBUG": ""} | env
    state = json.dumps({"pid": os.getpid(), "bundle": str(bundle)})
    return subprocess.run(command, env=env, input=state, capture_output=True, text=True)


@pytest.mark.parametrize("module", PROGRAMS)
def test_debug_adds_the_traceback_and_its_cause_to_the_one_line(module, tmp_path):
    plain, debugged = run(module, tmp_path), run(module, tmp_path, GPU_RUNTIME_DEBUG="1")
    assert plain.returncode == debugged.returncode == 1
    assert len(plain.stderr.splitlines()) == 1
    assert "Traceback" in debugged.stderr
    assert "FileNotFoundError" in debugged.stderr
    assert debugged.stderr.endswith(plain.stderr)


def test_a_containers_own_environment_cannot_turn_it_on_and_the_log_has_the_code(tmp_path):
    env = ["GPU_RUNTIME_DEBUG=1", "NVIDIA_VISIBLE_DEVICES=banana"]
    (tmp_path / "config.json").write_text(json.dumps({"process": {"env": env}}))
    assert len(run("hook", tmp_path).stderr.splitlines()) == 1
    entry = json.loads((tmp_path / "log").read_text())
    assert (entry["event"], entry["code"], entry["step"]) == ("refusal", "request.bad-id", "request")
