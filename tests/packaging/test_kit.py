"""The kit, on a machine that has Python and a simulated driver in /usr/local/nvidia, and no runtime or network."""

import json
import shutil

import pytest

from tests.harness import REPOSITORY
from tests.harness.prerequisites import lacking

KIT = REPOSITORY / "dist/gpu-runtime-kit"
CANNOT_COMPILE = "cuModuleLoadDataEx returned CUDA_ERROR_NOT_SUPPORTED (801)"


def selftest(machine, *prefix):
    """The causes of the steps that did not pass, by step."""
    result = machine.run(
        *prefix, "python3", "/opt/kit/gpu-runtime-ctl", "selftest", "--report", "/tmp/report"
    )
    assert result.returncode == 1 and result.stdout.endswith("The kernel did not run.\n"), result
    steps = json.loads(machine.sh("cat /tmp/report; rm /tmp/report"))["steps"]
    return {step["step"]: step["cause"] for step in steps if step["status"] != "ok"}


@pytest.mark.node("rtx3050", layout="cos")
def test_the_kit_needs_only_python_and_reports_what_libcuda_could_not_do(boot, node):
    if not KIT.exists():
        lacking("there is no kit in dist/: run `make kit`")
    assert sum(path.stat().st_size for path in KIT.rglob("*")) < 50 << 20
    assert not list(KIT.rglob("*.so"))

    with boot() as machine:
        shutil.copytree(KIT, machine.path("/opt/kit"))
        shutil.copytree(node.root / "var/lib/nvidia", machine.path("/usr/local/nvidia"), symlinks=True)
        machine.write("/etc/gpu-runtime/config.yaml", f"host-root: {node.root}\ndev-root: {node.root}\n")
        machine.sh("rm /usr/sbin/runc /usr/bin/runc /usr/lib/*/libseccomp.so* -f; ! command -v runc crun cc")

        as_root = selftest(machine)
        without_namespaces = selftest(machine, "setpriv", "--bounding-set=-sys_admin")

    assert list(as_root.values()) == [CANNOT_COMPILE] * 10
    assert without_namespaces["host.kernel"] == CANNOT_COMPILE
    assert "/opt/kit/bin/runc cannot start even a container with no GPU" in without_namespaces["runtime"]
