"""The kubelet's plugin registration and DRA APIs."""

from __future__ import annotations

from gpu_runtime.kubernetes.common.wire import build_messages

_PACKAGE = "k8s.io.kubelet.pkg.apis.dra.v1"
SERVICE = f"{_PACKAGE}.DRAPlugin"
VERSION = "v1.DRAPlugin"
REGISTRATION = "pluginregistration.Registration"

registration = build_messages(
    "pluginregistration",
    {
        "InfoRequest": {},
        "PluginInfo": {
            1: "type string",
            2: "name string",
            3: "endpoint string",
            4: "supported_versions []string",
        },
        "RegistrationStatus": {1: "plugin_registered bool", 2: "error string"},
        "RegistrationStatusResponse": {},
    },
)

messages = build_messages(
    _PACKAGE,
    {
        "Claim": {1: "namespace string", 2: "uid string", 3: "name string"},
        "NodePrepareResourcesRequest": {1: "claims []Claim"},
        "NodePrepareResourcesResponse": {1: "claims {NodePrepareResourceResponse}"},
        "NodePrepareResourceResponse": {1: "devices []Device", 2: "error string"},
        "Device": {
            1: "request_names []string",
            2: "pool_name string",
            3: "device_name string",
            4: "cdi_device_ids []string",
        },
        "NodeUnprepareResourcesRequest": {1: "claims []Claim"},
        "NodeUnprepareResourcesResponse": {1: "claims {NodeUnprepareResourceResponse}"},
        "NodeUnprepareResourceResponse": {1: "error string"},
    },
)
