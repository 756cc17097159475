"""The machine's own GPUs in place of a simulated node. With none, every test here skips, even in CI.

    sudo .venv/bin/pytest tests/hardware

GPU_RUNTIME_CONFIG can name a configuration to start from, and so a simulated node. The tests run in the
sandbox like all others. That shows the host's procfs and driver, but has a /dev and a /run of its own.
"""

import errno
import os
import shutil
import stat
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.harness import PATIENCE_SECONDS, images
from tests.harness.compiler import compile_program
from tests.harness.launchers import Launcher, install_launcher
from tests.harness.ways_in import publish_cdi_spec

GPU_MAJOR, CONTROL_MINOR = 195, 255


class Host(NamedTuple):
    config: Path
    driver_root: Path

    def nvidia_smi(self, *arguments):
        """The lines that the host's own program prints."""
        environment = dict(os.environ)
        if self.driver_root == Path("/"):
            program = shutil.which("nvidia-smi")
        else:
            program = next(self.driver_root.glob("**/bin/nvidia-smi"), None)
            libraries = self.driver_root.glob("**/libnvidia-ml.so.1")
            environment["LD_LIBRARY_PATH"] = ":".join(str(each.parent) for each in libraries)
        assert program, "these tests compare with nvidia-smi, which is not installed"
        output = subprocess.check_output(
            [program, *arguments], env=environment, text=True, timeout=PATIENCE_SECONDS
        )
        return output.splitlines()


@pytest.fixture(scope="package")
def host(request, session_dir):
    named = os.environ.get("GPU_RUNTIME_CONFIG")
    settings = (yaml.safe_load(Path(named).read_text()) if named else None) or {}
    proc = Path(settings.get("host-root", "/"), "proc")
    if not list(proc.glob("driver/nvidia/gpus/*")):
        pytest.skip("there is no NVIDIA GPU")
    request.getfixturevalue("in_sandbox")
    make_nodes(proc, Path(settings.get("dev-root", "/"), "dev"))
    config = session_dir / "hardware.yaml"
    # No namespace covers the kernel's modules.
    config.write_text(yaml.safe_dump(settings | {"load-kernel-modules": False, "keep-driver": False}))
    return Host(config, Path(settings.get("driver-root", "/")))


def make_nodes(proc, dev):
    """Those that nvidia-smi expects. gpu-runtime makes the rest, as it would after a boot."""
    minors = {"nvidiactl": CONTROL_MINOR}
    for information in proc.glob("driver/nvidia/gpus/*/information"):
        minor = information.read_text().partition("Device Minor:")[2].split()[0]
        minors[f"nvidia{minor}"] = int(minor)
    for name, minor in minors.items():
        if (dev / name).exists():
            continue
        os.mknod(dev / name, stat.S_IFCHR, os.makedev(GPU_MAJOR, minor))
        (dev / name).chmod(0o666)
        try:
            os.close(os.open(dev / name, os.O_RDONLY))
        except OSError as error:
            # The machine may itself be a container, which was given only some of the GPUs.
            if error.errno == errno.EPERM:
                (dev / name).unlink()


@pytest.fixture
def launcher(host, runtime, session_dir):
    directory = session_dir / "hardware"
    if not (directory / "cdi").exists():
        publish_cdi_spec(install_launcher(directory, host, runtime.path))
    return Launcher(directory)


@pytest.fixture(scope="package")
def cuda_image(host, image, session_dir):
    root = images.copy_image(image, session_dir / "cuda-image")
    compile_program("allocate.c", root / "usr/bin/allocate")
    return root
