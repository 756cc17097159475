"""The launcher repeats three of Python's decisions in shell. It may ask Python needlessly, but never skip it."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config import load
from gpu_runtime.config.settings import Settings
from gpu_runtime.install import launchers
from gpu_runtime.oci import cmdline
from gpu_runtime.oci.spec import read_request_input
from gpu_runtime.request.read import read_requested
from gpu_runtime.request.sources import MOUNT_DIR
from tests.harness.prerequisites import lacking

SEED = 1
# Stands in for Python. For `refresh` it notes the configuration that the shell is watching.
STAND_IN = """#!/bin/sh
case $2 in refresh) printf %s "$4" >"${0%/*}/watched" ;; *) printf python ;; esac
"""


@pytest.fixture(params=["sh", pytest.param("bash", marks=pytest.mark.exhaustive)])
def shell(request):
    return shutil.which(request.param)


@pytest.fixture
def launcher(write_launchers, tmp_path, monkeypatch):
    """Writes a wrapper for some settings, whose Python and system-wide files are in the test's directory."""
    python = tmp_path / "python"
    python.write_text(STAND_IN)
    python.chmod(0o755)
    monkeypatch.setattr(launchers, "python_command", lambda module: [str(python)])
    monkeypatch.setattr(load, "SYSTEM_CONFIG", str(tmp_path / "system.yaml"))
    monkeypatch.setattr(load, "NVIDIA_CONFIG", str(tmp_path / "incumbent.toml"))
    return lambda **fields: write_launchers(**fields) / "gpu-runtime"


def reached(command, cwd):
    """Says who got the call: "runtime" or "python"."""
    return subprocess.check_output(command, cwd=cwd, env={"HOME": "/nonexistent"}, text=True)


def write_spec(bundle, text):
    bundle.mkdir(exist_ok=True)
    (bundle / "config.json").write_text(text)


BUNDLES = ["one", "two", "create", "-b"]


def random_call(chance):
    def flags(value_flags, switches):
        words = []
        for _ in range(chance.randrange(4)):
            name = chance.choice([*value_flags, *switches])
            flag = ("-" if (len(name) == 1) != (chance.random() < 0.05) else "--") + name
            value = chance.choice([*BUNDLES, "", "state", "--bundle"])
            words += [flag] if name in switches else chance.choice([[flag, value], [f"{flag}={value}"]])
        return words

    def verb_flags():
        return flags([*cmdline.VERB_VALUE_FLAGS, *["b", "bundle"] * 5], cmdline.VERB_SWITCHES)

    verb = chance.choice([*cmdline.CREATING_VERBS * 3, "state", "exec", "from-the-future"])
    container = chance.choice(["ID", *BUNDLES])
    words = [
        *flags(cmdline.GLOBAL_VALUE_FLAGS, cmdline.GLOBAL_SWITCHES),
        verb,
        *verb_flags(),
        container,
        *verb_flags(),
    ]
    if chance.random() < 0.3:
        oddity = chance.choice(
            ["--", "-", "", "-bone", "--dry-run", "--new", "-f", "--config", "-h", "run", "--root"]
        )
        words.insert(chance.randrange(len(words) + 1), oddity)
    return words


def test_a_call_that_creates_from_a_requesting_bundle_reaches_python(launcher, shell, tmp_path):
    wrapper, chance, skipped = launcher(), random.Random(SEED), 0
    for name in (".", *BUNDLES):
        write_spec(tmp_path / name, "{}")
    for _ in range(200):
        words = random_call(chance)
        call = cmdline.parse_call(words)
        if reached([shell, wrapper, *words], tmp_path) == "python":
            continue
        assert not call.dry_run and not call.mistake, words
        if call.creates:
            skipped += 1
            # Only the spec that Python would read asks for a GPU, so the shell must have chosen the same.
            spec = tmp_path / call.bundle / call.spec_name
            assert spec.exists(), words
            spec.write_text('["NVIDIA_VISIBLE_DEVICES=0"]')
            assert reached([shell, wrapper, *words], tmp_path) == "python", words
            spec.write_text("{}")
    assert skipped > 30


VARIABLES = [
    *(f"NVIDIA_VISIBLE_DEVICES={value}" for value in ("void", "void", "", "", "all", "none", "void,0", " ")),
    *["CUDA_VERSION=9.0"] * 4,
    *(
        "CUDA_VERSION=",
        "NVIDIA_REQUIRE_CUDA=cuda>=9.0",
        "DOCKER_RESOURCE_GPU=0",
        "GPU\u00e9=0",
        "PS1=[a] && <b>",
    ),
    'QUOTED="NVIDIA_VISIBLE_DEVICES=void',
]


def random_spec(chance):
    def some(choices, most):
        return chance.choices(choices, k=chance.randrange(most + 1))

    members = [("env", some(VARIABLES, 3)), ("args", some(VARIABLES, 1))]
    names = ["cdi.k8s.io/gpu", "example.com/devices", "other", "other"]
    destinations = [f"{MOUNT_DIR}/0", f"/{MOUNT_DIR}/./1", "/data", "/data"]
    return {
        "annotations": {name: chance.choice(["nvidia.com/gpu=0", *VARIABLES[:1]]) for name in some(names, 1)},
        "process": dict(chance.sample(members, 2)),
        "mounts": [{"source": "/dev/null", "destination": path} for path in some(destinations, 1)],
    }


def spelt(spec, chance):
    """Writes JSON as one encoder or another would: Go's escapes <, > and &, and Gson's also =."""
    text = json.dumps(spec, indent=chance.choice([None, "\t"]), ensure_ascii=chance.random() < 0.5)
    for character in chance.choice(["", "", "<>&", "<>&", "<>&=", "_", "-."]):
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.replace("/", "\\/") if chance.random() < 0.2 else text


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {
            "accept_volume_mounts": True,
            "swarm_variables": ("DOCKER_RESOURCE_GPU", "GPU\u00e9"),
            "cdi_annotation_prefixes": ("example.com/",),
        },
    ],
    ids=["defaults", "more sources"],
)
def test_a_spec_with_a_request_reaches_python(launcher, shell, tmp_path, fields):
    wrapper, chance, skipped = launcher(**fields), random.Random(SEED), 0
    for _ in range(200):
        spec = random_spec(chance)
        write_spec(tmp_path, text := spelt(spec, chance))
        if reached([shell, wrapper, "create", "ID"], tmp_path) == "runtime":
            skipped += 1
            try:
                assert read_requested(read_request_input(spec), Settings(**fields), []).is_empty, text
            except Refusal:
                pytest.fail(f"Python would have refused {text}")
    assert skipped > 15


@pytest.mark.parametrize(
    "env", [[], ["CMD=a && b > c"], ["CUDA_VERSION=12.4", "PATH=/bin", "NVIDIA_VISIBLE_DEVICES=void"]]
)
def test_usual_specs_with_no_request_skip_python(launcher, shell, tmp_path, env):
    write_spec(
        tmp_path, json.dumps({"process": {"env": env}}).replace("&", "\\u0026").replace(">", "\\u003e")
    )
    assert reached([shell, launcher(), "create", "ID"], tmp_path) == "runtime"


@pytest.mark.parametrize(
    "text",
    [
        '{"process": {"args": ["env", "NVIDIA_VISIBLE_DEVICES=void"], "env": ["CUDA_VERSION=9.0"]}}',
        '{"annotations": {"a": "NVIDIA_VISIBLE_DEVICES=void"}, "process": {"env": ["CUDA_VERSION=9.0"]}}',
        '{"hooks": {"poststop": [{"env": ["NVIDIA_VISIBLE_DEVICES="]}]}, "process": {"env": ["CUDA_VERSION=9.0"]}}',
        r'{"process": {"env": ["CUDA_VERSION=9.0", "QUOTED=\"NVIDIA_VISIBLE_DEVICES=void"]}}',
        r'{"process": {"env": ["NVIDIA_VISIBLE_DEVICES\u003d0"]}}',
    ],
)
def test_neither_a_void_elsewhere_nor_an_escape_hides_a_request(launcher, shell, tmp_path, text):
    write_spec(tmp_path, text)
    assert reached([shell, launcher(), "create", "ID"], tmp_path) == "python"


def test_the_most_swarm_variables_make_a_short_launcher_that_misses_none(launcher, shell, tmp_path):
    names = tuple(f"DOCKER_RESOURCE_GPU_{number}" for number in range(4096))
    usual_size = launcher().stat().st_size
    wrapper = launcher(swarm_variables=names)

    assert wrapper.stat().st_size < usual_size + 4096
    for name, expected in ((names[0], "python"), (names[-1], "python"), ("OTHER", "runtime")):
        write_spec(tmp_path, json.dumps({"process": {"env": [f"{name}=0"]}}))
        assert reached([shell, wrapper, "create", "ID"], tmp_path) == expected


FIND_CONFIG = """
import json, os, sys
from gpu_runtime.config import load
load.SYSTEM_CONFIG, load.NVIDIA_CONFIG = sys.argv[1:]
for line in sys.stdin:
    os.environ.clear()
    os.environ.update(json.loads(line))
    print(load.find_config(), flush=True)
"""


@pytest.mark.parametrize(
    "prefix", [[], ["unshare", "--map-root-user"]], ids=["as we are", "in a user namespace"]
)
def test_the_shell_watches_the_configuration_that_python_reads(launcher, shell, tmp_path, prefix):
    if subprocess.run([*prefix, "true"], check=False).returncode:
        lacking("user namespaces are not allowed")
    wrapper, chance = launcher(), random.Random(SEED)
    (tmp_path / "runc").unlink()  # so that the shell always asks, and thereby tells what it found
    system = [load.SYSTEM_CONFIG, load.NVIDIA_CONFIG]
    own = [tmp_path / directory / "gpu-runtime/config.yaml" for directory in ("home/.config", "xdg")]
    choices = {
        "HOME": [None, "", "home", *[f"{tmp_path}/home"] * 3],
        "XDG_CONFIG_HOME": [None, None, "", "xdg", f"{tmp_path}/xdg"],
        "GPU_RUNTIME_CONFIG": [*[None] * 6, "", "/named.yaml", "named.yaml"],
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen([*prefix, sys.executable, "-c", FIND_CONFIG, *system], **pipes) as python:
        for _ in range(80):
            for path in map(tmp_path.joinpath, [*system, *own]):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                if target := chance.choice([None, None, wrapper, "/dangling"]):
                    path.symlink_to(target)
            env = {name: value for name in choices if (value := chance.choice(choices[name])) is not None}
            print(json.dumps(env), file=python.stdin, flush=True)
            in_force = python.stdout.readline().rstrip("\n")
            subprocess.check_output([*prefix, shell, wrapper, "state"], cwd=tmp_path, env=env)
            watched = (tmp_path / "watched").read_text()
            # For "?" the shell keeps nothing, and asks Python at each call.
            assert watched == "?" or (watched and os.path.join(tmp_path, watched)) == in_force, env
