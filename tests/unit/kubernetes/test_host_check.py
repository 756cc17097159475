"""What a service in a pod makes of the host's runtime, configuration and driver."""

import json
import os
import shutil

import pytest
import yaml

from gpu_runtime.config.load import settings_with
from gpu_runtime.install import record
from gpu_runtime.kubernetes.common import host_check
from gpu_runtime.kubernetes.common.host_check import HostCheck, launcher_places
from gpu_runtime.node.driver.snapshot import keep_driver
from gpu_runtime.simulator import build_node

CONFIG, LAUNCHER, ENGINE = "etc/gpu-runtime/config.yaml", "opt/bin/gpu-runtime", "etc/containerd/config.toml"
HEADER = (
    "#: template=x\n#: python=/opt/python\n#: entry=/opt/launch.py\n#: config=\n#: runtime=/runc\n#: end\n"
)
NEWER = "560.35.03"


class Host:
    """A host's root, with a simulated node at /hardware."""

    def __init__(self, root):
        self.root, self.node = root, build_node(root / "hardware", profile="rtx3050")
        settings = yaml.safe_load(self.node.config.read_text())
        self.roots = {key: settings[key].removeprefix(str(root)) for key in ("host-root", "driver-root")}
        for path, text in {"opt/python": "", "opt/launch.py": "", LAUNCHER: HEADER}.items():
            self.write(path, text).chmod(0o755)
        os.utime(root / LAUNCHER, (1, 1))
        self.configure({})
        self.write(ENGINE, f'BinaryName = "/{LAUNCHER}"')
        edited = record.EditedFile("containerd", f"/{ENGINE}", None, "", ())._asdict()
        document = {"engines": {f"/{ENGINE}": edited}, "programs": {}, "directories": []}
        self.write(record.record_path("/opt/bin")[1:], json.dumps(document))
        self.check = HostCheck(str(root))

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)
        return self.root / path

    def configure(self, settings):
        return self.write(CONFIG, yaml.safe_dump(self.roots | settings))

    def code(self, looks=2):
        for _ in range(looks):
            self.check.refresh(launcher_places("gpu-runtime", f"/{LAUNCHER}"))
        return self.check.problem and self.check.problem.code


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(host_check, "_PERIOD_SECONDS", 0)
    host = Host(tmp_path)
    assert host.code() is None
    return host


def dangle(path):
    path.unlink()
    path.symlink_to("/nowhere")


BREAKAGES = {
    "configuration.invalid": lambda host: host.configure({"kubernetes": {"allocation-policy": "enforced"}}),
    "configuration.unreadable": lambda host: dangle(host.root / CONFIG),
    "runtime.not-installed": lambda host: (host.root / LAUNCHER).unlink(),
    "runtime.not-installed python": lambda host: (host.root / "opt/python").unlink(),
    "runtime.not-registered": lambda host: host.write(ENGINE, "version = 2"),
    "node.libraries-mismatch": lambda host: host.node.install_driver(NEWER),
    "node.no-driver": lambda host: host.node.load_driver(None),
    "kubernetes.no-host-mount": lambda host: shutil.rmtree(host.root),
}


@pytest.mark.parametrize("case", BREAKAGES)
def test_a_broken_host_is_a_problem_at_the_second_look(host, case):
    BREAKAGES[case](host)
    assert host.code(looks=1) is None
    assert host.code(looks=1) == case.split()[0]
    assert host.check.driver_version is None


def test_a_driver_upgrade_is_a_problem_until_the_module_is_reloaded(host):
    host.node.install_driver(NEWER)
    assert host.code()
    host.node.load_driver(NEWER)
    assert (host.code(looks=1), host.check.driver_version) == (None, NEWER)


def test_a_key_that_install_has_accepted_is_no_problem(host):
    config = host.configure({"key-of-a-later-release": True})
    assert host.code() == "configuration.invalid"
    os.utime(config, (1, 1))
    assert host.code() is None


def test_a_kept_driver_covers_an_upgrade(host, monkeypatch):
    monkeypatch.setattr("gpu_runtime.node.driver.snapshot._require_fit_place", lambda _: None)
    seen = {key.replace("-", "_"): f"{host.root}{path}" for key, path in host.roots.items()}
    kept = keep_driver(settings_with(seen | {"keep_driver": True, "keep_driver_dir": f"{host.root}/kept"}))
    manifest = host.root / kept / "manifest.json"
    manifest.write_text(manifest.read_text().replace(str(host.root), ""))  # as the host spells its paths
    host.node.install_driver(NEWER)

    host.configure({"keep-driver": True, "keep-driver-dir": "/kept"})
    assert host.code() is None
    host.configure({"keep-driver": False, "keep-driver-dir": "/kept"})
    assert host.code() == "node.libraries-mismatch"


def test_without_a_mount_only_a_launcher_that_was_there_is_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(host_check, "_PERIOD_SECONDS", 0)
    check, launcher = HostCheck(""), tmp_path / "gpu-runtime"
    problems = []
    for change in (lambda: None, lambda: launcher.touch(0o755), launcher.unlink):
        change()
        for _ in range(2):
            check.refresh([str(launcher)])
        problems.append(check.problem and check.problem.code)
    assert problems == [None, None, "runtime.not-installed"]
