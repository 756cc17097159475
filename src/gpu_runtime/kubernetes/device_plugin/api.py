"""The kubelet's device plugin API."""

from __future__ import annotations

from gpu_runtime.kubernetes.common.wire import build_messages

VERSION = "v1beta1"
SERVICE = f"{VERSION}.DevicePlugin"
REGISTER = f"/{VERSION}.Registration/Register"

messages = build_messages(
    VERSION,
    {
        "Empty": {},
        "RegisterRequest": {
            1: "version string",
            2: "endpoint string",
            3: "resource_name string",
            4: "options DevicePluginOptions",
        },
        "DevicePluginOptions": {1: "pre_start_required bool", 2: "get_preferred_allocation_available bool"},
        "ListAndWatchResponse": {1: "devices []Device"},
        "Device": {1: "ID string", 2: "health string", 3: "topology TopologyInfo"},
        "TopologyInfo": {1: "nodes []NUMANode"},
        "NUMANode": {1: "ID int64"},
        "PreferredAllocationRequest": {1: "container_requests []ContainerPreferredAllocationRequest"},
        "ContainerPreferredAllocationRequest": {
            1: "available_deviceIDs []string",
            2: "must_include_deviceIDs []string",
            3: "allocation_size int32",
        },
        "PreferredAllocationResponse": {1: "container_responses []ContainerPreferredAllocationResponse"},
        "ContainerPreferredAllocationResponse": {1: "deviceIDs []string"},
        "AllocateRequest": {1: "container_requests []ContainerAllocateRequest"},
        "ContainerAllocateRequest": {1: "devices_ids []string"},
        "AllocateResponse": {1: "container_responses []ContainerAllocateResponse"},
        "ContainerAllocateResponse": {
            1: "envs {}",
            2: "mounts []Mount",
            3: "devices []DeviceSpec",
            4: "annotations {}",
            5: "cdi_devices []CDIDevice",
        },
        "Mount": {1: "container_path string", 2: "host_path string", 3: "read_only bool"},
        "DeviceSpec": {1: "container_path string", 2: "host_path string", 3: "permissions string"},
        "CDIDevice": {1: "name string"},
    },
)
