"""Keeps a node's labels true, wherever they are published: on the Node, or in a file of Node Feature Discovery."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.kubernetes.common.features import Features, read_features
from gpu_runtime.kubernetes.common.labels import DRIVER_LABELS, Labels, Offering, as_lines, make_labels
from gpu_runtime.kubernetes.common.options import ServiceConfig
from gpu_runtime.linux import files
from gpu_runtime.service.process import Notices
from gpu_runtime.service.watcher import NodeState, Observation

if TYPE_CHECKING:
    from gpu_runtime.kubernetes.common.own_node import OwnNode

LABEL_GROUP = "features"
_RECHECK_SECONDS = 60

Output = Callable[[Labels | None], None]
"""Publishes labels, and writes nothing if they are there already. None leaves them to another service."""


def to_file(path: str) -> Output:
    """Publishes to a feature file. NFD skips the temporary file, whose name begins with a dot."""

    def write(labels: Labels | None) -> None:
        if labels is None or files.read_text(path) == as_lines(labels):
            return
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            files.replace_file(path, as_lines(labels).encode())
        except OSError as error:
            raise Refusal(
                f"cannot write the labels to {path}: {reason(error)}",
                cure="Mount its directory, writable, or name another file.",
                code="kubernetes.labels-unwritable",
            ) from error

    return write


def outputs_of(config: ServiceConfig, own_node: OwnNode | None) -> list[Output]:
    """Gives the places where a service's options have it publish."""
    outputs = [to_file(config.labels_file)] if config.labels_file else []
    if own_node and config.node_labels:
        outputs.append(lambda labels: own_node.set_labels(LABEL_GROUP, labels))
    return outputs


class Labeller:
    """Works the labels out in a thread of its own, because NVML can take minutes. With no outputs it does nothing."""

    def __init__(self, outputs: Sequence[Output], machine_file: str = "") -> None:
        self._outputs, self._machine_file = outputs, machine_file
        self._wanted: tuple[Observation, Offering | None] = Observation(), None
        self._features: Features | None = None
        self._read_from: NodeState | None = None
        self._read_at = 0.0
        self._wake = threading.Event()
        self.threads = [threading.Thread(target=self._run, name="labels", daemon=True)] if outputs else []

    def update(self, observation: Observation, offering: Offering | None) -> None:
        """Says what to describe. With no `offering`, the labels are left as they are. It never waits."""
        if (observation, offering) != self._wanted:
            self._wanted = observation, offering
            self._wake.set()

    def _run(self) -> None:
        notices = Notices()
        while True:
            self._wake.clear()
            warnings: list[str] = []
            try:
                labels = self.work_out(*self._wanted, warnings)
            except Refusal as refusal:
                warnings.append(f"the labels stay as they are: {refusal}")
            else:
                self._publish(labels, warnings)
            notices.say(warnings)
            self._wake.wait(_RECHECK_SECONDS)

    def _publish(self, labels: Labels | None, warnings: list[str]) -> None:
        for output in self._outputs:
            try:
                output(labels)
            except Refusal as refusal:
                warnings.append(str(refusal))

    def work_out(
        self, observation: Observation, offering: Offering | None, warnings: list[str]
    ) -> Labels | None:
        """Gives the labels, or None if nothing is known that would correct those of an earlier process.

        While the driver is gone, the hardware's labels stay: without them, DaemonSets would lose their pods.
        """
        state = observation.state
        if offering is None:
            return None
        if observation.refusal and observation.refusal.code == "node.no-hardware":
            return {}
        if state is None:
            return None
        features = self._features
        is_old = features and features.may_change and time.monotonic() - self._read_at >= _RECHECK_SECONDS
        if features is None or state is not self._read_from or (is_old and not observation.driver_gone):
            self._read_at = time.monotonic()
            features = read_features(state.settings, state.node, self._machine_file, features)
            self._features, self._read_from = features, state
        labels = make_labels(features, offering, warnings)
        if observation.driver_gone:
            return {name: value for name, value in labels.items() if not name.startswith(DRIVER_LABELS)}
        return labels


def remove_labels(config: ServiceConfig) -> None:
    """Removes what a service with these options has published, for when it leaves a node for good."""
    if not (config.labels_file or config.node_name):
        cure = "Give --node-name or --labels-file."
        raise Refusal("it is not known where the labels are", cure=cure, code="command.no-node-name")
    if config.labels_file and os.path.lexists(config.labels_file):
        os.unlink(config.labels_file)
    if config.node_name:
        from gpu_runtime.kubernetes.common.cluster import Cluster
        from gpu_runtime.kubernetes.common.own_node import label_patch

        cluster = Cluster(config.kubeconfig, config.node_name)
        if patch := label_patch(next(cluster.node_changes())["metadata"], {LABEL_GROUP: {}}):
            cluster.patch_node({"metadata": patch})
