"""The code that depends on the processor, run by Debian's arm64 Python under qemu-user.

GPU_RUNTIME_TEST_ARM64 names the tests to run there in place of the short list, such as tests/unit/linux.
"""

import json
import os
import platform
import struct

import pytest

from tests.harness.arm64 import Arm64

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="all the tests run on aarch64 here"),
]
SHORT = [f"tests/unit/linux/test_{name}.py" for name in ("elf", "ldcache", "ldcache_merge", "syscalls")]
EM_AARCH64 = 183
# One process does it all, since each takes seconds to start.
BUILD_AND_DRY_RUN = """
import os, sys
from gpu_runtime.cli.wrapper import run
from gpu_runtime.simulator import build_node
directory, profile = sys.argv[1:]
os.environ["GPU_RUNTIME_CONFIG"] = str(build_node(directory + "/node", profile).config)
run(["--dry-run", "--bundle", directory])
"""


@pytest.fixture(scope="module")
def arm64(tmp_path_factory):
    return Arm64(tmp_path_factory.mktemp("arm64"))


def test_the_unit_tests_pass(arm64):
    chosen = os.environ.get("GPU_RUNTIME_TEST_ARM64", "").split()
    # Property tests are the slow ones, and what they vary does not depend on the processor.
    selection = chosen or ["-m", "not hypothesis", *SHORT]
    flags = ("-q", "--no-sandbox", "-p", "no:cacheprovider", "-p", "_hypothesis_pytestplugin")
    print(arm64.python("-m", "pytest", *flags, *selection, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"))


@pytest.mark.parametrize(("profile", "node"), [("gh200", "/dev/nvidia0"), ("orin", "/dev/nvgpu/igpu0/ctrl")])
def test_a_dry_run_grants_the_gpu_and_an_arm64_libcuda(arm64, tmp_path, profile, node):
    spec = {"root": {"path": "rootfs"}, "process": {"env": ["NVIDIA_VISIBLE_DEVICES=0"]}}
    (tmp_path / "config.json").write_text(json.dumps(spec))

    edited = json.loads(arm64.python("-c", BUILD_AND_DRY_RUN, tmp_path, profile))

    paths = [
        one.get("path") or one["destination"]
        for one in (*edited["linux"].get("devices", ()), *edited["mounts"])
    ]
    assert node in paths
    libcuda = next(mount["source"] for mount in edited["mounts"] if "/libcuda.so" in mount["source"])
    assert "/aarch64-linux-gnu/" in libcuda
    with open(libcuda, "rb") as library:
        assert struct.unpack_from("<H", library.read(20), 18) == (EM_AARCH64,)
