"""Our commands, against other programs' files and command lines in tests/fixtures."""

import re
import shutil
from pathlib import Path
from string import Template

import pytest
import yaml

from tests.harness.caller import Caller
from tests.harness.inspection import assert_driver_works
from tests.harness.nvidia_spec import assert_nvidia_spec_was_applied, nvidia_spec
from tests.harness.prerequisites import FIXTURES
from tests.harness.runtimes import find_program
from tests.harness.specs import schema_errors
from tests.harness.ways_in import by_cdi, calling_container_cli, cdi_spec_path, take_nvidias_names

pytestmark = [pytest.mark.private, pytest.mark.node("rtx3050")]

CALLERS = yaml.safe_load((FIXTURES / "nvidia-container-cli/callers.yaml").read_text())


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ("docker", "daemon-json/with-other-settings.json"),
        pytest.param("docker", "daemon-json/as-nvidia-ctk-writes.json", marks=pytest.mark.exhaustive),
        ("containerd", "containerd/indented-version-2.toml"),
        pytest.param("containerd", "containerd/quoted-names-no-version.toml", marks=pytest.mark.exhaustive),
    ],
)
def test_an_engines_file_changes_in_one_line_and_comes_back_whole(launcher, workdir, engine, name):
    path = Path(shutil.copy(FIXTURES / name, workdir))
    original = path.read_text()
    flags = ("--bin-dir", launcher.path.parent, "--engine", engine, "--engine-config", path)

    result = launcher.ctl("install", *flags, "--replace-nvidia")

    assert result.returncode == 0, result.stderr
    (lost,) = [line for line in original.splitlines() if line not in path.read_text().splitlines()]
    assert "nvidia-container-runtime" in lost
    assert f'"{launcher.path}"' in path.read_text()
    assert "Nothing to change" in launcher.ctl("install", *flags).stdout
    assert launcher.ctl("uninstall", *flags[:2]).returncode == 0
    assert path.read_text() == original


def test_an_engines_invalid_file_is_left_alone(launcher, workdir):
    fixture = FIXTURES / "daemon-json/trailing-comma.json"
    path = Path(shutil.copy(fixture, workdir))
    flags = ("--bin-dir", launcher.path.parent, "--engine", "docker", "--engine-config", path)

    result = launcher.ctl("install", *flags, "--replace-nvidia")

    assert result.returncode == 1
    assert "line 3: a comma follows the last item" in result.stderr
    assert path.read_text() == fixture.read_text()


@pytest.mark.node("h100-mig")
@pytest.mark.parametrize("version", ["0.5.0", "1.0.0"])
def test_our_cdi_spec_has_the_shape_of_the_standard(launcher, version):
    spec = yaml.safe_load(launcher.ctl("cdi", "generate", "--cdi-version", version).stdout)
    assert schema_errors(spec, FIXTURES / "schemas/cdi.json") == []

    spec["devices"][0]["containerEdits"]["deviceNodes"][0]["hostpath"] = "/misspelt"
    assert schema_errors(spec, FIXTURES / "schemas/cdi.json"), "the check should be able to fail"


def test_a_cdi_spec_of_nvidias_starts_a_container(node, launcher, runtime, run_container):
    path = cdi_spec_path(launcher)
    path.parent.mkdir()
    path.write_text(nvidia_spec(node, take_nvidias_names(launcher)))

    assert_nvidia_spec_was_applied(run_container(**by_cdi(launcher, runtime, "0")), node)


@pytest.mark.node("dgx-a100", gpu_count=2)
def test_nvidia_container_cli_prints_in_nvidias_formats(launcher):
    def labels(text):
        return [line[:16] for line in text.splitlines()]

    def kinds(paths):
        """The kinds of path in their order: each control node, GPUs, programs, libraries and sockets."""
        pattern = r"(?<=nvidia)\d+$|(?<=/usr/bin/).*|(?<=/usr/lib/).*"
        return list(dict.fromkeys(re.sub(pattern, "", path) for path in paths if "firmware" not in path))

    def names(paths):
        return {Path(path).name.partition(".")[0] for path in paths}

    program, theirs = take_nvidias_names(launcher) / "nvidia-container-cli", FIXTURES / "nvidia-container-cli"

    assert labels(Caller().run(program, "info").stdout) == labels((theirs / "info.txt").read_text())
    listed, expected = Caller().run(program, "list").stdout.split(), (theirs / "list.txt").read_text().split()
    assert kinds(listed) == kinds(expected)
    assert names(listed) >= names(expected)


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.matrix
def test_nvidia_container_cli_takes_its_callers_arguments(node, launcher, runtime, run_container, name):
    take_nvidias_names(launcher)
    arguments = Template(CALLERS[name]).safe_substitute(LDCONFIG=find_program("ldconfig"))

    assert_driver_works(run_container(**calling_container_cli(launcher, runtime, arguments)), node)
