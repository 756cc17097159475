"""The driver's files below /proc/driver.

Their formats are those of kernel-open/nvidia/nv-procfs.c and nv-caps.c in NVIDIA/open-gpu-kernel-modules.
"""

from functools import cache
from pathlib import Path

from gpu_runtime.simulator import files, mig, versions
from gpu_runtime.simulator.compiler import MACHINE
from gpu_runtime.simulator.layouts import LAYOUTS
from gpu_runtime.simulator.state import Gpu, State

# The minor and mode of each capability that belongs to no instance.
GLOBAL_CAPABILITIES = {"config": (1, 0o400), "monitor": (2, 0o444)}
INSTANCE_CAPABILITY_MODE = 0o444

_DRIVER = "proc/driver/nvidia"
_CAPS = "proc/driver/nvidia-caps"
_POWER = """\
Runtime D3 status:          Disabled by default
Video Memory:               Active

GPU Hardware Support:
 Video Memory Self Refresh: Not Supported
 Video Memory Off:          Not Supported
"""


def add_driver(state: State) -> None:
    """Writes what the nvidia module shows once it is loaded."""
    contents = {
        "version": _version(state),
        "params": _params(state),
        "registry": 'Binary: ""\n',
        **{f"capabilities/mig/{name}": _capability(*node) for name, node in GLOBAL_CAPABILITIES.items()},
    }
    for gpu in state.gpus:
        contents[f"gpus/{gpu.bus_id}/information"] = _information(gpu, state)
        contents[f"gpus/{gpu.bus_id}/power"] = _POWER
        contents[f"gpus/{gpu.bus_id}/registry"] = 'Binary: ""\n'
        # gpu_mgr.c registers this directory for every GPU, even one without MIG.
        write_mig_capabilities(state.root, gpu)
    gpu_slots = max(32, len(state.gpus))
    files.write_file(state.root / _CAPS / "mig-minors", _mig_minors(gpu_slots))
    files.write_file(state.root / _CAPS / "nvlink-minors", "fabric-mgmt 0\n")
    if versions.branch(state.driver_version) >= versions.FIRST_WITH_IMEX:
        minor = mig.cap_minor(gpu_slots, 0)  # the next after MIG's: 4323
        contents["capabilities/fabric-imex-mgmt"] = _capability(minor, 0o400)
        files.write_file(state.root / _CAPS / "sys-minors", f"fabric-imex-mgmt {minor}\n")
    for path, content in contents.items():
        files.write_file(state.root / _DRIVER / path, content)


def remove_driver(root: Path) -> None:
    files.remove(root / _DRIVER)
    files.remove(root / _CAPS)


def write_mig_capabilities(root: Path, gpu: Gpu) -> None:
    """Replaces a GPU's capability files with those of its present MIG instances."""
    directory = root / _DRIVER / f"capabilities/gpu{gpu.minor}/mig"
    files.remove(directory)
    files.make_directory(directory)
    minors = {f"gi{instance.id}": mig.cap_minor(gpu.minor, instance.id) for instance in gpu.gpu_instances}
    for device in gpu.mig_devices:
        minors[f"gi{device.gpu_instance}/ci{device.compute_instance}"] = device.cap_minors[1]
    for instance, minor in minors.items():
        files.write_file(directory / instance / "access", _capability(minor, INSTANCE_CAPABILITY_MODE))


def _version(state: State) -> str:
    return (
        f"NVRM version: NVIDIA UNIX {MACHINE} Kernel Module  {state.driver_version}  "
        "Mon Jan  6 12:00:00 UTC 2025\n"
        "GCC version:  gcc version 13.2.0\n"
    )


def _params(state: State) -> str:
    layout = LAYOUTS[state.layout]
    params = {
        "ResmanDebugLevel": 0xFFFFFFFF,
        "ModifyDeviceFiles": 1,
        "DeviceFileUID": 0,
        "DeviceFileGID": layout.node_group,
        "DeviceFileMode": layout.node_mode,
        "EnableMSI": 1,
        "NvLinkDisable": 0,
        "RmProfilingAdminOnly": 1,
        "EnableGpuFirmware": 18,
        "ImexChannelCount": 2048,
        "RegistryDwords": '""',
        "RegistryDwordsPerDevice": '""',
        "RmMsg": '""',
        "GpuBlacklist": '""',
        "TemporaryFilePath": '""',
        "ExcludedGpus": '""',
    }
    if versions.branch(state.driver_version) < versions.FIRST_WITH_IMEX:
        del params["ImexChannelCount"]
    return "".join(f"{name}: {value}\n" for name, value in params.items())


def _information(gpu: Gpu, state: State) -> str:
    return (
        f"Model: \t\t {gpu.name}\n"
        f"IRQ:   \t\t {140 + gpu.index}\n"
        f"GPU UUID: \t {gpu.uuid}\n"
        "Video BIOS: \t 94.06.37.00.01\n"
        "Bus Type: \t PCIe\n"
        "DMA Size: \t 47 bits\n"
        "DMA Mask: \t 0x7fffffffffff\n"
        f"Bus Location: \t {gpu.bus_id}\n"
        f"Device Minor: \t {gpu.minor}\n"
        f"GPU Firmware: \t {state.driver_version}\n"
        "GPU Excluded:\t No\n"
    )


def _capability(minor: int, mode: int) -> str:
    return f"DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n"


@cache
def _mig_minors(gpu_count: int) -> str:
    """Lists every instance that could exist, as the driver does."""
    lines = [f"{name} {minor}\n" for name, (minor, _) in GLOBAL_CAPABILITIES.items()]
    for gpu in range(gpu_count):
        for gi in range(mig.GPU_INSTANCES_PER_GPU):
            lines.append(f"gpu{gpu}/gi{gi}/access {mig.cap_minor(gpu, gi)}\n")
            for ci in range(mig.COMPUTE_INSTANCES_PER_GPU_INSTANCE):
                lines.append(f"gpu{gpu}/gi{gi}/ci{ci}/access {mig.cap_minor(gpu, gi, ci)}\n")
    return "".join(lines)
