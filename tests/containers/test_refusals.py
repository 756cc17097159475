"""A GPU request fails closed with one clear message, and nothing else fails with it."""

import json
import re

import pytest

from tests.harness.specs import asking_for

UNKNOWN_UUID = "GPU-00000000-1111-2222-3333-444444444444"
BROKEN_CONFIGURATIONS = {
    "not YAML": ("runtimes: [runc\n", "config.yaml"),
    "unknown key": ("drivr-root: /\n", "driver-root"),
    "wrong type": ("cdi-spec-dirs: 7\n", "cdi-spec-dirs"),
}


@pytest.fixture
def assert_refused(refuse):
    def assert_refused(bundle, *words):
        before = bundle.snapshot()

        refusal = refuse(bundle)

        assert refusal.status == 1
        assert refusal.stdout == ""
        assert re.fullmatch(r"gpu-runtime: .+\n", refusal.stderr)
        assert "internal error" not in refusal.stderr
        assert len(refusal.log.splitlines()) == 1
        for word in words:
            assert word in refusal.stderr
            assert word in refusal.message
        assert bundle.snapshot() == before

    return assert_refused


def break_configuration(launcher, text):
    with launcher.config.open("a") as config:
        config.write(text)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (asking_for("8"), ["NVIDIA_VISIBLE_DEVICES", "8", "0-7"]),
        (asking_for("0,12"), ["12", "0-7"]),
        (asking_for(UNKNOWN_UUID), [UNKNOWN_UUID, "gpu-runtime-ctl list"]),
        (asking_for("0:0"), ["0:0", "MIG"]),
        (asking_for("banana"), ["banana"]),
        (asking_for("0", "compute,teleport"), ["NVIDIA_DRIVER_CAPABILITIES", "teleport", "utility"]),
    ],
    ids=["index", "one of two", "UUID", "MIG on a whole GPU", "nonsense", "capability"],
)
def test_a_request_that_cannot_be_met(make_bundle, assert_refused, env, words):
    assert_refused(make_bundle(env=env), *words)


@pytest.mark.node("h100-mig")
def test_an_unknown_mig_device(node, make_bundle, assert_refused):
    gpu = next(gpu for gpu in node.gpus if gpu.mig_devices)
    name = f"{gpu.index}:{len(gpu.mig_devices)}"
    assert_refused(make_bundle(env=asking_for(name)), name)


def test_a_bundle_inside_its_own_rootfs(make_bundle, assert_refused):
    bundle = make_bundle(env=asking_for("0"))
    (bundle.path / "config.json").write_text(json.dumps(bundle.spec | {"root": {"path": "."}}))
    assert_refused(bundle, "inside the container's root filesystem")


def test_a_refusal_leaves_an_earlier_grant_as_it_was(make_bundle, run_container, assert_refused):
    bundle = make_bundle(env=asking_for("0"))
    run_container(bundle).delete()
    bundle.set_env(NVIDIA_VISIBLE_DEVICES="8")
    assert_refused(bundle, "8")


@pytest.mark.private
def test_a_driver_that_has_been_unloaded(node, make_bundle, run_container, assert_refused):
    run_container(env=asking_for("0")).delete()
    node.load_driver(None)
    assert_refused(make_bundle(env=asking_for("0")), "driver")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-40],
        lambda text: f"[{text}]",
        lambda text: json.dumps({**json.loads(text), "mounts": 7}),
        lambda text: json.dumps({**json.loads(text), "linux": []}),
        lambda text: json.dumps({**json.loads(text), "root": None}),
        lambda text: json.dumps({**json.loads(text), "process": {"env": "NVIDIA_VISIBLE_DEVICES=0"}}),
    ],
    ids=["cut short", "a list", "mounts", "linux", "root", "env"],
)
def test_a_broken_spec(make_bundle, assert_refused, damage):
    bundle = make_bundle(env=asking_for("0"))
    bundle.config.write_text(damage(bundle.config.read_text()))
    assert_refused(bundle, "config.json")


def test_a_missing_spec(make_bundle, assert_refused):
    bundle = make_bundle()
    bundle.config.unlink()
    assert_refused(bundle, "config.json")


@pytest.mark.private
@pytest.mark.parametrize(("text", "word"), BROKEN_CONFIGURATIONS.values(), ids=BROKEN_CONFIGURATIONS)
@pytest.mark.matrix
def test_a_broken_configuration(launcher, make_bundle, assert_refused, text, word):
    break_configuration(launcher, text)
    assert_refused(make_bundle(env=asking_for("0")), word, str(launcher.config))


@pytest.mark.private
@pytest.mark.parametrize("fault", ["no driver", "broken configuration"])
@pytest.mark.matrix
def test_everything_else_works_on_a_broken_node(node, launcher, run_container, fault):
    running = run_container(env=asking_for("0"))
    if fault == "no driver":
        node.load_driver(None)
    else:
        break_configuration(launcher, BROKEN_CONFIGURATIONS["not YAML"][0])

    assert running.exec("echo", "alive").stdout == "alive\n"
    assert running.call("kill", running.id, "KILL").returncode == 0
    assert running.call("delete", "--force", running.id).returncode == 0
    assert running.call("state", running.id).returncode != 0
    for env in ({}, asking_for("void")):
        ordinary = run_container(env=env)
        assert ordinary.sh("echo started") == "started\n"
        assert ordinary.stderr == ""


def test_the_json_log_is_what_containerd_decodes(refuse):
    refusal = refuse(env=asking_for("8"))

    record = json.loads(refusal.log)
    assert record["level"] == "error"
    assert record["msg"].endswith(refusal.stderr.removeprefix("gpu-runtime: ").strip())
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", record["time"])


@pytest.mark.parametrize("flags", [[], ["--log-format", "text"]], ids=["by default", "when asked"])
def test_the_text_log_is_appended_to_as_runc_would(fake_runc_launcher, make_bundle, workdir, flags):
    bundle, log = make_bundle(env=asking_for('say "8"')), workdir / "log"
    log.write_text("earlier\n")

    result = fake_runc_launcher.run(f"--log={log}", *flags, "create", "--bundle", bundle.path, bundle.id)

    assert result.returncode == 1
    earlier, ours = log.read_text().splitlines()
    assert earlier == "earlier"
    quoted = re.fullmatch(r'time="[^"]+" level=error msg=(".*")', ours)[1]
    assert json.loads(quoted).endswith(result.stderr.removeprefix("gpu-runtime: ").strip())


def test_a_log_that_cannot_be_written_does_not_hide_the_message(fake_runc_launcher, make_bundle, workdir):
    bundle = make_bundle(env=asking_for("8"))

    result = fake_runc_launcher.run(
        "--log", workdir / "absent/log", "create", "--bundle", bundle.path, bundle.id
    )

    assert result.returncode == 1
    assert re.fullmatch(r"gpu-runtime: .*NVIDIA_VISIBLE_DEVICES.*\n", result.stderr)
