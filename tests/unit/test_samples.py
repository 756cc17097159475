"""Files from real machines and images, which are kept beside the checkout."""

import pytest

from gpu_runtime.config.parse import parse_config
from gpu_runtime.node import procfs
from gpu_runtime.request.model import Requirement
from gpu_runtime.request.requirements import Facts, satisfying_alternative
from tests.harness.prerequisites import shared_path

UUID = "GPU-00000000-0000-4000-8000-000000000001"

VERSIONS = {
    "proc-version/open-515.57-de.txt": "515.57",
    "proc-version/open-565.57.01.txt": "565.57.01",
    "proc-version/open-jetson-35.3.1.txt": "35.3.1",
    "proc-version/proprietary-384.98.txt": "384.98",
    "proc-version/proprietary-470.86.txt": "470.86",
    "proc-version/proprietary-550.90.07.txt": "550.90.07",
    "proc-version/proprietary-580.173.02.txt": "580.173.02",
}

GPUS = {
    "proc-gpu-information/gtx650-no-minor.txt": ("0000:04:00.0", "GeForce GTX 650", UUID, None, False),
    "proc-gpu-information/gtx980-unknown-uuid.txt": ("0000:00:05.0", "GeForce GTX 980", None, 0, False),
    "proc-gpu-information/l4.txt": ("0000:70:00.0", "NVIDIA L4", UUID, 0, False),
    "proc-gpu-information/v100.txt": ("0000:06:00.0", "Tesla V100-SXM2-16GB", UUID, 0, False),
}

# How many fields there are, and those that matter to us.
FIELDS = {
    "proc-params/params-2023.txt": (
        37,
        {
            "ModifyDeviceFiles": "1",
            "DeviceFileUID": "0",
            "DeviceFileGID": "0",
            "DeviceFileMode": "438",
            "ExcludedGpus": "",
        },
    ),
    "mig/capabilities-mig-config.txt": (
        3,
        {"DeviceFileMinor": "1", "DeviceFileMode": "256", "DeviceFileModify": "1"},
    ),
    "mig/capabilities-mig-monitor.txt": (
        3,
        {"DeviceFileMinor": "2", "DeviceFileMode": "292", "DeviceFileModify": "1"},
    ),
}

FIRST_MINORS = {
    "gpu0/gi0/access": 3,
    "gpu0/gi0/ci0/access": 4,
    "gpu0/gi0/ci1/access": 5,
    "gpu0/gi0/ci2/access": 6,
}
MINORS = {
    "mig/mig-minors-excerpt-dra.txt": {
        **FIRST_MINORS,
        "gpu3/gi3/ci3/access": 439,
        "gpu3/gi3/ci4/access": 440,
        "gpu3/gi3/ci5/access": 441,
        "gpu6/gi11/ci5/access": 918,
        "gpu6/gi11/ci6/access": 919,
        "gpu6/gi11/ci7/access": 920,
    },
    "mig/mig-minors-excerpt-guide.txt": {
        "config": 1,
        "monitor": 2,
        **FIRST_MINORS,
        "gpu31/gi14/ci6/access": 4321,
        "gpu31/gi14/ci7/access": 4322,
    },
}

# A node's CUDA version, driver and brand -> the alternative that admits it.
REQUIREMENTS = {
    "require-cuda/cuda-10.0.txt": {
        ("10.0", "410.48", "GeForce"): "cuda>=10.0",
        ("9.0", "384.98", "Tesla"): "brand=tesla,driver>=384,driver<385",
        ("9.0", "384.98", "GeForce"): None,
        ("9.1", "390.12", "Tesla"): None,
    },
    "require-cuda/cuda-11.8.0.txt": {
        ("12.4", "550.163.01", "GeForce"): "cuda>=11.8",
        ("11.4", "470.86", "TitanRTX"): "brand=titanrtx,driver>=470,driver<471",
        ("11.4", "470.86", "GRID"): None,
        ("11.7", "515.57", "Tesla"): None,
    },
    "require-cuda/cuda-12.0.0.txt": {
        ("12.0", "525.60.13", "Nvidia"): "cuda>=12.0",
        ("11.0", "450.80.02", "Tesla"): "brand=tesla,driver>=450,driver<451",
        ("11.8", "520.61.05", "TitanRTX"): "brand=titanrtx,driver>=520,driver<521",
        ("11.0", "450.80.02", "GeForce"): None,
        ("11.5", "495.29.05", "Tesla"): None,
    },
}

# The values, and the keys that are remarked on.
CONFIGS = {
    "toolkit-config/opensuse-2022.toml": (
        {
            "requests.check-requirements": True,
            "load-kernel-modules": True,
            "log-file": "/var/log/nvidia-container-runtime.log",
        },
        ["nvidia-container-cli.user"],
    ),
    "toolkit-config/ubuntu-1.18.1-head.toml": (
        {
            "requests.check-requirements": True,
            "requests.allowed-capabilities": (
                "compat32",
                "compute",
                "display",
                "graphics",
                "ngx",
                "utility",
                "video",
            ),
            "load-kernel-modules": True,
            "driver-root": "/run/nvidia/driver",
            "runtimes": ("docker-runc", "runc", "crun"),
            "cdi-annotation-prefixes": ("cdi.k8s.io/",),
            "cdi-spec-dirs": ("/etc/cdi", "/var/run/cdi"),
        },
        [],
    ),
}


def sample(name):
    return (shared_path("samples") / name).read_text()


def test_every_sample_has_an_expectation():
    samples = shared_path("samples")
    folders = ("proc-version", "proc-gpu-information", "proc-params", "mig", "require-cuda", "toolkit-config")
    present = {f"{folder}/{path.name}" for folder in folders for path in (samples / folder).iterdir()}
    assert present == {*VERSIONS, *GPUS, *FIELDS, *MINORS, *REQUIREMENTS, *CONFIGS}


@pytest.mark.parametrize("name", VERSIONS)
def test_driver_versions(name):
    assert procfs.parse_driver_version(sample(name)) == VERSIONS[name]


@pytest.mark.parametrize("name", GPUS)
def test_gpu_information(name):
    gpu = procfs.parse_information(sample(name))
    assert (gpu.bus_id, gpu.model, gpu.uuid, gpu.minor, gpu.excluded) == GPUS[name]


@pytest.mark.parametrize("name", FIELDS)
def test_parameters_and_capability_files(name):
    fields = procfs.parse_fields(sample(name))
    assert (len(fields), {key: fields.get(key) for key in FIELDS[name][1]}) == FIELDS[name]


@pytest.mark.parametrize("name", MINORS)
def test_mig_minors(name):
    assert procfs.parse_mig_minors(sample(name)) == MINORS[name]


@pytest.mark.parametrize("name", REQUIREMENTS)
def test_requirements_of_cuda_images(name):
    requirement = Requirement("NVIDIA_REQUIRE_CUDA", sample(name))
    for (cuda, driver, brand), alternative in REQUIREMENTS[name].items():
        facts = Facts(cuda=cuda, driver=driver, arch="7.0", brand=brand)
        assert satisfying_alternative(requirement, facts) == alternative


@pytest.mark.parametrize("name", CONFIGS)
def test_toolkit_configurations(name):
    parsed = parse_config(name, sample(name).encode())
    assert (parsed.values, [note.split()[0] for note in parsed.notes]) == CONFIGS[name]
