"""Stands in for NVIDIA's device plugin, which takes the socket, registers once, and never looks again.

As a program it takes the kubelet's plugin directory, and serves until its stdin ends.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from gpu_runtime.rpc import client
from gpu_runtime.rpc import deviceplugin_pb2 as api

SOCKET = "nvidia-gpu.sock"
DEVICES = 3


def _list_and_watch(_, context):
    ended = threading.Event()
    context.add_callback(ended.set)
    devices = [{"ID": f"other-{number}", "health": "Healthy"} for number in range(DEVICES)]
    yield api.ListAndWatchResponse(devices=devices).SerializeToString()
    ended.wait()


def serve(directory):
    """Gives the running server."""
    options = api.DevicePluginOptions(get_preferred_allocation_available=True).SerializeToString()
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: options),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(_list_and_watch),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(8), [handler])
    # By a rename, so that the test does not race our plugin for the name.
    server.add_insecure_port(f"unix:{directory}/.other")
    server.start()
    os.rename(directory / ".other", directory / SOCKET)
    request = api.RegisterRequest(version="v1beta1", endpoint=SOCKET, resource_name="nvidia.com/gpu")
    client.call(f"{directory}/kubelet.sock", "/v1beta1.Registration/Register", request, api.Empty, 30)
    return server


if __name__ == "__main__":
    server = serve(Path(sys.argv[1]))
    sys.stdin.read()
    server.stop(None).wait()
