import json
import os
import shutil
import subprocess
import sys

import pytest

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.cli.ctl import config as command
from gpu_runtime.config import load, parse
from gpu_runtime.linux import identity
from tests.harness import REPOSITORY


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    places = {
        "user": tmp_path / "xdg/gpu-runtime/config.yaml",
        "home": tmp_path / "home/.config/gpu-runtime/config.yaml",
        "system": tmp_path / "etc/config.yaml",
        "nvidia": tmp_path / "etc/config.toml",
    }
    for path in places.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(load, "SYSTEM_CONFIG", str(places["system"]))
    monkeypatch.setattr(load, "NVIDIA_CONFIG", str(places["nvidia"]))
    monkeypatch.setattr(load, "PACKAGE_DEFAULTS", str(tmp_path / "defaults.yaml"))
    monkeypatch.setattr(identity, "is_real_root", lambda: False)
    monkeypatch.delenv(load.VARIABLE, raising=False)
    for name, directory in {"XDG_CONFIG_HOME": "xdg", "HOME": "home", "XDG_RUNTIME_DIR": "run"}.items():
        monkeypatch.setenv(name, str(tmp_path / directory))
    monkeypatch.chdir(tmp_path)
    return places


@pytest.fixture
def config(places):
    return places["system"]


@pytest.mark.parametrize(
    ("root", "present", "chosen"),
    [
        (False, "user home system nvidia", "user"),
        (False, "home system nvidia", "system"),
        (True, "user system nvidia", "system"),
        (True, "user nvidia", "nvidia"),
        (True, "user", None),
        (False, "", None),
    ],
)
def test_search_order(places, monkeypatch, root, present, chosen):
    monkeypatch.setattr(identity, "is_real_root", lambda: root)
    for name in present.split():
        places[name].touch()
    assert load.find_config() == str(places.get(chosen, ""))


def test_the_variable_comes_first_and_then_what_a_launcher_remembers(config, monkeypatch, tmp_path):
    config.touch()
    assert load.find_config("/remembered.yaml") == "/remembered.yaml"
    monkeypatch.setenv(load.VARIABLE, "named.yaml")
    assert load.find_config("/remembered.yaml") == str(tmp_path / "named.yaml")


@pytest.mark.parametrize("value", ["", "xdg"])
def test_home_stands_in_for_an_empty_or_relative_config_directory(places, monkeypatch, value):
    places["user"].touch()
    places["home"].touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", value)
    assert load.find_config() == str(places["home"])


def test_root_of_a_system_container_is_not_sought_in_passwd(monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setattr(os, "geteuid", lambda: os.stat("/").st_uid)
    monkeypatch.delattr("pwd.getpwuid")
    assert load.find_config() == ""


def test_a_relative_runtime_directory_is_ignored(monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", "relative")
    assert load.default_settings().state_dir == f"/run/user/{identity.outer_uid()}/gpu-runtime"


def test_uid_0_in_a_user_namespace_is_an_ordinary_user(places, tmp_path):
    unshare = ["unshare", "--user", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not available")
    places["user"].touch()
    code = (
        "import os; from gpu_runtime.config.load import *; "
        "print(os.geteuid(), find_config(), default_settings().state_dir)"
    )
    output = subprocess.check_output([*unshare, sys.executable, "-c", code], text=True)
    assert output.split() == ["0", str(places["user"]), str(tmp_path / "run/gpu-runtime")]


def test_defaults_depend_on_the_caller(monkeypatch, tmp_path):
    user = load.load_settings("")
    assert (user.state_dir, user.log_file) == (str(tmp_path / "run/gpu-runtime"), "")
    monkeypatch.setattr(identity, "is_real_root", lambda: True)
    root = load.load_settings("")
    assert (root.state_dir, root.log_file) == ("/run/gpu-runtime", "/var/log/gpu-runtime.log")


UNREADABLE = {
    "No such file": lambda path: path.symlink_to("gone"),
    "not a regular file": os.mkfifo,
    "larger than the limit": lambda path: path.write_text("#" * (limits.CONFIG_BYTES + 1)),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_is_refused_and_not_passed_over(places, config, cause):
    places["nvidia"].touch()
    UNREADABLE[cause](config)
    with pytest.raises(Refusal, match=f"{config}: {cause}"):
        load.load_settings(load.find_config())
    assert load.settings_or_defaults(load.find_config()) == load.default_settings()


def test_dev_root_follows_a_driver_root_that_has_the_nodes(config, tmp_path):
    config.write_text(f"driver-root: {tmp_path}")
    assert load.load_settings(str(config)).dev_root == "/"
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    assert load.load_settings(str(config)).dev_root == str(tmp_path)


def test_a_user_who_cannot_use_the_state_directory_gets_their_own(config, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    config.write_text(f"state-dir: {tmp_path}")
    assert load.load_settings(str(config)).state_dir == str(tmp_path / "run/gpu-runtime")


@pytest.mark.parametrize(
    "line",
    [
        "",
        "state-dir: DIR",
        "state-dir: 'DIR/'  # here\r",
        "# state-dir: /old\nstate-dir: DIR",
        "state-dir:\n  DIR",
        "state-dir: /proc/absent",
    ],
)
def test_an_unchanged_file_is_not_parsed_again(config, tmp_path, monkeypatch, line):
    config.write_text(line.replace("DIR", str(tmp_path / "state")) + "\nruntimes: [crun]\n")
    first = load.load_settings(str(config))
    monkeypatch.delattr(parse, "parse_config")
    assert load.load_settings(str(config)) == first
    assert first.runtimes == ("crun",)


def test_two_configurations_are_cached_side_by_side(tmp_path, monkeypatch):
    paths = {name: tmp_path / f"{name}.yaml" for name in ("runc", "crun")}
    for name, path in paths.items():
        path.write_text(f"runtimes: [{name}]")
        load.load_settings(str(path))
    monkeypatch.delattr(parse, "parse_config")
    assert [load.load_settings(str(path)).runtimes for path in paths.values()] == [("runc",), ("crun",)]


def test_a_user_with_no_runtime_directory_has_a_cache_too(config, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_is_usable", lambda directory: "/run/gpu-runtime" not in directory)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    config.write_text(f"state-dir: {tmp_path}/state")
    first = load.load_settings(str(config))
    monkeypatch.delattr(parse, "parse_config")
    assert load.load_settings(str(config)) == first
    assert list((tmp_path / "home/.cache/gpu-runtime").iterdir())


def test_an_edit_is_seen_even_with_the_same_size_and_time(config):
    for name in ("runc", "crun"):
        config.write_text(f"runtimes: [{name}]")
        os.utime(config, (0, 0))
        assert load.load_settings(str(config)).runtimes == (name,)


def test_a_corrupt_cache_is_rebuilt(config, tmp_path):
    config.write_text("runtimes: [crun]")
    first = load.load_settings(str(config))
    [cached] = (tmp_path / "run/gpu-runtime").iterdir()
    cached.write_bytes(b"rubbish")
    assert load.load_settings(str(config)) == first
    assert b"crun" in cached.read_bytes()


@pytest.mark.parametrize(
    ("text", "kept", "source"),
    [
        (None, True, "/usr/share/gpu-runtime/defaults.yaml"),
        ("kubernetes:\n  allocation-policy: enforce\n", True, "/usr/share/gpu-runtime/defaults.yaml"),
        ("keep-driver: false\n", False, "config.yaml"),
    ],
)
def test_the_packages_choice_lies_under_the_users_file(config, monkeypatch, capsys, text, kept, source):
    if text:
        config.write_text(text)
    assert load.load_settings(load.find_config()).keep_driver is False
    shutil.copy(REPOSITORY / "packaging/defaults.yaml", load.PACKAGE_DEFAULTS)
    assert load.load_settings(load.find_config()).keep_driver is kept

    command.config(as_json=True)
    shown = json.loads(capsys.readouterr().out)["settings"]["keep-driver"]
    assert shown["value"] is kept and shown["source"].endswith(source)

    monkeypatch.setitem(sys.modules, parse.__name__, None)  # A warm start parses neither file.
    assert load.load_settings(load.find_config()).keep_driver is kept


def test_a_damaged_file_of_the_package_refuses_nothing(config, tmp_path):
    (tmp_path / "defaults.yaml").write_bytes(b"keep-driver: [\xff")
    config.write_text("runtimes: [crun]\n")
    assert load.load_settings(str(config)).runtimes == ("crun",)
