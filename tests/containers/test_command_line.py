"""The wrapper takes runc's whole command line, and hands runc the process that it was given."""

import os
import signal

import pytest

from tests.harness.caller import Caller
from tests.harness.fake_runc import read_handover
from tests.harness.probe import PERMITTED
from tests.harness.runtimes import SYSTEM_PATH
from tests.harness.specs import asking_for, gpu_minors

BUNDLE_FLAGS = [
    f"{dashes}{name}{joint}{{bundle}}" for dashes in ("-", "--") for name in ("b", "bundle") for joint in " ="
]


@pytest.fixture
def bundle(make_bundle):
    return make_bundle(env=asking_for("2"))


@pytest.mark.every_runtime
@pytest.mark.parametrize("verb", ["create", "run"])
def test_each_verb_that_starts_a_container_grants(node, make_container, verb):
    container = make_container(env=asking_for("2")).start(verb)

    assert container.state()["status"] == "running"
    assert container.open_device(node.gpus[2]) in PERMITTED


def test_run_gives_the_containers_own_output_and_status(launcher, make_bundle):
    bundle = make_bundle(env=asking_for("0"), args=["sh", "-c", "cat; echo complaint >&2; exit 42"])

    result = launcher.run("run", "--bundle", bundle.path, bundle.id, input="fed in\n")

    assert (result.returncode, result.stdout, result.stderr) == (42, "fed in\n", "complaint\n")


@pytest.mark.parametrize(
    "line",
    [
        *(f"create {flag} ID" for flag in BUNDLE_FLAGS),
        "create -b /absent --bundle {bundle} ID",
        "create --bundle {bundle}/ ID",
        "create --bundle {relative} ID",
        "create --pid-file -b --no-pivot --bundle {bundle} --preserve-fds 0 ID",
        "--debug --root delete --systemd-cgroup -rootless=false create -b {bundle} ID",
        "run -d --keep -b {bundle} ID",
        "restore --image-path state --bundle {bundle} ID",
    ],
)
def test_the_verb_and_the_bundle_are_found(node, fake_runc_launcher, bundle, line):
    arguments = line.format(bundle=bundle.path, relative=bundle.path.name).split()

    handover = read_handover(fake_runc_launcher.run(*arguments, cwd=bundle.path.parent))

    assert handover.arguments == arguments
    assert gpu_minors(bundle.spec, node) == {node.gpus[2].minor}


def test_the_bundle_defaults_to_the_working_directory(node, launcher, make_bundle):
    bundle = make_bundle(env=asking_for("2"), args=["nvidia-smi", "-L"])
    assert node.gpus[2].uuid in launcher.run("run", bundle.id, cwd=bundle.path).stdout


def test_a_bundle_path_may_hold_anything(node, launcher, make_bundle, workdir):
    bundle = make_bundle(env=asking_for("2"), args=["nvidia-smi", "-L"])
    awkward = workdir / '-it\'s a "bundle" * $HOME'
    awkward.symlink_to(workdir)

    result = launcher.run("run", f"--bundle={awkward.name}/{bundle.id}", bundle.id, cwd=workdir)

    assert node.gpus[2].uuid in result.stdout, result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "features",
        "state ID",
        "start create",
        "delete --force run",
        "kill restore 9",
        "--root create list",
        "--log run --log-format json state ID",
        "exec ID run --bundle . create",
        "exec ID make --dry-run",
        "update --resources - ID",
        "from-the-future ID",
    ],
)
def test_anything_else_goes_to_the_runtime_untouched(fake_runc_launcher, bundle, line):
    before = bundle.snapshot()

    result = fake_runc_launcher.run(*line.split(), cwd=bundle.path)

    assert read_handover(result).arguments == line.split()
    assert result.stderr == ""
    assert bundle.snapshot() == before


def test_the_version_is_ours_and_then_the_runtimes(launcher, runtime):
    banner = launcher.run("--version").stdout

    assert banner.startswith("gpu-runtime version ")
    assert banner.endswith(Caller().run(runtime.path, "--version").stdout)


def test_a_container_may_be_named_create(node, run_container):
    container = run_container(name="create", env=asking_for("2"))

    assert container.open_device(node.gpus[2]) in PERMITTED
    assert container.exec("echo", "run").stdout == "run\n"
    assert container.call("delete", "--force", "create").returncode == 0
    assert container.call("state", "create").returncode != 0


@pytest.mark.parametrize(
    ("verb", "env"),
    [("state", {}), ("create", {}), ("create", asking_for("void")), ("create", asking_for("0"))],
    ids=["passed through", "no GPU", "void", "one GPU"],
)
class TestTheRuntimeInherits:
    @pytest.fixture
    def hand_over(self, fake_runc_launcher, make_bundle, verb, env):
        bundle = make_bundle(env=env)

        def hand_over(*prefix, **options):
            command = (*prefix, fake_runc_launcher.path, verb, bundle.id)
            return read_handover(Caller().run(*command, cwd=bundle.path, **options))

        return hand_over

    def test_the_pid_and_the_working_directory(self, hand_over):
        handover = hand_over()

        # Had anything forked on the way, that would be the parent.
        assert handover.parent == os.getpid()
        assert os.path.exists(f"{handover.cwd}/config.json")

    def test_the_descriptors_and_no_others(self, hand_over):
        handover = hand_over("sh", "-c", 'exec "$@" 3<&0 4<&0 9<&0', "sh")
        assert handover.descriptors == {0, 1, 2, 3, 4, 9}

    def test_the_environment(self, hand_over):
        # No locale, which Python would "correct"; and names that a shell script might use for itself.
        names = "arg argument bundle config python runtime previous verb LISTEN_FDS PYTHONHOME"
        given = {"PATH": SYSTEM_PATH, "ODD": "two\nlines 'quoted' $x", **dict.fromkeys(names.split(), "1")}

        received = hand_over(env=given).environment

        kept_by_the_shell = ("PWD", "SHLVL", "_")
        assert {name: value for name, value in received.items() if name not in kept_by_the_shell} == given

    def test_the_signal_dispositions(self, hand_over):
        def ignore_only_hangups():
            for number in set(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP}:
                signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)

        # Python ignores SIGPIPE and SIGXFSZ, and a container must not inherit that.
        assert hand_over(preexec_fn=ignore_only_hangups).ignored_signals == {signal.SIGHUP}
