/* NVML on WSL2 and Jetson. WSL2's has no minors (NVIDIA/k8s-device-plugin#332), and Orin's has no PCI address
 * either (isIntegratedGPU in the toolkit's lib-csv.go). */
#include "platform.h"

#define nvmlDeviceGetMinorNumber minor_on_linux
#define nvmlDeviceGetPciInfo_v3 pci_info_on_linux
#include "nvml.c"
#undef nvmlDeviceGetMinorNumber
#undef nvmlDeviceGetPciInfo_v3

EXPORT status nvmlDeviceGetMinorNumber(handle device, unsigned *out)
{
    return only_node[0] ? NOT_SUPPORTED : minor_on_linux(device, out);
}

EXPORT status nvmlDeviceGetPciInfo_v3(handle device, struct pci_info *out)
{
    return starts_with(only_node, "/dev/nvgpu/") ? NOT_SUPPORTED : pci_info_on_linux(device, out);
}
