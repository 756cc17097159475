"""What each engine's file says after an edit."""

import json
from pathlib import Path

import pytest
import tomlkit

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.engines import ENGINES
from gpu_runtime.install.engines.engine import Registration

REPO = Path(__file__).parents[3]
OURS = "/usr/local/bin/gpu-runtime"
CRI = "io.containerd.grpc.v1.cri"
SHIM = "io.containerd.runc.v2"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def configure(engine, path, **options):
    edit = ENGINES[engine].add_runtime(str(path), Registration(OURS, **options))
    write(Path(edit.path), edit.after.decode())
    again = ENGINES[engine].add_runtime(str(path), Registration(OURS, **options))
    assert (again.path, again.after) == (edit.path, edit.after)
    return edit


def toml(path):
    return tomlkit.parse(path.read_text()).unwrap()


def runc_config(version=2, plugin=CRI):
    return (f"version = {version}\n" if version else "") + (
        f'[plugins."{plugin}".containerd.runtimes.runc]\nruntime_type = "{SHIM}"\npod_annotations = ["a/*"]\n'
        f'[plugins."{plugin}".containerd.runtimes.runc.options]\nSystemdCgroup = true\n'
    )


def test_docker_keeps_its_other_features_and_runtimes(tmp_path):
    path = write(
        tmp_path / "daemon.json", '{"features": {"buildkit": true}, "runtimes": {"a": {"path": "a"}}}'
    )
    configure("docker", path, as_default=True, enable_cdi=True)
    assert json.loads(path.read_text()) == {
        "features": {"buildkit": True, "cdi": True},
        "runtimes": {"a": {"path": "a"}, "nvidia": {"path": OURS}},
        "default-runtime": "nvidia",
    }


@pytest.mark.parametrize("text", ["", "\n", "{}", '{"runtimes": null}', '{"runtimes": {"nvidia": null}}'])
def test_docker_takes_an_empty_file(tmp_path, text):
    path = write(tmp_path / "daemon.json", text)
    configure("docker", path)
    assert json.loads(path.read_text()) == {"runtimes": {"nvidia": {"path": OURS}}}


def test_a_value_of_the_wrong_kind_is_refused_by_name(tmp_path):
    with pytest.raises(Refusal, match="runtimes must be a table of keys, but is a list"):
        configure("docker", write(tmp_path / "daemon.json", '{"runtimes": []}'))


@pytest.mark.parametrize("name", ["", "runc", "a b", 'a"]', "a\nb"])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(Refusal, match="name"):
        configure("docker", tmp_path / "daemon.json", name=name)


@pytest.mark.parametrize(
    ("version", "plugin"), [(None, "cri"), (1, "cri"), (2, CRI), (3, "io.containerd.cri.v1.runtime")]
)
def test_containerd_carries_the_default_runtimes_options_over(tmp_path, version, plugin):
    path = write(tmp_path / "config.toml", runc_config(version, plugin))
    configure("containerd", path, as_default=True, enable_cdi=True)
    table = toml(path)["plugins"][plugin]
    assert table["enable_cdi"] is True
    assert table["containerd"]["default_runtime_name"] == "nvidia"
    assert table["containerd"]["runtimes"]["nvidia"] == {
        "runtime_type": SHIM,
        "pod_annotations": ["a/*"],
        "options": {"SystemdCgroup": True, "BinaryName": OURS},
    }


def test_containerd_does_not_copy_another_shim(tmp_path):
    kata = (
        f'[plugins."{CRI}".containerd]\ndefault_runtime_name = "kata"\n'
        f'[plugins."{CRI}".containerd.runtimes.kata]\nruntime_type = "io.containerd.kata.v2"\n'
    )
    path = write(tmp_path / "config.toml", runc_config() + kata)
    configure("containerd", path)
    entry = toml(path)["plugins"][CRI]["containerd"]["runtimes"]["nvidia"]
    assert (entry["runtime_type"], entry["options"]["SystemdCgroup"]) == (SHIM, True)


@pytest.mark.parametrize("text", [None, "", "# only a comment\n", "version = 2", "oom_score = 0\n"])
def test_containerd_keeps_runc_when_the_file_had_no_runtimes(tmp_path, text):
    path = tmp_path / "config.toml"
    if text is not None:
        write(path, text)
    configure("containerd", path)
    assert toml(path)["version"] == 2
    assert list(toml(path)["plugins"][CRI]["containerd"]["runtimes"]) == ["runc", "nvidia"]


def test_containerd_loses_the_version_line_that_only_we_needed(tmp_path):
    edit = configure("containerd", write(tmp_path / "config.toml", "oom_score = 0\n"), as_default=True)
    assert (
        ENGINES["containerd"].remove_runtimes(edit.path, edit.after, OURS.__eq__, edit.changes) == edit.before
    )


def test_containerd_is_edited_in_the_import_that_would_override_the_main_file(tmp_path):
    main = write(tmp_path / "config.toml", 'version = 2\nimports = ["conf.d/*.toml", "config.toml"]\n')
    cri = write(tmp_path / "conf.d/10-cri.toml", runc_config())
    write(tmp_path / "conf.d/20-other.toml", "oom_score = 1\n")
    assert configure("containerd", main).path == str(cri)
    assert ENGINES["containerd"].read(str(main)).runtimes["nvidia"] == (OURS, str(cri))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('disabled_plugins = ["cri"]\n', "disables the CRI plugin"),
        (runc_config(None), "no version line"),
    ],
)
def test_containerd_warns_when_it_would_ignore_the_entry(tmp_path, text, words):
    assert words in configure("containerd", write(tmp_path / "config.toml", text)).warnings[0]


def test_crio_carries_the_root_and_the_monitor_over(tmp_path):
    write(
        tmp_path / "crio.conf.d/10-crio.conf",
        '[crio.runtime]\ndefault_runtime = "crun"\n[crio.runtime.runtimes.crun]\n'
        'runtime_path = "/x/crun"\nruntime_root = "/run/crun"\nmonitor_path = "/x/conmon"\n',
    )
    path = tmp_path / "crio.conf.d/99-gpu-runtime.conf"
    configure("crio", path, as_default=True)
    entry = {
        "runtime_path": OURS,
        "runtime_root": "/run/crun",
        "runtime_type": "oci",
        "monitor_path": "/x/conmon",
    }
    assert toml(path) == {"crio": {"runtime": {"default_runtime": "nvidia", "runtimes": {"nvidia": entry}}}}


def test_a_later_drop_in_is_edited_since_it_would_win(tmp_path):
    theirs = write(
        tmp_path / "crio.conf.d/99-nvidia.toml", '[crio.runtime.runtimes.nvidia]\nruntime_path = "/n"\n'
    )
    path = tmp_path / "crio.conf.d/99-gpu-runtime.conf"
    with pytest.raises(Refusal, match=r"99-nvidia\.toml already has a runtime named nvidia"):
        configure("crio", path)
    assert configure("crio", path, replace=True).path == str(theirs)
    assert ENGINES["crio"].read(str(path)).runtimes["nvidia"].program == OURS


def test_podman_keeps_its_commented_defaults(tmp_path):
    text = (
        '[engine]\n#runtime = "crun"\n\n[engine.runtimes]\n#crun = [\n#  "/usr/bin/crun",\n#]\n\n[machine]\n'
    )
    path = write(tmp_path / "containers.conf", text)
    edit = configure("podman", path, as_default=True)
    assert toml(path)["engine"] == {"runtime": "nvidia", "runtimes": {"nvidia": [OURS]}}
    assert (
        ENGINES["podman"].remove_runtimes(str(path), edit.after, OURS.__eq__, edit.changes) == text.encode()
    )


@pytest.mark.parametrize(
    "name", ["docker-daemon.json", "containerd-v2.toml", "containerd-v3.toml", "crio.conf", "podman.conf"]
)
def test_the_examples_are_what_install_would_leave(name):
    edit = ENGINES[Path(name).stem.partition("-")[0]].add_runtime(
        str(REPO / "config" / name), Registration(OURS)
    )
    assert (edit.after, edit.warnings) == (edit.before, ())


def test_the_hook_definition_runs_prestart_with_an_environment_of_its_own():
    definition = json.loads((REPO / "hooks/gpu-runtime-hook.json").read_text())
    assert definition["hook"]["args"] == ["gpu-runtime-hook", "prestart"]
    assert definition["hook"]["env"]
