"""`gpu-runtime-ctl cdi`, from outside, on simulated nodes."""

import json
import os
import subprocess

import jsonschema
import pytest
import yaml
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7

from tests.harness.launchers import CTL
from tests.harness.prerequisites import shared_path
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.private, pytest.mark.node("h100-mig")]


@pytest.fixture
def path(node, workdir):
    with node.config.open("a") as config:
        config.write(f"cdi-spec-dirs: [{workdir}/cdi]\n")
    return workdir / "cdi/gpus.yaml"


@pytest.fixture
def cdi(node, path):
    env = os.environ | {"GPU_RUNTIME_CONFIG": str(node.config)}
    return lambda *words: subprocess.run([CTL, "cdi", *words], env=env, capture_output=True, text=True)


def test_the_spec_has_every_name_one_hook_and_the_version_that_every_engine_reads(cdi, node):
    spec = yaml.safe_load(cdi("generate").stdout)

    migs = [(gpu, mig) for gpu in node.gpus for mig in gpu.mig_devices]
    assert {device["name"] for device in spec["devices"]} == {
        "all",
        "none",
        *(name for gpu in node.gpus for name in (str(gpu.index), gpu.uuid)),
        *(name for gpu, mig in migs for name in (f"{gpu.index}:{mig.index}", mig.uuid)),
    }
    assert (spec["cdiVersion"], spec["kind"]) == ("0.5.0", "nvidia.com/gpu")
    assert json.dumps(spec).count("hookName") == 1
    assert spec["containerEdits"]["env"] == ["NVIDIA_VISIBLE_DEVICES=void"]
    assert json.loads(cdi("generate", "--format", "json").stdout) == spec


@pytest.mark.parametrize("version", ["0.5.0", "1.0.0"])
def test_the_spec_validates_against_the_cdi_schema(cdi, version):
    schemas = {file.name: json.loads(file.read_text()) for file in shared_path("schemas/cdi").glob("*.json")}
    registry = Registry().with_resources((name, Resource(schema, DRAFT7)) for name, schema in schemas.items())
    spec = yaml.safe_load(cdi("generate", "--cdi-version", version).stdout)

    assert list(jsonschema.Draft7Validator(schemas["schema.json"], registry=registry).iter_errors(spec)) == []


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (
            lambda node: (node.install_driver("555.42.02"), node.load_driver("555.42.02")),
            "555.42.02 is loaded",
        ),
        pytest.param(
            lambda node: node.load_driver(node.driver_version, new_majors=True),
            "is now",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            lambda node: node.set_mig(1, ["7g.80gb"]), "no longer exists", marks=pytest.mark.exhaustive
        ),
        pytest.param(
            lambda node: node.set_mig(0, ["7g.80gb"]), "lacks MIG device 0:0", marks=pytest.mark.exhaustive
        ),
        (lambda node: node.load_driver(None), "no NVIDIA driver"),
    ],
)
@pytest.mark.matrix
def test_validate_finds_a_stale_spec(cdi, node, path, change, finding):
    cdi("generate", "--output", path)
    assert (cdi("validate").returncode, "nvidia.com/gpu=1:0" in cdi("list").stdout.split()) == (0, True)

    change(node)

    result = cdi("validate", "--json")
    (verdict,) = json.loads(result.stdout)["specs"]
    assert (result.returncode, verdict["status"]) == (1, "stale")
    assert finding in " ".join(verdict["problems"])


def test_generate_does_not_write_beside_a_spec_that_it_would_cancel(cdi, path):
    cdi("generate", "--output", path)

    result = cdi("generate", "--output", path.with_name("second.json"))

    assert result.returncode == 1
    assert f"{path} already defines" in result.stderr
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.exhaustive
def test_watch_follows_a_late_driver_an_upgrade_mig_and_an_unload(cdi, node, path):
    node.load_driver(None)
    env = os.environ | {"GPU_RUNTIME_CONFIG": str(node.config)}
    command = [CTL, "cdi", "watch", "--output", path, "--interval", "0.05"]

    def holds(text):
        try:
            content = path.read_text()
        except FileNotFoundError:
            return False
        # Whenever the file is there, it is whole.
        assert "hookName" in content
        return text in content

    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert any(
                "driver is not loaded" in json.loads(line).get("message", "") for line in watcher.stderr
            )
            assert not path.exists()

            node.load_driver("550.163.01")
            wait_for(lambda: holds("libcuda.so.550.163.01"))

            node.install_driver("555.42.02")
            node.load_driver("555.42.02")
            wait_for(lambda: holds("libcuda.so.555.42.02"))

            node.set_mig(0, ["3g.40gb", "3g.40gb"])
            wait_for(lambda: holds(node.gpus[0].mig_devices[1].uuid))
            assert cdi("validate").returncode == 0

            path.unlink()
            wait_for(lambda: holds("0:1"))
            node.load_driver(None)
            wait_for(lambda: not path.exists())
        finally:
            watcher.terminate()
    assert watcher.returncode == 0
