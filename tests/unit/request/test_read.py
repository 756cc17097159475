import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.model import RequestInput
from gpu_runtime.request.read import read_requested

DEVICES, CAPS, IMEX = "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_IMEX_CHANNELS"
MOUNTS = "/var/run/nvidia-container-devices"
EVERYTHING = "compute utility video graphics display ngx compat32"
ACCEPT = {"accept_volume_mounts": True}
SWARM = {"swarm_variables": ("A", "B")}
STRICT = {"accept_env_when_unprivileged": False}

FEATURES = {
    "mig-config": ("NVIDIA_MIG_CONFIG_DEVICES", "all"),
    "mig-monitor": ("NVIDIA_MIG_MONITOR_DEVICES", "all"),
    "gds": ("NVIDIA_GDS", "enabled"),
    "mofed": ("NVIDIA_MOFED", "enabled"),
    "nvswitch": ("NVIDIA_NVSWITCH", "enabled"),
    "gdrcopy": ("NVIDIA_GDRCOPY", "enabled"),
    "imex": (IMEX, "0"),
}


def read(env, mounted=(), *, privileged=False, source="/dev/null", warnings=None, **settings):
    mounts = tuple((source, f"{MOUNTS}/{name}") for name in mounted)
    asker = RequestInput(env=env, mounts=mounts, privileged=privileged)
    return read_requested(asker, Settings(**settings), [] if warnings is None else warnings).request


@pytest.mark.parametrize(
    ("env", "mounted", "options", "ids"),
    [
        ({}, [], {}, None),
        ({DEVICES: "void", CAPS: "nonsense", "NVIDIA_MIG_CONFIG_DEVICES": "0"}, [], {}, None),
        ({DEVICES: "none"}, [], {}, []),
        ({DEVICES: "0"}, ["1"], {}, ["0"]),
        ({DEVICES: "0"}, ["1", "2/"], ACCEPT, ["1", "2"]),
        ({DEVICES: "void"}, ["1"], ACCEPT, ["1"]),
        ({DEVICES: MOUNTS}, ["1"], ACCEPT, ["1"]),
        ({DEVICES: MOUNTS}, [], ACCEPT, None),
        ({}, ["MIG-GPU-ab/1/0"], ACCEPT, ["MIG-GPU-ab/1/0"]),
        ({DEVICES: "0"}, ["imex/1"], ACCEPT, ["0"]),
        ({}, ["1"], ACCEPT | {"source": "/var/lib/volumes/anonymous"}, None),
        ({}, ["../1"], ACCEPT, None),
        ({DEVICES: "all"}, ["1"], ACCEPT | STRICT, ["1"]),
        ({"A": "1", DEVICES: "0"}, [], {}, ["0"]),
        ({"B": "2", "A": "1", DEVICES: "0"}, [], SWARM, ["1", "2"]),
        ({"A": "", DEVICES: "0"}, [], SWARM, None),
        ({DEVICES: "0"}, [], SWARM, ["0"]),
        ({"A": "1"}, ["2"], SWARM | ACCEPT, ["2"]),
        ({"CUDA_VERSION": "8.0"}, [], {}, ["all"]),
        ({"CUDA_VERSION": "8.0", DEVICES: ""}, [], {}, None),
        ({"CUDA_VERSION": "8.0", DEVICES: "1"}, [], {}, ["1"]),
        ({"CUDA_VERSION": "12.0", "NVIDIA_REQUIRE_CUDA": "cuda>=12"}, [], {}, None),
    ],
)
def test_sources_and_their_precedence(env, mounted, options, ids):
    request = read(env, mounted, **options)
    assert (request and [each.text for each in request.ids]) == ids


@pytest.mark.parametrize("env", [{DEVICES: "all"}, {"A": "all"}, {"CUDA_VERSION": "8.0"}])
def test_the_environment_can_be_limited_to_privileged_containers(env):
    warnings = []
    assert read(env, privileged=True, warnings=warnings, **STRICT | SWARM).ids == (("all", "all"),)
    assert read(env, warnings=warnings, **STRICT | SWARM) is None
    assert ["lacks CAP_SYS_ADMIN" in each for each in warnings] == [True]


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        ({}, {}, "compute utility"),
        ({CAPS: ""}, {}, "compute utility"),
        ({CAPS: "graphics"}, {}, "graphics"),
        ({CAPS: " Video, ngx,"}, {}, "video ngx"),
        ({CAPS: "compute,all"}, {}, EVERYTHING),
        ({"CUDA_VERSION": "8.0"}, {}, EVERYTHING),
        ({"CUDA_VERSION": "8.0", CAPS: ""}, {}, "compute utility"),
        ({CAPS: "utility"}, {"grant_all_capabilities": True}, EVERYTHING),
        ({}, {"allowed_capabilities": ("utility", "video")}, "utility"),
        ({CAPS: "all"}, {"allowed_capabilities": ("utility", "video")}, "utility video"),
        ({}, {"grant_all_capabilities": True, "allowed_capabilities": ("video",)}, "video"),
    ],
)
def test_capabilities(env, settings, expected):
    assert read({DEVICES: "0", **env}, **settings).capabilities == set(expected.split())


@pytest.mark.parametrize("feature", FEATURES)
def test_the_operator_can_allow_ignore_or_refuse_a_feature(feature):
    variable, value = FEATURES[feature]
    warnings = []

    def granted(policy):
        settings = {feature.replace("-", "_"): policy}
        request = read({DEVICES: "0", variable: value}, privileged=True, warnings=warnings, **settings)
        return [*request.features, *("imex" for _ in request.imex_channels)]

    assert (granted("allow"), granted("ignore")) == ([feature], [])
    assert warnings == [f"{variable} is ignored, because features.{feature} is set to ignore."]
    with pytest.raises(Refusal, match=f"{variable} asks for {feature}, which this node forbids"):
        granted("refuse")


@pytest.mark.parametrize("value", ["", "1", "true", "Enabled", "disabled"])
def test_only_the_word_enabled_asks_for_a_feature(value):
    assert read({DEVICES: "0", "NVIDIA_GDS": value}, gds="refuse").features == set()


@pytest.mark.parametrize(
    ("value", "mounted", "options", "channels"),
    [
        ("3, 0,channel3,1048575", [], {}, (0, 3, 1048575)),
        ("all", [], {}, ()),
        ("1", ["imex/2"], {}, (1,)),
        ("1", ["imex/2"], ACCEPT, (2,)),
        ("1", ["0"], ACCEPT | STRICT, ()),
        ("1", ["0", "imex/2"], ACCEPT | STRICT, (2,)),
    ],
)
def test_imex_channels(value, mounted, options, channels):
    assert read({DEVICES: "0", IMEX: value}, mounted, **options).imex_channels == channels


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        ({DEVICES: MOUNTS}, {}, "requests.accept-volume-mounts"),
        ({CAPS: "compute,cuda"}, {}, "'cuda', which is not a capability"),
        ({CAPS: "none"}, {}, "'none', which is not a capability"),
        ({CAPS: "video"}, {"allowed_capabilities": ("utility",)}, "this node allows only utility"),
        ({"NVIDIA_MIG_CONFIG_DEVICES": "all"}, {}, "needs CAP_SYS_ADMIN"),
        ({"NVIDIA_MIG_MONITOR_DEVICES": "0"}, {"privileged": True}, "its only valid value is all"),
        ({"NVIDIA_MIG_CONFIG_DEVICES": "all", DEVICES: "0:1"}, {"privileged": True}, "covers whole GPUs"),
        *[({IMEX: value}, {}, "a number from 0 to 1048575") for value in ("1048576", "-1", "../0")],
    ],
)
def test_refusals(env, options, cause):
    with pytest.raises(Refusal, match=cause):
        read({DEVICES: "0", **env}, **options)
