"""The rendered launchers: shellcheck, and the header that doctor and the .deb's scripts read."""

import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.diagnostics.doctor import launchers as doctor
from gpu_runtime.install import launchers
from gpu_runtime.request.model import AMD, NVIDIA
from tests.harness import REPOSITORY
from tests.harness.prerequisites import lacking

ODD_NAME = "it's a $odd | name.yaml"


def headerless(config, runtime, python=sys.executable):
    """The lines that tell of a wrapper from release 0.1, as that release spelt them."""
    python, entry = shlex.quote(python), shlex.quote(launchers.__file__)
    return f"""#!/bin/sh
# gpu-runtime launcher, format 1. `gpu-runtime-ctl install` wrote this file, and will overwrite it.
set -f
gr_remembered={shlex.quote(config)}
gr_shortcut={shlex.quote(f"-ecdi.k8s.io|{runtime}")}

gr_python() {{
    if [ ! -x {python} ] || [ ! -s {python} ] || [ ! -r {entry} ]; then
        exit 1
    fi
    exec {python} -I -S -c 'main()' /site-packages 1 wrapper "$gr_remembered" "$gr_runtime" "$@"
}}
"""


@pytest.fixture(params=["with a header", "from release 0.1"])
def wrapper(request, write_launchers, tmp_path):
    (tmp_path / ODD_NAME).touch()
    path = write_launchers(str(tmp_path / ODD_NAME)) / "gpu-runtime"
    if request.param == "from release 0.1":
        path.write_text(headerless(str(tmp_path / ODD_NAME), tmp_path / "runc"))
    return path


@pytest.fixture
def findings(wrapper, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "default_bin_dir", lambda: str(wrapper.parent))
    monkeypatch.setattr(doctor, "find_programs", lambda name: [])
    monkeypatch.setattr(doctor.identity, "is_real_root", lambda: False)

    def findings(vendors=(NVIDIA,)):
        host = SimpleNamespace(engines=[], config=str(tmp_path / ODD_NAME), vendors=vendors)
        return [finding.id for finding in doctor.check(host)]

    return findings


def test_every_launcher_passes_shellcheck(write_launchers):
    if not shutil.which("shellcheck"):
        lacking("shellcheck is not installed")
    paths = sorted(write_launchers().iterdir())
    templates = {launchers.read_header(path.read_text()).template + ".sh.in" for path in paths}
    assert templates == {path.name for path in (REPOSITORY / "hooks").glob("*.sh.in")}
    result = subprocess.run(["shellcheck", *paths], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_the_debs_scripts_read_the_configuration_and_the_runtime(wrapper, tmp_path):
    script = '. "$1"; launcher=$2; launcher_field config; launcher_field runtime'
    output = subprocess.check_output(
        ["sh", "-ec", script, "sh", REPOSITORY / "packaging/deb/common.sh", wrapper]
    )
    assert output.decode().splitlines() == [str(tmp_path / ODD_NAME), str(tmp_path / "runc")]


def test_doctor_passes_a_working_launcher(findings):
    assert findings() == ["launchers.ok"]


def test_doctor_sees_that_an_older_launcher_overlooks_amds_variable(wrapper, findings):
    wrapper.write_text(wrapper.read_text().replace(AMD.variable, "OTHER"))
    assert (findings(), findings((NVIDIA, AMD))) == (["launchers.ok"], ["launchers.outdated"])


def test_doctor_sees_that_its_python_is_gone(wrapper, findings):
    wrapper.write_text(wrapper.read_text().replace(sys.executable, "/gone"))
    assert findings() == ["launchers.python-gone"]


def test_doctor_sees_that_its_configuration_is_gone(findings, tmp_path):
    (tmp_path / ODD_NAME).unlink()
    assert findings() == ["launchers.config-gone"]


def test_doctor_sees_that_it_was_cut_short(wrapper, findings):
    text = wrapper.read_text()
    wrapper.write_text(text[: len(text) // 2])
    assert findings() == ["launchers.damaged"]


def test_the_header_does_not_depend_on_the_code(write_launchers):
    text = (write_launchers() / "gpu-runtime").read_text()
    comments = "".join(line for line in text.splitlines(keepends=True) if line.startswith("#"))
    assert launchers.read_header(comments).python == sys.executable


def test_a_path_cannot_break_out_of_the_header(write_launchers):
    with pytest.raises(Refusal, match="line break"):
        write_launchers("/etc/a\nb.yaml")
