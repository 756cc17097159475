"""The stand-in kubelet uses our own messages, so every field's encoding is pinned here, in bytes written by hand.

A field begins with the byte `number << 3 | type`. Type 0 is an integer, and type 2 has a length and then bytes.
The numbers are those of the descriptors in the kubelet of Kubernetes 1.34.
"""

import pytest

from gpu_runtime.rpc import cri_pb2 as cri
from gpu_runtime.rpc import deviceplugin_pb2 as plugin
from gpu_runtime.rpc import dra_pb2 as dra
from gpu_runtime.rpc import podresources_pb2 as pods
from gpu_runtime.rpc import registration_pb2 as registration

CASES = [
    (
        plugin.RegisterRequest(
            version="v", endpoint="e", resource_name="r", options={"get_preferred_allocation_available": True}
        ),
        "0a0176 120165 1a0172 2202 1001",
    ),
    (
        plugin.ListAndWatchResponse(
            devices=[{"ID": "a", "health": "H", "topology": {"nodes": [{"ID": 0}, {"ID": 1}]}}]
        ),
        "0a0e 0a0161 120148 1a06 0a00 0a020801",
    ),
    (
        plugin.PreferredAllocationRequest(
            container_requests=[
                {"available_deviceIDs": ["a"], "must_include_deviceIDs": ["b"], "allocation_size": 2}
            ]
        ),
        "0a08 0a0161 120162 1802",
    ),
    (plugin.PreferredAllocationResponse(container_responses=[{"deviceIDs": ["a"]}]), "0a03 0a0161"),
    (plugin.AllocateRequest(container_requests=[{"devices_ids": ["a"]}]), "0a03 0a0161"),
    (
        plugin.AllocateResponse(
            container_responses=[
                {
                    "envs": {"k": "v"},
                    "mounts": [{"container_path": "c", "host_path": "h"}],
                    "devices": [{"container_path": "c", "host_path": "h", "permissions": "r"}],
                    "annotations": {"a": "b"},
                    "cdi_devices": [{"name": "n"}],
                }
            ]
        ),
        "0a28 0a060a016b120176 12060a0163120168 1a090a01631201681a0172 22060a0161120162 2a030a016e",
    ),
    (
        registration.PluginInfo(type="t", name="n", endpoint="e", supported_versions=["v"]),
        "0a0174 12016e 1a0165 220176",
    ),
    (registration.RegistrationStatus(plugin_registered=True, error="e"), "0801 120165"),
    (
        dra.NodePrepareResourcesRequest(claims=[{"namespace": "s", "uid": "u", "name": "n"}]),
        "0a09 0a0173 120175 1a016e",
    ),
    (
        dra.NodePrepareResourcesResponse(
            claims={
                "u": dra.NodePrepareResourceResponse(
                    devices=[
                        {
                            "request_names": ["r"],
                            "pool_name": "p",
                            "device_name": "d",
                            "cdi_device_ids": ["c"],
                        }
                    ],
                    error="e",
                )
            }
        ),
        "0a16 0a0175 1211 0a0c 0a0172 120170 1a0164 220163 120165",
    ),
    (dra.NodeUnprepareResourcesRequest(claims=[{"uid": "u"}]), "0a03 120175"),
    (
        dra.NodeUnprepareResourcesResponse(claims={"u": dra.NodeUnprepareResourceResponse(error="e")}),
        "0a08 0a0175 1203 0a0165",
    ),
    (
        pods.ListPodResourcesResponse(
            pod_resources=[{"name": "p", "namespace": "s", "containers": [{"name": "c"}]}]
        ),
        "0a0b 0a0170 120173 1a03 0a0163",
    ),
    (
        pods.ContainerResources(
            devices=[{"device_ids": ["a"]}],
            dynamic_resources=[{"claim_resources": [{"cdi_devices": [{"name": "n"}], "driver_name": "d"}]}],
        ),
        "1203 120161 2a0a 2208 0a030a016e 120164",
    ),
    (cri.StatusRequest(verbose=True), "0801"),
    (cri.StatusResponse(info={"k": "v"}), "1206 0a016b 120176"),
    (
        cri.RunPodSandboxRequest(
            config={
                "metadata": {"name": "n", "uid": "u", "namespace": "s"},
                "log_directory": "l",
                "linux": {
                    "cgroup_parent": "c",
                    "security_context": {"namespace_options": {"network": "NODE"}},
                },
            },
            runtime_handler="h",
        ),
        "0a19 0a09 0a016e 120175 1a0173 1a016c 4209 0a0163 1204 0a02 0802 120168",
    ),
    (cri.RunPodSandboxResponse(pod_sandbox_id="i"), "0a0169"),
    (cri.RemovePodSandboxRequest(pod_sandbox_id="i"), "0a0169"),
]


@pytest.mark.parametrize(("message", "encoded"), CASES, ids=[type(message).__name__ for message, _ in CASES])
def test_messages_are_encoded_as_the_kubelet_reads_them(message, encoded):
    assert message.SerializeToString() == bytes.fromhex(encoded)
