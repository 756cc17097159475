"""Whose driver files are used: in a system container that the host lends them to, and on the host itself."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness import kernel
from tests.harness.caller import Caller, expose_tools
from tests.harness.launchers import CTL
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.private, pytest.mark.node("rtx3050"), pytest.mark.usefixtures("in_sandbox")]
SHIFT, NOBODY = 100000, 65534
EXPLAIN = (
    CTL,
    "explain",
    "--env",
    "NVIDIA_VISIBLE_DEVICES=0",
    "--env",
    "NVIDIA_DRIVER_CAPABILITIES=compute,utility",
)


def environment(node):
    return {"PATH": "/usr/bin:/bin", "GPU_RUNTIME_CONFIG": str(node.config)}


@pytest.fixture
def explain_inside(node):
    """Explains a start as root of a container like LXD's, which owns all but the driver's libraries and nvidia-smi."""
    root = node.driver_root
    lent = {*root.glob(f"usr/lib/*/*.so.{node.driver_version}"), root / "usr/bin/nvidia-smi"}
    for path in {node.root, *node.root.rglob("*")} - lent:
        os.lchown(path, SHIFT, SHIFT)

    def with_tools():
        kernel.unshare(kernel.CLONE_NEWNS)
        kernel.set_propagation(kernel.MS_SLAVE)
        expose_tools()

    with subprocess.Popen(["unshare", "--user", "cat"], stdin=subprocess.PIPE) as holder:
        wait_for(lambda: not os.path.samefile(f"/proc/{holder.pid}/ns/user", "/proc/self/ns/user"))
        for kind in ("uid", "gid"):
            with open(f"/proc/{holder.pid}/{kind}_map", "w") as file:
                file.write(f"0 {SHIFT} 65536")
        enter = ("nsenter", "--user", "--target", holder.pid)
        yield lambda: Caller().run(*enter, *EXPLAIN, env=environment(node), preexec_fn=with_tools)


def test_files_of_the_hosts_root_count_as_roots(node, explain_inside):
    result = explain_inside()

    assert result.returncode == 0, result.stdout + result.stderr
    assert f"libcuda.so.{node.driver_version}" in result.stdout and "/usr/bin/nvidia-smi" in result.stdout
    assert "passed over" not in result.stdout


def test_files_of_the_containers_own_nobody_do_not(node, explain_inside):
    program = node.driver_root / "usr/bin/nvidia-smi"
    os.chown(program, SHIFT + NOBODY, -1)

    assert f"root does not own them: {program} (uid {NOBODY})" in explain_inside().stdout


def test_a_file_that_is_passed_over_is_named_until_root_owns_it(node):
    def explain():
        return Caller().run(*EXPLAIN, env=environment(node)).stdout

    program = node.driver_root / "usr/bin/nvidia-smi"
    os.chown(program, NOBODY, -1)
    for _ in ("cold", "warm"):
        assert f"{program} (uid {NOBODY})" in explain()
    report = json.dumps(json.loads(Caller().run(CTL, "doctor", "--json", env=environment(node)).stdout))
    assert "libraries.passed-over" in report

    os.chown(program, 0, -1)
    assert "passed over" not in explain()


def test_the_refusal_names_core_libraries_of_another_user(node):
    for stem in ("libcuda", "libnvidia-ml"):
        for path in node.driver_root.glob(f"usr/lib*/**/{stem}.so.{node.driver_version}"):
            os.chown(path, 1000, -1)

    refusal = Caller().run(CTL, "list", env=environment(node)).stderr

    assert f"libcuda.so.{node.driver_version} (uid 1000)" in refusal and "chown" in refusal


# Takes the directory for the root, as a system container does its own.
DOCKERS_FILE = """
import os, sys
from gpu_runtime.install.engines import ENGINES
os.chroot(sys.argv[1])
print(ENGINES["docker"].default_path())
"""


@pytest.mark.parametrize(
    ("owner", "file"), [(0, "/etc/docker"), (NOBODY, "/xdg/docker")], ids=["system", "rootless"]
)
def test_root_of_a_user_namespace_edits_the_systems_engine_if_it_owns_the_system(workdir, owner, file):
    (workdir / "proc").mkdir()
    os.chown(workdir, owner, -1)
    script = f'mount --rbind /proc {workdir}/proc; exec "$@"'
    inside = ("unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh")

    result = Caller().run(
        *inside,
        sys.executable,
        "-c",
        DOCKERS_FILE,
        workdir,
        env={"PATH": "/usr/bin:/bin", "XDG_CONFIG_HOME": "/xdg"},
    )

    assert result.stdout == f"{file}/daemon.json\n", result.stderr
