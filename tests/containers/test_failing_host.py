"""A state directory, a log or a Python that does not work."""

import importlib.util
import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

import gpu_runtime
from tests.harness import kernel, leaks
from tests.harness.caller import Caller
from tests.harness.fake_runc import read_handover
from tests.harness.inspection import assert_driver_works
from tests.harness.specs import asking_for, gpu_minors
from tests.harness.ways_in import BY_OUR_WAYS, publish_cdi_spec

MS_RDONLY, MS_REMOUNT = 1, 32


def fill(disk):
    with pytest.raises(OSError, match="No space left"):
        (disk / "filler").write_bytes(bytes(2 << 20))


def make_read_only(disk):
    kernel.mount("", disk, flags=MS_REMOUNT | MS_RDONLY)


@pytest.fixture
def disk(workdir, in_sandbox):
    (workdir / "disk").mkdir()
    kernel.mount("tmpfs", workdir / "disk", "size=1m,mode=755")
    yield workdir / "disk"
    kernel.unmount(workdir / "disk")


@pytest.mark.private
@pytest.mark.parametrize("spoil", [fill, make_read_only])
@pytest.mark.matrix
def test_containers_start_without_a_state_directory_or_a_log(
    node, install, runtime, run_container, disk, spoil
):
    launcher = install(runtime.path, {"state-dir": str(disk / "state"), "log-file": str(disk / "log")})
    publish_cdi_spec(launcher)
    spoil(disk)
    # What the caches hold is now false, and cannot be replaced.
    node.install_driver("560.35.03")
    node.load_driver("560.35.03")
    publish_cdi_spec(launcher)

    for entrance in BY_OUR_WAYS:
        container = run_container(**entrance(launcher, runtime, "0"))
        assert_driver_works(container, node)
        assert container.stderr == ""
    assert run_container(program=launcher.path).sh("echo started") == "started\n"
    assert not list(disk.rglob(".*"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes() or b"\0")
    data[-len(data) // 4] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "one bit": flip_a_bit,
    "a FIFO": lambda path: (path.unlink(), os.mkfifo(path)),
    "a directory": lambda path: (path.unlink(), path.mkdir()),
    "a link loop": lambda path: (path.unlink(), path.symlink_to(path)),
}


@pytest.mark.private
def test_no_damage_to_the_caches_changes_a_grant(node, fake_runc_launcher, make_bundle):
    def create():
        bundle = make_bundle(env=asking_for("1"))
        read_handover(fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id))
        return gpu_minors(bundle.spec, node), [mount["destination"] for mount in bundle.spec["mounts"]]

    fake_runc_launcher.configure({"nvml-timeout": 30})  # so that the launcher has a record there too
    expected = create()
    sound = shutil.copytree(fake_runc_launcher.state_dir, fake_runc_launcher.directory / "sound")
    assert expected[0] == {node.gpus[1].minor}

    for name, damage in DAMAGE.items():
        shutil.rmtree(fake_runc_launcher.state_dir)
        for path in list(shutil.copytree(sound, fake_runc_launcher.state_dir).iterdir()):
            damage(path)
        assert create() == expected, name


INTERPRETER = Path(sys.executable).resolve()
PACKAGE = Path(gpu_runtime.__file__).parent
# What takes the place of which path: a file's text and mode, or None for an empty directory.
BROKEN_PYTHONS = {
    "not executable": (INTERPRETER, "#!/bin/sh\n", 0o644),
    "empty": (INTERPRETER, "", 0o755),
    "without its loader": (INTERPRETER, "#!/absent/ld.so\n", 0o755),
    "crashing": (INTERPRETER, "#!/bin/sh\nkill -SEGV $$\n", 0o755),
    "without its library": (Path(sysconfig.get_path("stdlib"), "encodings"), None, 0),
    "without our package": (PACKAGE, None, 0),
    "with a damaged module": (PACKAGE / "base/errors.py", "\0\0\0", 0o644),
}


def caller_with(workdir, path, text, mode):
    stand_in = workdir / "stand-in"
    if text is None:
        stand_in.mkdir()
    else:
        stand_in.write_text(text)
        stand_in.chmod(mode)
    return Caller(replaced=((path, stand_in),))


@pytest.fixture
def edited(fake_runc_launcher, workdir):
    """A launcher whose configuration has changed since it last ran, which makes it turn to Python."""
    config = shutil.copy(fake_runc_launcher.config, workdir / "edited.yaml")
    launcher = shutil.copy2(fake_runc_launcher.path, workdir / "gpu-runtime")
    text = launcher.read_text().replace(str(fake_runc_launcher.config), str(config))
    launcher.write_text(text.replace(str(fake_runc_launcher.state_dir), str(workdir / "state")))
    os.utime(launcher, (0, 0))
    return launcher


@pytest.mark.parametrize("form", BROKEN_PYTHONS)
def test_a_broken_python_stops_only_gpu_containers(fake_runc_launcher, edited, make_bundle, workdir, form):
    caller = caller_with(workdir, *BROKEN_PYTHONS[form])
    plain, void = make_bundle(), make_bundle(env=asking_for("void") | {"CUDA_VERSION": "12.4.0"})
    with_gpu = make_bundle(env=asking_for("0"))
    calls = [["create", "-b", str(each.path), "ID"] for each in (plain, void)]
    calls += [[verb, "ID"] for verb in ("start", "exec", "kill", "delete")]

    for launcher in (fake_runc_launcher.path, edited):
        for call in calls:
            result = caller.run(launcher, *call)
            assert (read_handover(result).arguments, result.stderr) == (call, "")
        refused = caller.run(launcher, "create", "-b", with_gpu.path, "ID")
        assert refused.returncode != 0 and refused.stdout == ""


def test_a_python_that_only_chatters_does_not_lose_the_runtime(edited, fake_runc, workdir):
    caller = caller_with(workdir, INTERPRETER, "#!/bin/sh\necho Python is being upgraded\n", 0o755)
    assert read_handover(caller.run(edited, "kill", "ID")).program == str(fake_runc)


def test_a_python_that_hangs_is_given_up_on(edited, fake_runc, workdir):
    assert "gr_patience=15\n" in edited.read_text()
    edited.write_text(edited.read_text().replace("gr_patience=15\n", "gr_patience=1\n"))
    caller = caller_with(workdir, INTERPRETER, "#!/bin/sh\nexec sleep 3600\n", 0o755)
    before = leaks.processes()

    result = caller.run(edited, "kill", "ID")

    assert (read_handover(result).program, result.stderr) == (str(fake_runc), "")
    leaks.assert_no_process_since(before)


@pytest.mark.parametrize("flags", ["--log {} --log-format json", "--log={} --log-format=json"])
def test_the_engine_is_told_of_a_missing_package(fake_runc_launcher, make_bundle, workdir, flags):
    caller = caller_with(workdir, *BROKEN_PYTHONS["without our package"])
    bundle, log = make_bundle(env=asking_for("0")), workdir / "log.json"

    result = caller.run(
        fake_runc_launcher.path, *flags.format(log).split(), "create", "-b", bundle.path, "ID"
    )

    assert "Reinstall gpu-runtime" in result.stderr
    assert json.loads(log.read_text()) == {"level": "error", "msg": result.stderr.strip()}


@pytest.mark.private
def test_a_damaged_pynvml_is_not_blamed_on_the_driver(fake_runc_launcher, make_bundle, workdir):
    caller = caller_with(workdir, importlib.util.find_spec("pynvml").origin, "", 0o644)

    result = caller.run(fake_runc_launcher.path, "create", "-b", make_bundle(env=asking_for("0")).path, "ID")

    assert result.returncode == 1
    assert "Reinstall gpu-runtime" in result.stderr
