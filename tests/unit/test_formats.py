"""The parsers, on tests/fixtures. test_samples.py makes the same checks on files from real machines."""

import pytest

from gpu_runtime.config.parse import parse_config
from gpu_runtime.node import procfs
from gpu_runtime.request.model import Requirement
from gpu_runtime.request.requirements import Facts, satisfying_alternative
from tests.harness.prerequisites import FIXTURES

UUID = "GPU-5f1c9a70-2b3d-4e68-91aa-0c7d3e5b8f24"

VERSIONS = {
    "proc-version/open.txt": "570.86.10",
    "proc-version/open-jetson.txt": "35.4.1",
    "proc-version/open-localised-no-builder.txt": "520.56.06",
    "proc-version/proprietary-first-line-only.txt": "535.183.01",
    "proc-version/proprietary-two-parts.txt": "390.157",
}

# The address, model, UUID and minor, and whether the GPU is excluded.
GPUS = {
    "proc-gpu-information/current.txt": ("0000:c1:00.0", "NVIDIA H100 PCIe", UUID, 3, False),
    "proc-gpu-information/excluded-no-uuid.txt": ("000a:01:00.0", "Unknown", None, 12, True),
    "proc-gpu-information/no-minor.txt": ("0000:02:00.0", "GeForce GTX 760", UUID, None, False),
    "proc-gpu-information/spaces-for-tabs.txt": ("0000:3b:00.0", "Tesla P100-PCIE-16GB", UUID, 1, False),
    "proc-gpu-information/unknown-uuid.txt": ("0000:00:07.0", "GeForce GTX 1070", None, 0, False),
}

FIELDS = {
    "proc-params/params.txt": {
        "ResmanDebugLevel": "4294967295",
        "ModifyDeviceFiles": "1",
        "DeviceFileUID": "0",
        "DeviceFileGID": "44",
        "DeviceFileMode": "432",
        "EnableMSI": "1",
        "RegistryDwords": "First=0x1; Second=2",
        "RegistryDwordsPerDevice": "pci=0000:c1:00.0;Third=1",
        "RmMsg": "",
        "TemporaryFilePath": "/var/tmp",
        "ExcludedGpus": "",
    },
    "mig/capability.txt": {"DeviceFileMinor": "282", "DeviceFileMode": "292", "DeviceFileModify": "1"},
}

MINORS = {
    "mig/mig-minors-excerpt.txt": {
        "config": 1,
        "monitor": 2,
        "gpu1/gi2/access": 156,
        "gpu1/gi2/ci0/access": 157,
        "gpu2/gi1/access": 282,
        "gpu2/gi1/ci7/access": 290,
        "gpu12/gi14/ci3/access": 1753,
    }
}

# A node's CUDA version, driver and brand -> the alternative that admits it.
REQUIREMENTS = {
    "require-cuda/one-branch.txt": {
        ("10.1", "418.39", "GeForce"): "cuda>=10.1",
        ("10.0", "410.48", "Tesla"): "brand=tesla,driver>=410,driver<411",
        ("10.0", "410.48", "GeForce"): None,
        ("10.0", "415.27", "Tesla"): None,
    },
    "require-cuda/consumer-brands.txt": {
        ("12.4", "550.163.01", "GeForce"): "cuda>=11.6",
        ("11.4", "470.86", "TitanRTX"): "brand=titanrtx,driver>=470,driver<471",
        ("11.4", "470.86", "GRID"): None,
        ("11.5", "495.29.05", "Tesla"): None,
    },
    "require-cuda/many-branches.txt": {
        ("12.6", "560.35.03", "GeForce"): "cuda>=12.6",
        ("12.2", "535.183.01", "Nvidia"): "brand=nvidia,driver>=535,driver<536",
        ("12.4", "550.163.01", "GRID"): "brand=grid,driver>=550,driver<551",
        ("12.4", "550.163.01", "GeForce"): None,
        ("12.5", "555.42.02", "Tesla"): None,
    },
}

# The values, and the keys that are remarked on.
CONFIGS = {
    "toolkit-config/edited-by-hand.toml": (
        {"requests.check-requirements": False, "load-kernel-modules": False, "log-file": "/srv/log/gpus.log"},
        ["nvidia-container-cli.user"],
    ),
    "toolkit-config/driver-container.toml": (
        {
            "requests.check-requirements": True,
            "requests.allowed-capabilities": ("compute", "utility", "video"),
            "load-kernel-modules": True,
            "driver-root": "/opt/driver",
            "runtimes": ("crun", "runc"),
            "cdi-annotation-prefixes": ("cdi.k8s.io/", "cdi.example.org/"),
            "cdi-spec-dirs": ("/etc/cdi", "/srv/cdi"),
        },
        [],
    ),
}


def text_of(name):
    return (FIXTURES / name).read_text()


def test_every_fixture_in_these_folders_has_an_expectation():
    expected = {*VERSIONS, *GPUS, *FIELDS, *MINORS, *REQUIREMENTS, *CONFIGS}
    folders = {name.partition("/")[0] for name in expected}
    assert expected == {
        f"{folder}/{path.name}" for folder in folders for path in (FIXTURES / folder).iterdir()
    }


@pytest.mark.parametrize("name", VERSIONS)
def test_driver_versions(name):
    assert procfs.parse_driver_version(text_of(name)) == VERSIONS[name]


@pytest.mark.parametrize("name", GPUS)
def test_gpu_information(name):
    gpu = procfs.parse_information(text_of(name))
    assert (gpu.bus_id, gpu.model, gpu.uuid, gpu.minor, gpu.excluded) == GPUS[name]


@pytest.mark.parametrize("name", FIELDS)
def test_parameters_and_capability_files(name):
    assert procfs.parse_fields(text_of(name)) == FIELDS[name]


@pytest.mark.parametrize("name", MINORS)
def test_mig_minors(name):
    assert procfs.parse_mig_minors(text_of(name)) == MINORS[name]


@pytest.mark.parametrize("name", REQUIREMENTS)
def test_requirements_of_cuda_images(name):
    requirement = Requirement("NVIDIA_REQUIRE_CUDA", text_of(name))
    for (cuda, driver, brand), alternative in REQUIREMENTS[name].items():
        facts = Facts(cuda=cuda, driver=driver, arch="7.0", brand=brand)
        assert satisfying_alternative(requirement, facts) == alternative


@pytest.mark.parametrize("name", CONFIGS)
def test_toolkit_configurations(name):
    parsed = parse_config(name, text_of(name).encode())
    assert (parsed.values, [note.split()[0] for note in parsed.notes]) == CONFIGS[name]
