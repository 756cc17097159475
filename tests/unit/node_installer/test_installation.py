"""What the node installer does to a host's files, and when it restarts the engine. Only the engine is a stand-in."""

import sys
from dataclasses import replace

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.engines import ENGINES
from gpu_runtime.node_installer import host_files, on_host
from gpu_runtime.node_installer.config import Config
from gpu_runtime.node_installer.on_host import Installation, Order

ORIGINAL = b"# The operator's own.\nversion = 2\n"


class Killed(BaseException):
    pass


class Host:
    """A host in a directory, and its engine, which starts no container while its loaded file has `poison`."""

    kind = "containerd"

    def __init__(self, directory):
        self.file, self.runtime_config = directory / "containerd.toml", directory / "config.yaml"
        self.config, self.bin = str(self.file), directory / "bin"
        self.file.write_bytes(ORIGINAL)
        self.loaded, self.poison, self.dies = ORIGINAL, None, False
        self.restarts = self.checks = 0
        self.in_use, self.runtime = set(), "/bin/true"
        self._state = f"state-dir: {directory}/state\n"

    def programs_in_use(self):
        return self.in_use

    def restart(self, _how):
        if self.dies:
            raise Killed
        self.loaded, self.restarts = self.file.read_bytes(), self.restarts + 1
        return ""

    def why_no_pod_starts(self, _handler):
        self.checks += 1
        return "it is poisoned" if self.poison and self.poison in self.loaded else ""

    def order(self, text="", copy=sys.prefix, **options):
        config = replace(Config("node", "namespace", bin_dir=str(self.bin)), **options)
        return Installation(Order(config, f"{self._state}runtimes: [{self.runtime}]\n{text}", copy), self)

    def refusal(self, text="", **options):
        with pytest.raises(Refusal) as raised:
            self.order(text, **options).install()
        return raised.value


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    for module in host_files, on_host:
        monkeypatch.setattr(module, "SYSTEM_CONFIG", str(host.runtime_config))
    monkeypatch.setattr(host_files, "SET_ASIDE", f"{host.runtime_config}.before-chart")
    monkeypatch.setattr(on_host, "find_config", lambda: str(host.runtime_config))
    monkeypatch.setattr(on_host, "NOTES", str(tmp_path / "notes"))
    monkeypatch.setattr(on_host, "_UNTRIED", str(tmp_path / "notes/untried"))
    monkeypatch.setattr(on_host, "_UNLOADED", str(tmp_path / "notes/unloaded"))
    monkeypatch.setattr(on_host.ServiceConfig, "plugin_dir", str(tmp_path / "device-plugins"))
    monkeypatch.setattr(on_host.leftovers, "free_driver", lambda *_: None)
    monkeypatch.setattr("gpu_runtime.install.engines.containerd.find_programs", lambda *_: [])
    return host


def test_only_a_change_to_the_engines_file_restarts_it(host):
    host.order().install()
    assert (host.restarts, b"gpu-runtime" in host.loaded) == (1, True)

    checks, again = host.checks, host.order()
    again.install()
    assert (host.restarts, host.checks, again.has_changed) == (1, checks, False)

    host.order("nvml-timeout: 5\n").install()
    assert (host.restarts, host.checks > checks) == (1, True)


@pytest.mark.parametrize("name", ["gpu-runtime", "gpu-runtime-hook"])
def test_a_launcher_that_has_gone_is_put_back_with_no_restart(host, name):
    first, launcher = host.order(set_as_default=True), host.bin / name
    first.install()
    assert str(launcher) in first.programs()
    launcher.unlink()
    host.in_use = {str(host.bin / "gpu-runtime")}
    host.why_no_pod_starts = lambda _: "" if launcher.exists() else "its runtime has gone"

    host.order(set_as_default=True).install()

    assert (launcher.exists(), host.restarts) == (True, 1)
    del host.why_no_pod_starts
    host.order().uninstall()
    assert host.loaded == ORIGINAL


@pytest.mark.parametrize("earlier", [{"set_as_default": True}, {"enable_cdi": True}, {"name": "other"}])
def test_an_option_that_is_turned_off_leaves_the_engines_file(host, earlier):
    host.order(**earlier).install()
    host.order().install()

    config = ENGINES["containerd"].read(host.config)
    assert (config.runtimes.keys() - {"runc"}, config.default, config.cdi) == ({"nvidia"}, None, None)
    assert host.restarts == 2
    host.order().uninstall()
    assert host.loaded == ORIGINAL


def test_a_first_installation_that_fails_is_taken_off_and_not_tried_again(host):
    host.poison = b"gpu-runtime"
    host.runtime_config.write_text("# theirs\n")

    for _ in range(2):
        assert host.refusal().code == "install.check-failed"
        assert (host.loaded, host.restarts, host.runtime_config.read_text()) == (ORIGINAL, 2, "# theirs\n")


def test_an_upgrade_that_fails_goes_back_to_the_earlier_installation(host):
    host.order().install()
    paths = (host.file, host.runtime_config, host.bin / "gpu-runtime")
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    host.poison = b"enable_cdi"

    assert "it is poisoned" in host.refusal("nvml-timeout: 5\n", enable_cdi=True).cause

    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before
    assert host.loaded == before[0][0]


def test_the_engine_is_not_restarted_while_the_launcher_of_its_containers_is_broken(host):
    host.order().install()
    host.why_no_pod_starts = lambda _: "broken" if "nvml-timeout" in host.runtime_config.read_text() else ""

    assert host.refusal("nvml-timeout: 5\n", enable_cdi=True).code == "install.check-failed"
    assert (host.restarts, host.file.read_bytes()) == (1, host.loaded)


def test_the_low_level_runtime_changes_only_once_the_launcher_has_no_containers(host):
    host.order().install()
    host.in_use, host.runtime = {str(host.bin / "gpu-runtime")}, "/bin/echo"
    assert host.refusal().code == "install.not-drained"

    host.in_use = {"/usr/bin/runc"}
    host.order().install()
    assert "/bin/echo" in (host.bin / "gpu-runtime").read_text()


@pytest.mark.parametrize("poison", [None, b"gpu-runtime"])
def test_the_next_pod_finishes_for_one_that_was_killed_before_the_restart(host, poison):
    host.dies = True
    with pytest.raises(Killed):
        host.order().install()
    host.dies, host.poison = False, poison

    if poison:
        assert host.refusal().code == "install.check-failed"
    else:
        host.order().install()
    assert host.restarts
    assert (b"gpu-runtime" in host.loaded) == (not poison)


def test_nothing_is_written_for_a_wrong_configuration_or_an_engine_that_is_broken_already(host):
    assert "nvml-timeot" in host.refusal("nvml-timeot: 5\n").cause
    host.poison = b"version"
    assert host.refusal().code == "install.engine-broken"
    assert (host.file.read_bytes(), host.runtime_config.exists(), host.bin.exists()) == (
        ORIGINAL,
        False,
        False,
    )


def test_another_installation_is_neither_replaced_nor_removed(host, tmp_path):
    host.order().install()
    installed, elsewhere = host.file.read_bytes(), str(tmp_path / "elsewhere")

    assert host.refusal(bin_dir=elsewhere).code == "install.other-installation"
    with pytest.raises(Refusal, match="has gpu-runtime already"):
        host.order(bin_dir=elsewhere).uninstall()  # after which the pod would delete the Python that it runs
    host.order(copy=str(tmp_path / "beside-a-package/copy")).uninstall()

    assert host.file.read_bytes() == installed


def test_an_engines_file_that_cannot_be_read_fails_the_uninstall(host):
    host.order().install()
    host.file.write_text("[broken")
    with pytest.raises(Refusal):
        host.order().uninstall()


def test_it_stays_installed_if_no_container_starts_without_it(host):
    host.order().install()
    installed = host.file.read_bytes()
    host.why_no_pod_starts = lambda _: "" if b"gpu-runtime" in host.loaded else "the old runtime is gone"

    with pytest.raises(Refusal, match="the old runtime is gone"):
        host.order().uninstall()

    assert host.loaded == installed
    assert (host.bin / "gpu-runtime").exists()
