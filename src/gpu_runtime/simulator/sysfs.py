"""The GPUs and their driver below /sys."""

from gpu_runtime.simulator import files
from gpu_runtime.simulator.device_nodes import drm_minor
from gpu_runtime.simulator.profiles import PROFILES
from gpu_runtime.simulator.state import State

_DEVICES = "sys/bus/pci/devices"
_DRIVER = "sys/bus/pci/drivers/nvidia"
_MODULE = "sys/module/nvidia"


def add_pci_devices(state: State) -> None:
    """Writes what the kernel knows of the GPUs with no driver loaded."""
    for gpu in state.gpus:
        model = PROFILES[state.profile].model_at(gpu.index)
        attributes = {
            "vendor": "0x10de",
            "device": f"{model.pci_device:#06x}",
            "class": f"{model.pci_class:#08x}",
            "numa_node": gpu.numa_node,
        }
        for name, value in attributes.items():
            files.write_file(state.root / _DEVICES / gpu.bus_id / name, f"{value}\n")
        if model.is_virtual:
            files.write_file(state.root / _DEVICES / gpu.bus_id / "config", _virtual_configuration_space())


def _virtual_configuration_space() -> bytes:
    """Gives the 256 bytes in which a hypervisor tells its driver, as internal/vgpu of k8s-device-plugin reads them."""
    space = bytearray(256)
    space[0x06], space[0x34] = 0x10, 0x68  # It has a list of capabilities, and the first is there.
    space[0x68:0x6A] = 0x05, 0xD0  # MSI, and then the vendor's own.
    record = bytes([0, 22]) + b"550.163.02" + b"r550_00".ljust(10, b"\0")
    space[0xD0 : 0xD5 + len(record)] = bytes([0x09, 0, 5 + len(record)]) + b"VF" + record
    return bytes(space)


def add_driver(state: State) -> None:
    """Shows the module as loaded, and as bound to each GPU."""
    files.write_file(state.root / _MODULE / "version", f"{state.driver_version}\n")
    files.write_file(state.root / _MODULE / "initstate", "live\n")
    for gpu in state.gpus:
        device = state.root / _DEVICES / gpu.bus_id
        files.write_symlink(state.root / _DRIVER / gpu.bus_id, f"../../devices/{gpu.bus_id}")
        files.write_symlink(device / "driver", "../../drivers/nvidia")
        for name in gpu.drm_nodes:
            files.write_file(device / "drm" / name / "dev", f"{state.majors['drm']}:{drm_minor(name)}\n")


def remove_driver(state: State) -> None:
    files.remove(state.root / _MODULE)
    files.remove(state.root / _DRIVER)
    for gpu in state.gpus:
        files.remove(state.root / _DEVICES / gpu.bus_id / "driver")
        files.remove(state.root / _DEVICES / gpu.bus_id / "drm")
