"""NVIDIA_REQUIRE_*, on A100s (brand nvidia, arch 8.0) with driver 550.163.01 and CUDA 12.4."""

import pytest

from tests.harness.inspection import open_gpus
from tests.harness.specs import asking_for

TOO_NEW = asking_for("0") | {"NVIDIA_REQUIRE_CUDA": "cuda>=99"}


@pytest.mark.parametrize(
    "env",
    [
        {"NVIDIA_REQUIRE_CUDA": "cuda>=12.4", "NVIDIA_REQUIRE_ARCH": "arch=8.0", "NVIDIA_REQUIRE_X": ""},
        {"NVIDIA_REQUIRE_CUDA": "cuda>=12.10 brand=tesla,driver>=550 BRAND=Nvidia,driver>=550,driver<551"},
        {"NVIDIA_REQUIRE_JETPACK": "csv-mounts=all"},
        {"NVIDIA_REQUIRE_CUDA": "cuda>=99", "NVIDIA_DISABLE_REQUIRE": "1"},
    ],
    ids=["all hold", "a later alternative holds", "JetPack's is no expression", "disabled"],
)
def test_an_image_whose_requirements_hold_starts(node, run_container, env):
    assert open_gpus(run_container(env=asking_for("0") | env), node) == {0}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=99"}, "cuda>=99"),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=99", "NVIDIA_DISABLE_REQUIRE": "yes"}, "cuda>=99"),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12", "NVIDIA_REQUIRE_ARCH": "arch>=9.0"}, "NVIDIA_REQUIRE_ARCH"),
        ({"NVIDIA_REQUIRE_DRIVER": "driver<=550"}, "driver<=550"),
        ({"NVIDIA_REQUIRE_BRAND": "brand!=nvidia"}, "brand!=nvidia"),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=.0"}, "a number is missing"),
        ({"CUDA_VERSION": "13.0.1"}, "cuda>=13.0"),
    ],
)
def test_an_image_whose_requirements_fail_is_refused(refuse, env, words):
    assert words in refuse(env=asking_for("0") | env).message


def test_the_refusal_shows_what_the_node_has_and_the_nearest_alternative(node, refuse):
    alternatives = [
        "cuda>=13.0,brand=tesla",
        "brand=tesla,driver>=570,driver<571",
        "brand=nvidia,driver>=535,driver<536",
        "brand=nvidia,driver>=570,driver<571",
    ]

    message = refuse(env=asking_for("0") | {"NVIDIA_REQUIRE_CUDA": " ".join(alternatives)}).message

    for words in (f"cuda {node.cuda_version}", f"driver {node.driver_version}", "brand nvidia"):
        assert words in message
    assert [each for each in alternatives if each in message] == alternatives[-1:]


def test_with_no_gpu_only_the_driver_is_checked(run_container, refuse):
    container = run_container(env=asking_for("none") | {"NVIDIA_REQUIRE_GPU": "brand=tesla,arch>=99"})

    assert container.dlopen("libcuda.so.1")
    assert "cuda>=99" in refuse(env=TOO_NEW | asking_for("none")).message


def test_the_operator_can_turn_the_check_off(node, install, runtime, run_container):
    lenient = install(runtime.path, {"requests": {"check-requirements": False}})

    assert open_gpus(run_container(program=lenient.path, env=TOO_NEW), node) == {0}


@pytest.mark.private
@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"NVIDIA_REQUIRE_CUDA": "cuda>=99"}, "it needs 'cuda>=99'"), ({"CUDA_VERSION": "x"}, "is no version")],
)
def test_under_warn_a_container_starts_and_the_log_says_what_it_lacks(
    node, launcher, run_container, variables, cause
):
    launcher.configure({"requests": {"check-requirements": "warn"}})

    container = run_container(env={"NVIDIA_VISIBLE_DEVICES": "0"} | variables)

    assert open_gpus(container, node) == {0}
    assert any(
        cause in record.get("message", "") for record in launcher.records() if record["event"] == "warning"
    )
