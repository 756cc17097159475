"""The .rpm's life, under Debian's rpm in the Debian 12 root with dpkg's tools taken away.

No package there is in rpm's database, so an empty one provides what ours requires.
"""

import json
import re
import shutil
import subprocess

import pytest

from gpu_runtime import __version__
from tests.harness import REPOSITORY
from tests.harness.prerequisites import lacking
from tests.harness.probe import PERMITTED

GPU_0 = {"NVIDIA_VISIBLE_DEVICES": "0"}
CONFIG = "/etc/gpu-runtime/config.yaml"
DOCKER = "/etc/docker/daemon.json"
DOCKER_BEFORE = '{"log-driver":   "local"}\n'
UNIT = "gpu-runtime.service"
PRIVATE = "/usr/lib/gpu-runtime"
RPM = "rpm --dbpath /var/lib/rpm"

_STAND_IN = """Name: {name}
Version: {version}
Release: 1
Summary: Stands in for the system's
License: none
BuildArch: noarch
Provides: coreutils, findutils, grep, sed, /bin/sh
%description
%install
mkdir -p %{{buildroot}}/usr/bin
{commands}
%files
%defattr(755, root, root)
{programs}
"""


@pytest.fixture(scope="module")
def rpm(session_dir):
    built = list(REPOSITORY.glob("dist/gpu-runtime-*.rpm"))
    if not built:
        lacking("there is no .rpm in dist/: run packaging/build-rpm")
    return shutil.copy(built[0], session_dir)


@pytest.fixture(scope="module")
def next_rpm(deb, session_dir):
    """A later release, in which a directory of modules is gone. It is made of the .deb's tree."""
    source, tree = session_dir / "next-source", session_dir / "next-tree"
    for name in ("packaging", "scripts"):
        shutil.copytree(REPOSITORY / name, source / name)
    subprocess.run(["dpkg-deb", "--extract", deb, tree], check=True)
    shutil.rmtree(tree / "usr/lib/gpu-runtime/markdown_it/cli")
    init = tree / "usr/lib/gpu-runtime/gpu_runtime/__init__.py"
    init.write_text(re.sub("(?m)^__version__ = .*", '__version__ = "999.0"', init.read_text()))
    (source / "src/gpu_runtime").mkdir(parents=True)
    shutil.copy(init, source / "src/gpu_runtime")
    subprocess.run([source / "packaging/build-rpm", tree], check=True)
    return source / "dist/gpu-runtime-999.0-1.noarch.rpm"


@pytest.fixture(scope="module")
def stand_in(session_dir):
    def stand_in(name, version, programs=()):
        top = session_dir / "stand-ins"
        top.mkdir(exist_ok=True)
        commands = "\n".join(f"echo 'echo theirs {version}' >%{{buildroot}}{path}" for path in programs)
        spec = _STAND_IN.format(name=name, version=version, commands=commands, programs="\n".join(programs))
        (top / "spec").write_text(spec)
        defines = ["--define", f"_topdir {top}", "--define", f"_dbpath {top}/database"]
        subprocess.run(["rpmbuild", "--quiet", "-bb", *defines, top / "spec"], check=True)
        return top / f"RPMS/noarch/{name}-{version}-1.noarch.rpm"

    return stand_in


@pytest.fixture
def machine(boot, rpm):
    with boot(systemd=True) as machine:
        if not machine.exists("/usr/bin/rpm"):
            lacking("the Debian root has no rpm: run packaging/fetch-test-root")
        # RHEL's sh is bash.
        machine.sh("rm /usr/bin/dpkg* /usr/bin/deb-systemd-*; ln -sf bash /usr/bin/sh")
        yield machine


def transact(machine, arguments, *, warnings=()):
    """rpm succeeds although a scriptlet has failed, so its words are checked too."""
    said = machine.sh(f"{RPM} {arguments}")
    assert not re.search("not found|failed|Traceback", said), said
    unexpected = [line for line in said.splitlines() if not any(words in line for words in warnings)]
    assert "warning" not in "\n".join(unexpected), said
    assert all(words in said for words in warnings), said


def test_it_installs_grants_a_gpu_upgrades_and_is_erased(machine, rpm, next_rpm, stand_in, node, start):
    machine.write(DOCKER, DOCKER_BEFORE)
    transact(machine, f"--install {stand_in('python3', '3.11.2')} {rpm}")
    assert __version__ in machine.sh("gpu-runtime-ctl --version")
    assert json.loads(machine.sh("gpu-runtime-ctl config --json"))["settings"]["keep-driver"]["value"] is True
    machine.sh(f"{RPM} --verify gpu-runtime; systemctl is-enabled {UNIT}; systemctl is-active {UNIT}")

    machine.use_node(node)
    machine.sh(f"gpu-runtime-ctl install --engine docker --set-as-default; systemctl disable --now {UNIT}")
    before = {path: machine.path(path).read_text() for path in (DOCKER, CONFIG)}
    running = start(env=GPU_0)
    assert running.open_device(node.gpus[0]) in PERMITTED

    transact(machine, f"--upgrade {next_rpm}")
    assert "999.0" in machine.sh("gpu-runtime-ctl --version")
    assert not machine.exists(f"{PRIVATE}/markdown_it/cli")
    assert machine.exists(f"{PRIVATE}/gpu_runtime/__pycache__")
    assert {path: machine.path(path).read_text() for path in before} == before
    assert machine.run("systemctl", "is-enabled", UNIT).stdout == "disabled\n"
    assert machine.run("systemctl", "is-active", UNIT).stdout == "inactive\n"
    assert node.gpus[0].uuid in start(env=GPU_0).sh("nvidia-smi -L")

    machine.sh(f"systemctl enable --now {UNIT} || ! journalctl -u {UNIT}")
    machine.sh("cp /usr/bin/sleep /tmp/dockerd; /tmp/dockerd 1d >/dev/null 2>&1 &")
    what_stays = ("may still call these", "only once another CDI spec", "since a running container uses it")
    transact(machine, "--erase gpu-runtime", warnings=what_stays)
    assert machine.path(DOCKER).read_text() == DOCKER_BEFORE
    assert machine.path(CONFIG).read_text() == before[CONFIG]
    assert not machine.exists(PRIVATE)
    assert machine.sh(f"find /etc/systemd /usr/lib/systemd -name {UNIT}") == ""
    assert machine.run("systemctl", "is-active", UNIT).returncode != 0
    assert running.exec("true").returncode == 0
    assert running.open_device(node.gpus[0]) in PERMITTED


def test_where_python3_is_too_old_it_needs_a_newer_one_and_follows_it(machine, rpm, stand_in, node, start):
    """As on RHEL 9. Here python3 fails whatever it is asked, and the newer ones are Debian's 3.11."""
    machine.sh("ln -sf false /usr/bin/python3")
    transact(machine, f"--install {stand_in('python3', '3.9.21')}")
    assert "python3.11" in machine.run(*RPM.split(), "--install", rpm).stderr
    assert not machine.exists(PRIVATE)

    transact(machine, f"--install {stand_in('python3.11', '3.11.2')} {rpm}")
    machine.use_node(node)
    assert node.gpus[0].uuid in start(env=GPU_0).sh("nvidia-smi -L")

    machine.sh("mv /usr/bin/python3.11 /usr/bin/python3.12")
    transact(machine, f"--install {stand_in('python3.12', '3.12.1')}")
    transact(machine, "--erase python3.11")
    assert node.gpus[0].uuid in start(env=GPU_0).sh("nvidia-smi -L")


def test_an_erasure_that_cannot_undo_an_engines_file_leaves_the_package(machine, rpm, stand_in):
    transact(machine, f"--install {stand_in('python3', '3.11.2')} {rpm}")
    machine.sh(f"gpu-runtime-ctl install --engine docker; echo '{{' >>{DOCKER}")

    result = machine.run(*RPM.split(), "--erase", "gpu-runtime")

    assert result.returncode != 0
    assert "the package stays installed" in result.stderr
    machine.sh(f"{RPM} --verify gpu-runtime; test -x /usr/bin/gpu-runtime; systemctl is-active {UNIT}")


def test_nvidias_names_stay_ours_when_their_package_is_upgraded_and_erased(machine, rpm, stand_in):
    toolkit = "nvidia-container-toolkit-base"
    programs = ["/usr/bin/nvidia-container-runtime", "/usr/bin/nvidia-ctk"]
    transact(
        machine, f"--install {stand_in('python3', '3.11.2')} {stand_in(toolkit, '1.17', programs)} {rpm}"
    )
    assert machine.sh("sh /usr/bin/nvidia-ctk") == "theirs 1.17\n"
    machine.sh("gpu-runtime-ctl install --replace-nvidia")

    for change in f"--upgrade {stand_in(toolkit, '1.20', programs)}", f"--erase {toolkit}":
        transact(machine, change)
        for program in programs:
            assert "gpu-runtime" in machine.sh(f"{program} --version")
