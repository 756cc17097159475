import codecs
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.keys import KEYS
from gpu_runtime.config.load import load_settings
from gpu_runtime.config.parse import parse_config, valid_part
from gpu_runtime.config.settings import Settings
from tests.unit.properties import mutations, seeded

# Key -> a value as it is written, that value as it is read, and a wrong one.
EXAMPLES = {
    "runtimes": ("[crun, /opt/runc]", ("crun", "/opt/runc"), "[]"),
    "driver-root": ("/run/nvidia/driver/", "/run/nvidia/driver", "driver"),
    "dev-root": ("//a/../b", "/b", "1"),
    "host-root": ("/host", "/host", "~"),
    "state-dir": ("STATE", "STATE", "~/state"),
    "log-file": ("/var/log/gpus", "/var/log/gpus", "true"),
    "driver-ldcache": ("/opt/etc/ld.so.cache", "/opt/etc/ld.so.cache", "ld.so.cache"),
    "library-dirs": ("/opt/lib", ("/opt/lib",), "[lib]"),
    "cdi-spec-dirs": ("[/opt/cdi]", ("/opt/cdi",), "[cdi]"),
    "cdi-annotation-prefixes": ("[]", (), "7"),
    "cdi-allowed-kinds": ("['*']", ("*",), "[1]"),
    "load-kernel-modules": ("false", False, "0"),
    "create-device-nodes": ("no", False, "never"),
    "create-imex-channels": ("false", False, "0"),
    "sharing.policy": ("exclusive", "exclusive", "private"),
    "sharing.hide-names": ("true", True, "1"),
    "sharing.indices-as-counts": ("true", True, "1"),
    "kubernetes.allocation-policy": ("enforce", "enforce", "deny"),
    "kubernetes.exempt-workloads": ("[gpu/dcgm, a/b.c/d]", ("gpu/dcgm", "a/b.c/d"), "[gpu/dcgm-*]"),
    "kubernetes.exempt-namespaces": ("[gpu-system]", ("gpu-system",), "[1]"),
    "kubernetes.checkpoint": ("/srv/checkpoint", "/srv/checkpoint", "checkpoint"),
    "kubernetes.root-dir": ("/srv/kubelet", "/srv/kubelet", "kubelet"),
    "device-groups": ("False", False, "[]"),
    "nvml-timeout": ("2.5", 2.5, ".nan"),
    "data-dir": ("/srv/data", "/srv/data", "data"),
    "keep-driver": ("true", True, "1"),
    "keep-driver-dir": ("/srv/kept", "/srv/kept", "kept"),
    "linker-cache": ("merge", "merge", "both"),
    "ldconfig": ("/opt/ldconfig", "/opt/ldconfig", "ldconfig"),
    "ldconfig-timeout": ("5", 5, "0"),
    "csv.dir": ("/srv/lists", "/srv/lists", "lists"),
    "csv.files": ("[/srv/a.csv]", ("/srv/a.csv",), "[a.csv]"),
    "csv.ignore-patterns": ("['**/libv4l*']", ("**/libv4l*",), "['']"),
    "csv.compat-dir": ("/opt/compat", "/opt/compat", "compat"),
    "cuda-compat": ("off", False, "'false'"),
    "requests.accept-env-when-unprivileged": ("false", False, ""),
    "requests.accept-volume-mounts": ("true", True, "1"),
    "requests.swarm-variables": ("[DOCKER_RESOURCE_GPU]", ("DOCKER_RESOURCE_GPU",), "['']"),
    "requests.allowed-capabilities": ("[compute, video]", ("compute", "video"), "[cuda]"),
    "requests.grant-all-capabilities": ("true", True, "all"),
    "requests.check-requirements": ("warn", "warn", "1"),
    "requests.accept-engine-requests": ("true", True, "warn"),
    **{
        f"features.{name}": ("refuse", "refuse", "off")
        for name in ("mig-config", "mig-monitor", "imex", "gds", "mofed", "nvswitch", "gdrcopy")
    },
}

YAML = "# caf\u00e9 \u6f22\ndriver-root: /driver\nrequests:\n  accept-volume-mounts: true\n"
TOML = (
    "# caf\u00e9 \u6f22\naccept-nvidia-visible-devices-as-volume-mounts = true\n"
    '[nvidia-container-cli]\nroot = "/driver"\n'
)
VALUES = {"driver-root": "/driver", "requests.accept-volume-mounts": True}


def setting(key, value):
    return key.replace(".", ":\n  ") + f": {value}\n"


def refusal(text, name="config.yaml"):
    with pytest.raises(Refusal, match=f"the configuration /etc/{name} is not valid") as caught:
        parse_config(f"/etc/{name}", text.encode())
    return str(caught.value)


def test_every_key_has_an_example():
    assert set(EXAMPLES) == set(KEYS), "give each setting a row in EXAMPLES, above"


@pytest.mark.parametrize("key", EXAMPLES)
def test_a_key_sets_its_own_field(tmp_path, key):
    state = str(tmp_path / "state")
    written, value, _ = (state if each == "STATE" else each for each in EXAMPLES[key])
    path = tmp_path / "config.yaml"
    path.write_text("".join(setting(*each) for each in {"state-dir": state, key: written}.items()))
    field = KEYS[key].field
    assert getattr(load_settings(str(path)), field) == value != getattr(Settings(), field)


@pytest.mark.parametrize("key", EXAMPLES)
def test_a_wrong_value_is_refused_by_its_key(key):
    assert re.search(rf"{key}(\[0\])? must be ", refusal(setting(key, EXAMPLES[key][2])))


@pytest.mark.parametrize("value", ["", "none", "false", "/dev/null"])
def test_the_log_can_be_turned_off(value):
    assert parse_config("config.yaml", f"log-file: {value}".encode()).values == {"log-file": ""}


@pytest.mark.parametrize("text", ["", "# nothing\n", "version: 1\n", "requests:\n  # nothing\n"])
def test_a_file_may_set_nothing(text):
    assert parse_config("config.yaml", text.encode()).values == {}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("driver_root", "driver-root"),
        ("Driver-Root", "driver-root"),
        ("runtime", "runtimes"),
        ("request", "requests"),
        ("accept-volume-mounts", "requests.accept-volume-mounts"),
        ("requests.imex", "features.imex"),
        ("features.gdrcpy", "features.gdrcopy"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(typed, meant):
    assert f"there is no key '{typed}' (did you mean {meant}?)" in refusal(setting(typed, "x"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("zzzz: 1", "there is no key 'zzzz'. Correct"),
        ("version: 2", "it has version '2'"),
        ("driver-root:/driver", "with a space after the colon"),
        ("requests: true", "requests must be a section"),
        ("features.imex: allow\nfeatures:\n  imex: refuse", "features.imex is set twice"),
        ("features:\n\timex: refuse", "line 2: it has a tab"),
        ("features:\n  imex:", "but it is empty"),
        ("features:\n  imex: off", "but it is false"),
        ('cuda-compat: "false"', "must be true or false, but it is the text 'false'"),
        ("cuda-compat: 0", "but it is the number 0"),
        ("version:\xa01\nhost-root: /", r"in 'host-root: /', after 'version:\xa01'"),
        ("features:\n  imex:\xa0refuse", "features must be a section"),
        ("```yaml\nhost-root: /\n```", "in '```yaml'"),
    ],
)
def test_a_refusal_names_the_cause(text, cause):
    assert cause in refusal(text)


@pytest.mark.parametrize(
    "mistake",
    [
        "zzz: 1",
        "ldconfig: 1",
        "features: 1",
        "version: 2",
        "\ta: 1",
        "a 1\nb: 2",
        "a: 'b",
        "a: [b\n",
        "a: [b,\n c,\n\n",
        "driver-root: /b",
    ],
)
def test_the_valid_keys_of_a_refused_file_can_still_be_had(mistake):
    refusal(YAML + mistake)
    assert valid_part((YAML + mistake).encode()).values == VALUES


SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "trailing-spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no-final-newline": lambda text: text.rstrip().encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text"), [("c.yaml", YAML), ("c.toml", TOML)], ids=["yaml", "toml"])
def test_a_file_means_the_same_however_it_was_saved(name, text, saved):
    assert parse_config(name, SAVED[saved](text)).values == VALUES


@pytest.mark.parametrize("name", ["CONFIG.TOML", "config.toml.bak", "config.toml.yaml", "a.toml/config"])
def test_the_files_name_gives_its_format(name):
    text = TOML if name in ("CONFIG.TOML", "config.toml.bak") else YAML
    assert parse_config(name, text.encode()).values == VALUES


@seeded
@pytest.mark.parametrize(("name", "text"), [("c.yaml", YAML), ("c.toml", TOML)], ids=["yaml", "toml"])
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(name, text, data):
    patches = st.sampled_from([bytes([each]) for each in b"\n\t :=-[]{}\"'&*!?.#0\xff"])
    try:
        parsed = parse_config(name, data.draw(mutations(text.encode(), patches)))
    except Refusal as error:
        assert name in str(error)
    else:
        assert set(parsed.values) <= set(KEYS)
