"""A node of a few files, and a stand-in for NVML's bindings that the real child imports. Neither needs root."""

import pytest

from gpu_runtime.config.load import settings_with
from gpu_runtime.node.model import Driver, Library

# A GPU's handle is its UUID, and the UUID says how it behaves.
BINDINGS = """
import os, signal, time
from types import SimpleNamespace

NVML_ERROR_INVALID_ARGUMENT, NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION = 2, 3, 4
NVML_ERROR_NOT_FOUND, NVML_ERROR_TIMEOUT, NVML_ERROR_FUNCTION_NOT_FOUND = 6, 10, 13
NVML_NVLINK_MAX_LINKS = 0

class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(f"error {value}")
        self.value = value

def behave(how):
    if how == "bug":
        raise KeyError("x")
    if how.startswith("error"):
        raise NVMLError(int(how[5:]))
    if how.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, how))
    if how == "exit":
        os._exit(1)
    if how == "hang":
        time.sleep(600)

def nvmlDeviceGetMemoryInfo(handle):
    behave(handle)
    return SimpleNamespace(total=1)

def nvmlDeviceGetTopologyCommonAncestor(handle, other):
    behave(handle)
    return 10

def unsupported(*_):
    raise NVMLError(NVML_ERROR_NOT_SUPPORTED)

nvmlInit = lambda: behave(AT_START)
nvmlSystemGetCudaDriverVersion = lambda: 12040
nvmlDeviceGetCount = lambda: len(GPUS)
nvmlDeviceGetHandleByIndex = lambda index: GPUS[index]
nvmlDeviceGetHandleByUUID = lambda uuid: type("Handle", (str,), {"__bytes__": str.encode})(uuid)
nvmlDeviceGetHandleByPciBusId = lambda bus_id: behave("error6")
nvmlDeviceGetUUID = nvmlDeviceGetName = str
nvmlDeviceGetMinorNumber = lambda handle: GPUS.index(handle)
nvmlDeviceGetPciInfo = lambda handle: SimpleNamespace(domain=0, bus=GPUS.index(handle), device=0)
nvmlDeviceGetMigMode = nvmlDeviceGetBrand = nvmlDeviceGetCudaComputeCapability = unsupported
nvmlEventSetCreate = nvmlDeviceGetFieldValues = unsupported
"""


@pytest.fixture
def settings(tmp_path):
    roots = dict.fromkeys(("host_root", "driver_root", "dev_root"), str(tmp_path))
    return settings_with(roots | {"state_dir": str(tmp_path / "state"), "nvml_timeout": 60})


@pytest.fixture
def driver():
    """Any library that loads will do for NVML's."""
    return Driver("550.1", (Library("libc.so.6", "libnvidia-ml.so.550.1", 64, "", (), (), ()),), ())


@pytest.fixture
def write(tmp_path):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    return write


@pytest.fixture
def nvml(tmp_path, write, monkeypatch):
    """Sets how each GPU, and NVML as it starts, will behave. `also` is further code for the bindings."""

    def nvml(*gpus, at_start="", also=""):
        write("site-packages/pynvml.py", f"GPUS, AT_START = {gpus!r}, {at_start!r}\n{BINDINGS}\n{also}\n")
        write("site-packages/__pycache__", "a file, so that no stale bytecode is kept")
        for minor in range(len(gpus)):
            write(f"proc/driver/nvidia/gpus/0000:{minor:02x}:00.0/information", f"Device Minor: {minor}\n")

    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    return nvml
