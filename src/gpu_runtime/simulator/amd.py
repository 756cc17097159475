"""AMD's GPUs, as the amdgpu driver shows them below /sys and /dev.

The names and formats are those that ROCm/container-toolkit 192fe8e reads (internal/amdgpu), and those of the MI210,
MI300X and MI308X topologies that were recorded for ROCm/k8s-device-plugin ed764684 (testdata).
"""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from gpu_runtime.simulator import device_nodes, files
from gpu_runtime.simulator.device_nodes import RENDER_GROUP, VIDEO_GROUP, DeviceNode
from gpu_runtime.simulator.profiles import AmdCard
from gpu_runtime.simulator.state import State

_DRIVER = "sys/bus/pci/drivers/amdgpu"
_KFD = "sys/class/kfd/kfd"
_VENDOR = 0x1002
_PARTITIONS = {"": 1, "SPX": 1, "DPX": 2, "QPX": 4, "CPX": 8}


class _Drm(NamedTuple):
    """A DRM device: a card's own, or the one of a partition."""

    directory: Path
    card: int
    render: int


def add_gpus(state: State, cards: tuple[AmdCard, ...]) -> None:
    """Loads amdgpu after any other DRM driver, and binds it to the cards."""
    root = state.root
    files.write_symlink(root / "sys/module/amdgpu/drivers/pci:amdgpu", "../../../bus/pci/drivers/amdgpu")
    files.write_file(root / _DRIVER / "new_id", "")
    files.write_file(root / _KFD / "dev", f"{state.majors['kfd']}:0\n")
    device_nodes.create_nodes(state, [DeviceNode("kfd", "kfd", 0, 0o660, RENDER_GROUP)])
    topology = [{"cpu_cores_count": 64, "simd_count": 0, "location_id": 0, "drm_render_minor": 0}]
    sizes = [0]
    position, spares = len(state.gpus), 0
    # The driver probes in an order of its own, so that no minor follows from an address.
    for card in reversed(cards):
        directories = [_add_pci_device(root, card)]
        # A card that can be split has seven further DRM devices in every mode. Those in use have a KFD node.
        for _ in range(7 if card.compute_partition else 0):
            directories.append(root / f"sys/devices/platform/amdgpu_xcp_{spares}")
            spares += 1
        count = _PARTITIONS[card.compute_partition]
        for number, directory in enumerate(directories):
            _add_drm(state, _Drm(directory, 1 + position, 128 + position))
            if number < count:
                topology.append(_properties(card, number, 128 + position))
                sizes.append((card.memory_mib << 20) // count)
            position += 1
    for number, (properties, size) in enumerate(zip(topology, sizes, strict=True)):
        directory = root / _KFD / f"topology/nodes/{number}"
        _write_properties(directory, properties)
        _write_properties(directory / "mem_banks/0", {"heap_type": int(bool(size)), "size_in_bytes": size})


def _add_pci_device(root: Path, card: AmdCard) -> Path:
    directory = root / f"sys/bus/pci/devices/0000:{card.bus:02x}:00.0"
    attributes = {
        "vendor": f"{_VENDOR:#06x}",
        "device": f"{card.pci_device:#06x}",
        "class": "0x120000" if card.compute_partition else "0x038000",
        "numa_node": "0",
        "product_name": card.name,
    }
    if card.compute_partition:
        attributes |= {
            "current_compute_partition": card.compute_partition,
            "current_memory_partition": "NPS1",
        }
    for name, value in attributes.items():
        files.write_file(directory / name, f"{value}\n")
    files.write_symlink(directory / "driver", "../../drivers/amdgpu")
    files.write_symlink(root / _DRIVER / directory.name, os.path.relpath(directory, root / _DRIVER))
    return directory


def _add_drm(state: State, drm: _Drm) -> None:
    names = {f"card{drm.card}": (drm.card, VIDEO_GROUP), f"renderD{drm.render}": (drm.render, RENDER_GROUP)}
    files.make_directory(drm.directory / f"drm/controlD{64 + drm.card}")
    for name, (minor, group) in names.items():
        files.write_file(drm.directory / f"drm/{name}/dev", f"{state.majors['drm']}:{minor}\n")
        device_nodes.create_nodes(state, [DeviceNode(f"dri/{name}", "drm", minor, 0o660, group)])


def _properties(card: AmdCard, partition: int, render_minor: int) -> dict[str, int]:
    return {
        "cpu_cores_count": 0,
        "simd_count": 152,
        "gfx_target_version": card.gfx_target_version,
        "vendor_id": _VENDOR,
        "device_id": card.pci_device,
        # A partition's number stands where the PCI function would. All of a card's have its unique id.
        "location_id": card.bus << 8 | partition,
        "domain": 0,
        "drm_render_minor": render_minor,
        "unique_id": int(hashlib.sha256(bytes([card.bus])).hexdigest()[:15], 16),
    }


def _write_properties(directory: Path, properties: dict[str, int]) -> None:
    files.write_file(
        directory / "properties", "".join(f"{name} {value}\n" for name, value in properties.items())
    )
