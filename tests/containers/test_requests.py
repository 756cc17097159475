"""Where a request comes from, who may make it, and which capabilities it brings."""

import shutil
from pathlib import Path

import pytest

from tests.harness.bundles import bind_mount
from tests.harness.inspection import driver_version, open_gpus
from tests.harness.launchers import CTL
from tests.harness.specs import asking_for, privileged

MARKER = "/var/run/nvidia-container-devices"
EVERY_GPU = set(range(8))
TRUSTING = {"accept-volume-mounts": True, "swarm-variables": ["DOCKER_RESOURCE_GPU", "SPARE_GPUS"]}
STRICT = TRUSTING | {"accept-env-when-unprivileged": False}
LIBRARY_OF = {
    "compute": "libcuda.so.1",
    "utility": "libnvidia-ml.so.1",
    "video": "libnvidia-encode.so.1",
    "graphics": "libEGL_nvidia.so.0",
    "ngx": "libnvidia-ngx.so.1",
}


def mounted(*names, source="/dev/null"):
    return [bind_mount(source, f"{MARKER}/{name}") for name in names]


def capabilities_of(container):
    found = {name for name, library in LIBRARY_OF.items() if container.dlopen(library)}
    return found | (
        {"display"} if container.sh("find /usr/lib/nvidia-host/ -name 'libnvidia-gtk3*' 2>&-; :") else set()
    )


@pytest.fixture
def with_policy(install, runtime):
    return lambda requests: install(runtime.path, {"requests": requests}).path


@pytest.mark.parametrize(
    ("env", "mounts", "expected"),
    [
        pytest.param({}, mounted("1", "3"), {1, 3}, id="mounts alone"),
        pytest.param(asking_for(MARKER), mounted("2"), {2}, id="the device plugin's marker is no id"),
        pytest.param(asking_for(MARKER), [], set(), id="the marker alone"),
        pytest.param(asking_for("all") | {"SPARE_GPUS": "4"}, mounted("2"), {2}, id="mounts beat variables"),
        pytest.param(asking_for("0"), mounted("2", source="/dev/zero"), {0}, id="only /dev/null counts"),
        pytest.param(asking_for("0"), mounted("imex/2"), {0}, id="a channel is no GPU"),
        pytest.param({"SPARE_GPUS": "4"}, [], {4}, id="swarm alone"),
        pytest.param({"DOCKER_RESOURCE_GPU": "1,2", "SPARE_GPUS": "4"}, [], {1, 2, 4}, id="swarm adds up"),
        pytest.param(asking_for("all") | {"SPARE_GPUS": "4"}, [], {4}, id="swarm beats the image"),
        pytest.param(asking_for("all") | {"SPARE_GPUS": ""}, [], set(), id="even when it is empty"),
    ],
)
def test_the_first_source_wins(node, run_container, with_policy, env, mounts, expected):
    container = run_container(program=with_policy(TRUSTING), env=env, mounts=mounts)

    assert open_gpus(container, node) == expected


def test_mounts_and_swarm_variables_count_only_where_the_operator_says_so(node, run_container, refuse):
    container = run_container(env=asking_for("0") | {"DOCKER_RESOURCE_GPU": "1"}, mounts=mounted("2"))

    assert open_gpus(container, node) == {0}
    assert "requests.accept-volume-mounts" in refuse(env=asking_for(MARKER), mounts=mounted("2")).message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"env": asking_for("all")}, set(), id="the variable"),
        pytest.param({"env": {"SPARE_GPUS": "1"}}, set(), id="swarm"),
        pytest.param({"env": {"CUDA_VERSION": "9.0"}}, set(), id="an old image"),
        pytest.param({"env": asking_for("1"), "edit": privileged}, {1}, id="with CAP_SYS_ADMIN"),
        pytest.param({"env": asking_for("all"), "mounts": mounted("2")}, {2}, id="a mount"),
    ],
)
def test_the_environment_can_be_limited_to_privileged_containers(
    node, run_container, with_policy, options, expected
):
    container = run_container(program=with_policy(STRICT), **options)

    assert open_gpus(container, node) == expected
    assert container.exists("/dev/nvidiactl") == bool(expected)


@pytest.fixture
def under_nvidias_config(node, runtime, caller, make_container, workdir):
    """Starts a container on a host whose only configuration is NVIDIA's config.toml, holding `keys`."""
    config = Path("/etc/nvidia-container-runtime/config.toml")
    if config.parent.exists() or Path("/etc/gpu-runtime").exists():
        pytest.skip("this host has a configuration of its own")

    def with_the_hosts_procfs(spec):
        # The file has no key for host-root, so the node's files cover the host's. A new procfs would lack them.
        others = [mount for mount in spec["mounts"] if mount["destination"] != "/proc"]
        spec["mounts"] = [bind_mount("/proc", "/proc"), *others]

    def start(keys, **options):
        config.write_text(
            f'{keys}\n[nvidia-container-cli]\nroot = "{node.driver_root}"\n'
            f'[nvidia-container-runtime]\nruntimes = ["{runtime.path}"]\n'
        )
        installed = caller.run(CTL, "install", "--bin-dir", workdir / "bin")
        assert installed.returncode == 0, installed.stderr
        container = make_container(program=workdir / "bin/gpu-runtime", edit=with_the_hosts_procfs, **options)
        covered = tuple((f"/proc/{name}", node.root / "proc" / name) for name in ("driver", "devices"))
        container.caller = caller._replace(replaced=covered)
        return container.start()

    config.parent.mkdir()
    yield start
    shutil.rmtree(config.parent)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", {1}),
        ("accept-nvidia-visible-devices-envvar-when-unprivileged = false", set()),
        ("accept-nvidia-visible-devices-as-volume-mounts = true", {2}),
    ],
)
@pytest.mark.matrix
def test_nvidias_accept_keys_are_honoured(node, under_nvidias_config, keys, expected):
    container = under_nvidias_config(keys, env=asking_for("1"), mounts=mounted("2"))

    assert open_gpus(container, node) == expected


@pytest.mark.parametrize(
    ("value", "expected", "has_driver"),
    [
        (None, set(), False),
        ("", set(), False),
        ("void", set(), False),
        ("0,void", set(), False),
        ("none", set(), True),
        ("none,all", set(), True),
        ("0", {0}, True),
        ("all", EVERY_GPU, True),
    ],
)
def test_none_is_the_driver_alone_and_void_is_nothing(node, run_container, value, expected, has_driver):
    container = run_container(env={} if value is None else asking_for(value))

    assert open_gpus(container, node) == expected
    assert container.exists("/dev/nvidiactl") == has_driver
    assert bool(container.dlopen("libcuda.so.1")) == has_driver


@pytest.mark.node("h100-mig")
def test_every_spelling_of_an_id_resolves(node, run_container):
    whole, split, other, graphical = node.gpus
    first, second, third, _ = split.mig_devices
    ids = [
        whole.uuid.lower(),
        "0000" + other.bus_id.upper(),
        "1:0",
        second.uuid,
        f"MIG-{split.uuid}/{third.gpu_instance}/{third.compute_instance}",
    ]
    container = run_container(env=asking_for(",".join(ids)))

    assert open_gpus(container, node) == {0, 1, 2}
    minors = {minor for device in (first, second, third) for minor in device.cap_minors}
    assert container.listdir("/dev/nvidia-caps") == {f"nvidia-cap{minor}" for minor in minors}
    assert graphical.uuid not in container.sh("nvidia-smi -L")


def test_an_image_that_sets_only_cuda_version_gets_everything(node, run_container):
    container = run_container(env={"CUDA_VERSION": "9.0.176"})

    assert open_gpus(container, node) == EVERY_GPU
    assert capabilities_of(container) == {*LIBRARY_OF, "display"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [(asking_for("1"), {1}), (asking_for(""), set()), ({"NVIDIA_REQUIRE_CUDA": "cuda>=9.0"}, set())],
)
def test_cuda_version_gives_way_to_the_newer_variables(node, run_container, env, expected):
    assert open_gpus(run_container(env={"CUDA_VERSION": "9.0.176"} | env), node) == expected


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("video", {"video", "compute"}),
        ("ngx", {"ngx"}),
        ("graphics", {"graphics"}),
        ("display", {"display", "graphics"}),
        ("utility,all", {*LIBRARY_OF, "display"}),
    ],
)
def test_a_capability_brings_its_libraries_and_no_others(run_container, asked, expected):
    assert capabilities_of(run_container(env=asking_for("0", asked))) == expected


def test_the_operator_can_give_every_container_all_capabilities(run_container, with_policy):
    program = with_policy({"grant-all-capabilities": True})

    container = run_container(program=program, env=asking_for("0", "utility"))

    assert capabilities_of(container) == {*LIBRARY_OF, "display"}


def test_the_operator_can_withhold_capabilities(node, run_container, refuse, with_policy):
    program = with_policy({"allowed-capabilities": ["compute", "ngx"]})

    container = run_container(program=program, env=asking_for("0", "all"))

    assert capabilities_of(container) == {"compute", "ngx"}
    assert driver_version(container) == node.driver_version
    assert "allowed-capabilities" in refuse(program=program, env=asking_for("0", "video")).message


def test_fields_that_we_do_not_know_reach_the_runtime_of_a_started_container(node, run_container):
    def from_the_future(spec):
        spec["future"] = {"list": [1, None, "é"]}
        spec["linux"]["resources"]["future"] = 2**63 - 1

    container = run_container(env=asking_for("0"), edit=from_the_future)

    assert open_gpus(container, node) == {0}
    assert container.bundle.spec["future"] == {"list": [1, None, "é"]}
    assert container.bundle.spec["linux"]["resources"]["future"] == 2**63 - 1
