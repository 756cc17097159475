"""doctor on `docker run --gpus`: which way each release of Docker serves it, and which settings refuse it."""

import json

import pytest

from gpu_runtime.config.settings import Settings
from gpu_runtime.diagnostics.doctor.engine_api import Runtimes
from gpu_runtime.diagnostics.doctor.engines import check_allocation, check_engines
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.diagnostics.doctor.running_engines import RunningEngine
from gpu_runtime.install.launchers import FIRST_BYTES

HOOK, CDI_HOOK = "nvidia-container-runtime-hook", "nvidia-cdi-hook"
SPEC = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": "0", "containerEdits": {"env": ["A=1"]}}],
}


@pytest.fixture
def findings_of(tmp_path, monkeypatch):
    def examine(release, program, has_spec, **settings):
        monkeypatch.setenv("PATH", str(tmp_path))
        (tmp_path / program).write_bytes(FIRST_BYTES)
        (tmp_path / program).chmod(0o755)
        if has_spec:
            (tmp_path / "nvidia.json").write_text(json.dumps(SPEC))
        runtimes = Runtimes({"nvidia": "/bin/gpu-runtime"}, "nvidia", True, release)
        docker = RunningEngine("docker", None, "/daemon.json", written=runtimes, loaded=runtimes)
        host = Host("", None, None, Settings(cdi_spec_dirs=(str(tmp_path),), **settings), _engines=[docker])
        return {finding.id: finding for finding in (*check_engines(host), *check_allocation(host))}

    return examine


@pytest.mark.parametrize(
    ("release", "program", "has_spec", "expected"),
    [
        ((29, 2), CDI_HOOK, True, {"docker.gpus-cdi": "ok"}),
        ((30, 0), CDI_HOOK, False, {"docker.gpus-no-spec": "failure"}),
        ((29, 1), CDI_HOOK, True, {"docker.gpus-no-hook": "failure"}),
        ((29, 2), HOOK, True, {}),
    ],
)
def test_docker_29_2_needs_no_hook_where_cdi_serves_the_flag(
    findings_of, release, program, has_spec, expected
):
    findings = findings_of(release, program, has_spec)
    assert "docker.not-restarted" not in findings
    assert {name: finding.status for name, finding in findings.items() if ".gpus-" in name} == expected


def test_the_advice_against_greedy_images_keeps_the_flag_working(findings_of):
    cure = findings_of((28, 0), HOOK, False)["allocation.images"].cure
    assert "requests.accept-engine-requests to true" in cure


@pytest.mark.parametrize(
    ("program", "is_accepted", "expected"),
    [
        (HOOK, False, "allocation.gpus-refused"),
        (HOOK, True, "allocation.ok"),
        (CDI_HOOK, False, "allocation.ok"),
    ],
)
def test_settings_that_refuse_the_flag_are_pointed_out(findings_of, program, is_accepted, expected):
    settings = {"accept_env_when_unprivileged": False, "accept_engine_requests": is_accepted}
    assert expected in findings_of((29, 2), program, True, **settings)
