"""doctor tells NVML's refusals apart by their codes, whatever their words."""

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.diagnostics.doctor import Check, examine, gpus
from gpu_runtime.diagnostics.doctor.host import read_host
from gpu_runtime.node.model import Driver


@pytest.mark.parametrize(
    ("code", "as_root", "expected"),
    [
        ("node.nvml-no-permission", False, "nvml.no-permission"),
        ("node.nvml-no-permission", True, "nvml.failed"),
        ("node.nvml-failed", False, "nvml.failed"),
        ("node.nvml-hung", True, "nvml.hung"),
        ("internal.bug", True, "nvml.error"),
    ],
)
def test_the_code_picks_the_finding(monkeypatch, tmp_path, code, as_root, expected):
    def refuse(settings, driver):
        raise Refusal("Insufficient Permissions", cure="Try again.", code=code)

    (tmp_path / "config.yaml").write_text(f"host-root: {tmp_path}\n")
    host = read_host(str(tmp_path / "config.yaml"))
    host.driver = Driver("550.163.01", (), ())
    monkeypatch.setattr(gpus, "describe_all", refuse)
    monkeypatch.setattr(gpus.identity, "is_real_root", lambda: as_root)

    [(_, finding)] = examine(host, [Check("nvml", gpus.check_nvml)])

    assert finding.id == expected
