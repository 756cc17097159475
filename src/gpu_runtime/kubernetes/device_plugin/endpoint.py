"""Keeps one resource's socket served, and registered with whichever kubelet is running."""

from __future__ import annotations

import os
import time

import grpc
import structlog

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.sockets import ServedSocket
from gpu_runtime.kubernetes.device_plugin.config import Config
from gpu_runtime.kubernetes.device_plugin.servicer import PLUGIN_OPTIONS, Servicer
from gpu_runtime.linux import files
from gpu_runtime.rpc import client
from gpu_runtime.rpc import deviceplugin_pb2 as api

_VERSION = api.DESCRIPTOR.package
_REGISTER_SECONDS = 10
_RETRY_SECONDS = 1
_FIRST_CALL_SECONDS = 10
# For the kubelet to act on the end of a stream, which it does not acknowledge.
_DISCONNECT_SECONDS = 1


class Endpoint:
    """The socket of one resource. The kubelet never dials again by itself, so the plugin has to notice each loss."""

    def __init__(self, servicer: Servicer, config: Config) -> None:
        """With an empty `config.kubelet_socket` it serves, and does not register."""
        self.servicer = servicer
        usual_socket = os.path.join(config.plugin_dir, "kubelet.sock")
        self._kubelet_socket = usual_socket if config.kubelet_socket is None else config.kubelet_socket
        self.problem = f"{servicer.resource} is not registered yet."
        self.registrations = 0
        self._socket = ServedSocket(
            os.path.join(config.plugin_dir, f"nvidia-{servicer.resource.partition('/')[2]}.sock"),
            f"{_VERSION}.DevicePlugin",
            servicer.methods,
            "Run as root, with the kubelet's directory in --plugin-dir.",
        )
        self._kubelet_tried: object = None
        """The stamp of the kubelet's socket at the last attempt to register."""
        self._registered = False
        self._streams_before = 0
        self._retry_at = 0.0

    def keep_registered(self) -> None:
        """Serves and registers again where need be. What stands in the way goes to `problem`."""
        kubelet = files.stamp(self._kubelet_socket)
        try:
            self._keep_served(kubelet)
            if self._kubelet_socket:
                self._keep_known_to(kubelet)
            else:
                self.problem = ""
        except Refusal as refusal:
            self.problem = str(refusal)

    def _keep_served(self, kubelet: object) -> None:
        if self._socket.is_taken_over():
            # Taking it back would have two plugins take turns for ever.
            self.close()
            cause = f"another device plugin has taken over {self._socket.path}"
            raise Refusal(cause, cure="Stop one of the two.", code="kubernetes.already-running")
        kubelet_replaced = self._registered and kubelet not in (None, self._kubelet_tried)
        if kubelet_replaced or not self._socket.is_served():
            self._registered, self._kubelet_tried = False, None
            # With no grace: when an old stream ends, the kubelet drops whoever then holds its name.
            self._socket.serve()

    def _keep_known_to(self, kubelet: object) -> None:
        if kubelet is None:
            raise Refusal(
                f"the kubelet's socket {self._kubelet_socket} is not there",
                cure="Start the kubelet, or correct --plugin-dir.",
                code="kubernetes.no-kubelet",
            )
        if self._registered and self.servicer.streams:
            self.problem, self._retry_at = "", time.monotonic() + _RETRY_SECONDS
            return
        if self._registered and self.servicer.streams_opened > self._streams_before:
            self.problem = f"the kubelet has stopped listening to {self.servicer.resource}."
            self._registered, self._retry_at = False, time.monotonic() + _RETRY_SECONDS
        if kubelet != self._kubelet_tried or time.monotonic() >= self._retry_at:
            self._kubelet_tried = kubelet
            self._register()

    def _register(self) -> None:
        self._registered, self._streams_before = False, self.servicer.streams_opened
        try:
            self._announce_socket()
        except Refusal:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            raise
        self._registered, self._retry_at = True, time.monotonic() + _FIRST_CALL_SECONDS
        self.registrations += 1
        self.problem = ""
        structlog.get_logger().info("registered", resource=self.servicer.resource, socket=self._socket.path)

    def _announce_socket(self) -> None:
        """Asks the kubelet to connect to whoever listens at the socket's path."""
        resource, name = self.servicer.resource, os.path.basename(self._socket.path)
        request = api.RegisterRequest(
            version=_VERSION, endpoint=name, resource_name=resource, options=PLUGIN_OPTIONS
        )
        try:
            client.call(
                self._kubelet_socket,
                f"/{_VERSION}.Registration/Register",
                request,
                api.Empty,
                _REGISTER_SECONDS,
            )
        except grpc.RpcError as error:
            raise Refusal(
                f"the kubelet at {self._kubelet_socket} did not register {resource}: {client.status_text(error)}",
                cure="See its log.",
                code="kubernetes.not-registered",
            ) from error

    def close(self) -> None:
        """Stops serving, and leaves the node's capacity standing, as a plugin that only restarts should."""
        was_registered, self._registered = self._registered, False
        self._socket.close()
        if was_registered and self._socket.is_taken_over():
            self._hand_over()

    def _hand_over(self) -> None:
        """Registers the plugin that has taken the socket.

        When our stream ends, the kubelet drops whoever then holds the resource's name. NVIDIA's plugin does not
        notice that, and would leave the node with no GPUs.
        """
        time.sleep(_DISCONNECT_SECONDS)
        log = structlog.get_logger()
        try:
            self._announce_socket()
        except Refusal as refusal:
            log.warning("warning", message=f"the other device plugin may need a restart, since {refusal}")
        else:
            log.info("handed-over", resource=self.servicer.resource, socket=self._socket.path)

    def withdraw(self) -> None:
        """Takes the resource off the node's capacity, unless it is now another plugin's, and stops serving."""
        if self._socket.is_taken_over():
            self.close()
            return
        self.servicer.withdraw()
        self._socket.close(grace=1)
