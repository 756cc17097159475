"""A stand-in kubelet, and the plugin as a process that talks to it."""

import json
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc

from gpu_runtime.rpc import deviceplugin_pb2 as messages
from gpu_runtime.rpc.client import dial
from tests.harness.metrics import metric
from tests.harness.waiting import wait_for

GPU = "nvidia.com/gpu"
COMMAND = [sys.executable, "-c", "from gpu_runtime.cli.device_plugin import main; main()"]


class Kubelet:
    def __init__(self, directory):
        self.directory = directory
        self.registrations, self.channels, self.streams, self.lists = [], {}, {}, {}
        self.server = None

    def start(self):
        for socket in self.directory.glob("*.sock"):
            socket.unlink(missing_ok=True)
        self.lists = {}
        register = grpc.unary_unary_rpc_method_handler(self._register, messages.RegisterRequest.FromString)
        handler = grpc.method_handlers_generic_handler("v1beta1.Registration", {"Register": register})
        self.server = grpc.server(ThreadPoolExecutor(2), [handler])
        self.server.add_insecure_port(f"unix:{self.directory}/kubelet.sock")
        self.server.start()

    def stop(self):
        self.server.stop(None).wait()
        for channel in self.channels.values():
            channel.close()

    def _register(self, request, _):
        name = request.resource_name
        channel = self.channels[name] = dial(f"{self.directory}/{request.endpoint}")
        options = self.call(name, "GetDevicePluginOptions", messages.Empty(), messages.DevicePluginOptions)
        assert options.get_preferred_allocation_available
        self.registrations.append(request)
        stream = self.streams[name] = channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b"")
        threading.Thread(target=self._listen, args=(stream, self.lists, name), daemon=True).start()
        return b""

    def _listen(self, stream, lists, name):
        try:
            for data in stream:
                lists.setdefault(name, []).append(messages.ListAndWatchResponse.FromString(data).devices)
        except grpc.RpcError:
            pass

    def call(self, resource, method, request, response):
        call = self.channels[resource].unary_unary(f"/v1beta1.DevicePlugin/{method}")
        return response.FromString(call(request.SerializeToString(), timeout=30))

    def capacity(self):
        return {name: len(lists[-1]) for name, lists in list(self.lists.items()) if lists and lists[-1]}

    def ids(self, resource=GPU):
        return [each.ID for each in self.lists[resource][-1]]

    def unhealthy(self):
        latest = [lists[-1] for lists in list(self.lists.values()) if lists]
        return {each.ID for devices in latest for each in devices if each.health != "Healthy"}

    def prefer(self, size, available=None, required=(), resource=GPU):
        request = messages.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available or self.ids(resource),
            must_include_deviceIDs=required,
            allocation_size=size,
        )
        response = self.call(
            resource, "GetPreferredAllocation", request, messages.PreferredAllocationResponse
        )
        return list(response.container_responses[0].deviceIDs)

    def allocate(self, ids, resource=GPU):
        request = messages.AllocateRequest(container_requests=[{"devices_ids": ids}])
        return self.call(resource, "Allocate", request, messages.AllocateResponse).container_responses[0]


class Plugin:
    def __init__(self, arguments, environment, log, code=COMMAND[-1]):
        self.log = log
        with log.open("w") as stream:
            self.process = subprocess.Popen(
                [*COMMAND[:-1], code, *map(str, arguments)], env={**os.environ, **environment}, stderr=stream
            )

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def events(self, name):
        lines = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [line for line in lines if line["event"] == name]

    def said(self, words):
        return words in self.log.read_text()

    def get(self, path):
        wait_for(lambda: bool(self.events("listening")))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(f"http://127.0.0.1:{self.events('listening')[0]['port']}{path}")
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        return metric(self.get("/metrics")[1], f"gpu_device_plugin_{name}", default=0, **labels)
