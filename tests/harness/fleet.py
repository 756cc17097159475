"""A Kubernetes cluster of several bare nodes, each a Machine with its own kubelet and containerd.

    with Fleet(directory, image, {"gpu-a": {"profile": "dgx-a100"}, "cpu": None}) as fleet:
        fleet.helm("install", "gpu", CHART, ...)
        fleet.workers["gpu-a"].wait_for_allocatable({GPU: 8})

A node has nothing of gpu-runtime's, and no Python. Its simulated hardware is at HARDWARE, which is the same
path on every node, so one configuration serves them all. The control plane's machine routes between the nodes
and their pods. There is no kube-proxy and no DNS.
"""

import contextlib
import os
import sys

from pyroute2 import IPRoute

from gpu_runtime.simulator import build_node
from tests.harness import REPOSITORY, cgroups
from tests.harness.control_plane import ControlPlane
from tests.harness.machines import Daemon, Machine
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import find_program
from tests.harness.waiting import wait_for
from tests.harness.worker import Worker, need_programs

HARDWARE = "/opt/hardware"
HELM = REPOSITORY / ".tools/kubernetes/helm/bin/helm"

_ROUTER = "192.0.2.1"
# What systemd's Restart=always does for containerd's own unit. Each start is counted.
_SUPERVISOR = "while :; do echo >>/run/containerd-starts; containerd; sleep 0.2; done"


class FleetWorker(Worker):
    """`node` is its SimulatedNode, or None if it has no GPU."""

    def __init__(self, fleet, machine, name, number, node):
        address, pod_subnet = f"192.0.2.{10 + number}", f"198.51.100.{32 * number}/27"
        super().__init__(fleet, machine, name, address, pod_subnet)
        self.node = node
        self._plug_in(fleet.machine, f"node{number}", pod_subnet)
        machine.output("mkdir", HARDWARE)
        if node:
            machine.output("mount", "--bind", node.root, HARDWARE)
        for python in {os.path.realpath(path) for path in (sys.executable, "/usr/bin/python3")}:
            if os.path.exists(python):
                machine.output("mount", "--bind", find_program("false"), python)

    def start_containerd(self):
        supervisor = self.machine.directory / "containerd"
        supervisor.write_text(f"#!/bin/sh\n{_SUPERVISOR}\n")
        supervisor.chmod(0o755)
        Daemon(self.machine, [supervisor], ready=["test", "-S", "/run/containerd/containerd.sock"])

    def containerd_starts(self):
        return len(self.machine.path("/run/containerd-starts").read_text())

    def labels(self):
        return self.node_object()["metadata"]["labels"]

    def label(self, labels):
        """Sets labels. The value None removes one."""
        self.control_plane.api("PATCH", self.path, {"metadata": {"labels": labels}})

    def _plug_in(self, router, port, pod_subnet):
        with IPRoute() as netlink:
            peer = {"ifname": "eth0", "net_ns_pid": int(self.machine.pid)}
            netlink.link("add", ifname=port, kind="veth", net_ns_pid=int(router.pid), peer=peer)
        _ip(router, f"link set {port} master nodes up", f"route add {pod_subnet} via {self.address}")
        _ip(self.machine, f"address add {self.address}/24 dev eth0", "link set eth0 up")
        _ip(self.machine, f"route add default via {_ROUTER}")


class Fleet(ControlPlane):
    """`hardware` gives, by each node's name, the arguments of `build_node`, or None for no GPU. At most 8."""

    def __init__(self, directory, image, hardware, feature_gates=()):
        need_programs()
        with contextlib.ExitStack() as on_failure:
            self._machines = on_failure
            router = self._boot(directory / "control")
            _ip(
                router,
                "link add nodes type bridge",
                f"address add {_ROUTER}/24 dev nodes",
                "link set nodes up",
            )
            super().__init__(router, _ROUTER, feature_gates)
            self.workers = {}
            for number, (name, options) in enumerate(hardware.items()):
                machine = self._boot(directory / name)
                node = None if options is None else build_node(machine.directory / "node", **options)
                worker = self.workers[name] = FleetWorker(self, machine, name, number, node)
                worker.start_containerd()
                worker.load_images(image)
                # Several kubelets that look five times a second would keep two cores busy.
                worker.start_kubelet({"nodeStatusUpdateFrequency": "1s"})
            wait_for(lambda: self.takes_pods(len(hardware)), lambda: self.kubectl("describe", "nodes"))
            self._machines = on_failure.pop_all()

    def load(self, archive):
        for worker in self.workers.values():
            worker.load(archive)

    def helm(self, *arguments):
        """The stdout of a Helm command that has to succeed."""
        if not HELM.exists():
            lacking("Helm is missing: run scripts/fetch-kubernetes")
        return self.machine.output(HELM, *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._machines.close()

    def _boot(self, directory):
        directory.mkdir(parents=True)
        machine = Machine(directory, cgroups.host_version())
        self._machines.callback(machine.close)
        machine.output("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
        return machine


def _ip(machine, *commands):
    for command in commands:
        machine.output("busybox", "ip", *command.split())
