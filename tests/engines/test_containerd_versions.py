"""containerd's files of mixed versions, judged by the real `containerd config dump`. No daemon runs."""

import itertools
import subprocess
from pathlib import Path

import pytest
import tomlkit

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.install.add import plan_install
from gpu_runtime.install.engines import ENGINES
from gpu_runtime.install.engines.containerd_versions import PLUGINS
from gpu_runtime.install.engines.engine import Registration
from gpu_runtime.install.remove import plan_uninstall
from gpu_runtime.install.transaction import carry_out
from tests.harness import REPOSITORY
from tests.harness.engines import Containerd
from tests.harness.prerequisites import lacking

NVIDIAS = "/usr/bin/nvidia-container-runtime"
VERSIONS = (None, 1, 2, 3)
# containerd 1.7 goes by the last version that is declared. It knows no 3, and in 2 no table named `cri`.
REJECTED_BY_1_7 = {(3, None), (2, None), (None, 2), (1, 2), *((main, 3) for main in VERSIONS)}
ALWAYS_RUN = {("2", 2, 3), ("2", 3, 2), ("2", 1, 1), ("1.7", 2, 1)}


def text_of(version, runtime=None, top="", **options):
    lines = [f"version = {version}" if version else "# No version.", top]
    if runtime:
        table = f'plugins."{PLUGINS[version or 1]}".containerd.runtimes.{runtime}'
        lines += [f"[{table}]", 'runtime_type = "io.containerd.runc.v2"', f"[{table}.options]"]
        lines += [f"{key} = {value}" for key, value in options.items()]
    return "\n".join(lines) + "\n"


class Node:
    """A main file with one drop-in, and a release of containerd first on the PATH."""

    def __init__(self, root, program):
        self.root, self.program = root, program
        self.main, self.drop_in = root / "etc/config.toml", root / "etc/conf.d/99-nvidia.toml"
        self.launcher = str(root / "bin/gpu-runtime")
        self.drop_in.parent.mkdir(parents=True)

    def write(self, main, drop_in, drop_in_runtime="nvidia"):
        self.main.write_text(text_of(main, "runc", 'imports = ["conf.d/*.toml"]', SystemdCgroup="true"))
        self.drop_in.write_text(text_of(drop_in, drop_in_runtime, BinaryName=f'"{NVIDIAS}"'))

    def install(self):
        ours = Registration(self.launcher, as_default=True, replace=True)
        settings = Settings(runtimes=("/bin/true",))
        changeset = plan_install(str(self.root / "bin"), "", settings, {"containerd": str(self.main)}, ours)
        carry_out(changeset.steps)
        return changeset

    def uninstall(self):
        carry_out(plan_uninstall(str(self.root / "bin"), {"containerd": str(self.main)}).steps)

    def dump(self):
        """CRI's table `containerd`, or None if the files are rejected."""
        done = subprocess.run(
            [self.program, "-c", self.main, "config", "dump"], capture_output=True, text=True
        )
        if done.returncode:
            return None
        printed = tomlkit.parse(done.stdout).unwrap()
        return printed["plugins"][PLUGINS[printed["version"]]]["containerd"]

    def saved(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}


@pytest.fixture
def node_of(tmp_path, monkeypatch):
    def make(release):
        directory = REPOSITORY / ".tools/engines" / Containerd.sources[release] / "usr/bin"
        if not directory.exists():
            lacking(f"containerd {release} has not been fetched")
        monkeypatch.setenv("PATH", str(directory), prepend=":")
        return Node(tmp_path, directory / "containerd")

    return make


def pairings():
    for case in itertools.product(("1.7", "2"), VERSIONS, VERSIONS):
        yield pytest.param(*case, marks=() if case in ALWAYS_RUN else pytest.mark.exhaustive)


@pytest.mark.parametrize(("release", "main", "drop_in"), list(pairings()))
def test_containerd_names_us_for_each_pairing_that_it_accepts(node_of, release, main, drop_in):
    node = node_of(release)
    node.write(main, drop_in)
    before, saved = node.dump(), node.saved()
    assert (before is None) == (release == "1.7" and (main, drop_in) in REJECTED_BY_1_7)
    if before is None:
        return

    warnings = node.install().warnings

    after = node.dump()
    assert after["default_runtime_name"] == "nvidia"
    options = after["runtimes"].pop("nvidia")["options"]
    assert options["BinaryName"] == node.launcher
    before["runtimes"].pop("nvidia", None)
    assert after["runtimes"] == before["runtimes"]
    if runc := before["runtimes"].get("runc"):
        assert options.get("SystemdCgroup", False) == runc["options"].get("SystemdCgroup", False)
    assert any("mix versions" in warning for warning in warnings) == bool(drop_in and drop_in != (main or 1))
    assert not node.install().engines[0].changed

    node.uninstall()

    assert {path: path.read_bytes() for path in (node.main, node.drop_in)}.items() <= saved.items()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("main", "drop_in"), list(itertools.product(VERSIONS, VERSIONS)))
def test_a_drop_in_that_only_has_a_version_does_not_hide_us(node_of, main, drop_in):
    node = node_of("2")
    node.write(main, drop_in, drop_in_runtime=None)

    node.install()

    assert node.dump()["runtimes"]["nvidia"]["options"]["BinaryName"] == node.launcher


@pytest.mark.parametrize(("main", "drop_in"), [(2, 3), (1, 1)])
def test_uninstall_finds_our_entry_in_any_versions_table_after_an_edit(node_of, main, drop_in):
    node = node_of("2")
    node.write(main, drop_in)
    saved = node.saved()
    edited = Path(node.install().engines[0].file)
    edited.write_text("# Added later.\n" + edited.read_text())

    node.uninstall()

    assert tomlkit.parse(edited.read_text()) == tomlkit.parse(saved[edited].decode())


def test_an_edit_that_containerd_would_ignore_is_refused_with_nothing_written(node_of):
    node = node_of("1.7")
    node.main.write_text(text_of(2, "runc").removeprefix("version = 2"))
    saved = node.saved()

    with pytest.raises(Refusal, match="would still have no runtime named nvidia") as refusal:
        node.install()

    assert "Put `version = 2` at its top" in refusal.value.cure
    assert node.saved() == saved


@pytest.mark.parametrize("release", ["1.7", "2"])
def test_the_file_of_dockers_packages_is_refused_since_it_turns_cri_off(node_of, release):
    node = node_of(release)
    node.main.write_text('disabled_plugins = ["cri"]\n')

    with pytest.raises(Refusal, match="take it out of disabled_plugins"):
        node.install()


def test_a_file_for_another_release_is_edited_with_a_warning(node_of):
    node = node_of("1.7")
    node.write(3, 3)

    assert any("could not be confirmed" in warning for warning in node.install().warnings)
    assert node.launcher in node.drop_in.read_text()


def test_the_usual_file_is_not_edited_while_containerd_rejects_it(node_of, monkeypatch):
    node = node_of("1.7")
    node.write(2, 3)
    monkeypatch.setattr(type(ENGINES["containerd"]), "system_path", str(node.main))
    saved = node.saved()

    with pytest.raises(Refusal, match="unsupported config version"):
        node.install()

    assert node.saved() == saved
