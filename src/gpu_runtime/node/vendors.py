"""Whose GPUs a host has. A start asks only if its container names AMD's."""

from __future__ import annotations

from gpu_runtime.config.settings import Settings
from gpu_runtime.node import platforms, procfs
from gpu_runtime.node.platforms import amd
from gpu_runtime.request.model import AMD, NVIDIA, Vendor


def vendors_of(settings: Settings) -> tuple[Vendor, ...]:
    """Lists this host's vendors, with NVIDIA first. A host with no GPU has NVIDIA, whose platform says what it lacks.

    Beside NVIDIA's, an AMD GPU counts only if its driver is loaded: it is often just the processor's own.
    """
    root = settings.host_root
    is_unusual = platforms.choose_platform(settings) is not platforms.USUAL
    if is_unusual or procfs.driver_version(root) or procfs.pci_gpus(root):
        return (NVIDIA, AMD) if amd.is_bound(root) else (NVIDIA,)
    return (AMD,) if has_amd_gpu(settings) else (NVIDIA,)


def has_amd_gpu(settings: Settings) -> bool:
    """Whether the host has an AMD GPU at all, with or without a driver."""
    return amd.is_bound(settings.host_root) or bool(amd.pci_gpus(settings.host_root))
