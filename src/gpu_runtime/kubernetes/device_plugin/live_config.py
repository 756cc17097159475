"""Decides when the plugin's settings change: once the new ones work on this node, and disturb no pod.

The kubelet counts devices by resource and id. A change of sharing, of MIG strategy or of names gives a GPU new
ids, so the kubelet would take one that is in use for a free one.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import structlog

from gpu_runtime.base.errors import Refusal, listed, reason
from gpu_runtime.kubernetes.common import in_use
from gpu_runtime.kubernetes.device_plugin import last_config
from gpu_runtime.kubernetes.device_plugin.allocate import prepare_allocator
from gpu_runtime.kubernetes.device_plugin.config import Config, check_sources, parse_config
from gpu_runtime.kubernetes.device_plugin.config_source import CONFIG_LABEL, ConfigSource, Revision
from gpu_runtime.kubernetes.device_plugin.resources import is_replica, make_resources
from gpu_runtime.node.model import Gpu
from gpu_runtime.service.watcher import NodeState, NodeWatcher, Observation, WatchOptions

# The reasons of the Events.
APPLIED, WAITING, REFUSED = "GPUConfigApplied", "GPUConfigWaiting", "GPUConfigRefused"
_RETRY_SECONDS = 2
_TRIAL_LASTS_SECONDS = 60


class Status(NamedTuple):
    """What has become of the configuration that the node is meant to have."""

    reason: str = APPLIED
    message: str = ""
    """Why it is not in force."""
    subject: Revision | None = None
    """None if there is no valid file."""


def changed_gpus(gpus: tuple[Gpu, ...], before: Config, after: Config) -> list[Gpu]:
    """Lists the GPUs that `before` offers and `after` offers otherwise, each with only such MIG devices."""
    try:
        old = _ids_by_uuid(gpus, before)
    except Refusal:  # nothing is on offer, but pods from when it was must not come to share
        return list(gpus) if (before.shares, before.mps) != (after.shares, after.mps) else []
    new = _ids_by_uuid(gpus, after)
    changed = {uuid for uuid, ids in old.items() if new.get(uuid) != ids}
    cut = (
        gpu._replace(mig_devices=tuple(mig for mig in gpu.mig_devices if mig.uuid in changed)) for gpu in gpus
    )
    return [gpu for gpu in cut if gpu.uuid in changed or gpu.mig_devices]


def _ids_by_uuid(gpus: tuple[Gpu, ...], config: Config) -> dict[str, set[tuple[str, ...]]]:
    """Gives each device's resources and ids, each with the directory of the MPS daemon that its pods depend on."""
    ids: dict[str, set[tuple[str, ...]]] = {}
    for resource, devices in make_resources(gpus, config, []).items():
        for device_id, accelerator in devices.items():
            daemon = config.mps_root if config.mps and is_replica(device_id) else ""
            ids.setdefault(accelerator.uuid, set()).add((resource, device_id, daemon))
    return ids


class _Trial:
    """One look at the node under other options, in a thread. The service's own watcher must not see it fail."""

    def __init__(self, options: WatchOptions, beside: NodeState | None) -> None:
        self._made_for, self._until = (options, beside), time.monotonic() + _TRIAL_LASTS_SECONDS
        self.watcher = NodeWatcher(options, lambda: None)
        self.thread = threading.Thread(target=self.watcher.check, name="trial", daemon=True)
        self.thread.start()

    def serves(self, options: WatchOptions, beside: NodeState | None) -> bool:
        is_fresh = self.thread.is_alive() or time.monotonic() < self._until
        return is_fresh and (options, beside) == self._made_for


class LiveConfig:
    """The settings in force, and the change that is due. Only the main thread may call its methods."""

    def __init__(self, overrides: dict[str, Any], kubelet_root_dir: str) -> None:
        """Begins with the stored settings. A single file that is not valid, with none stored, is refused."""
        check_sources(overrides)
        self._bare = parse_config("", overrides, [])
        self._kubelet_root_dir = kubelet_root_dir
        self._source = ConfigSource(overrides)
        self._store_warnings: list[str] = []
        self._stored = self._in_force = last_config.load(
            self._bare.plugin_dir, overrides, self._store_warnings
        )
        self._trial: _Trial | None = None
        self._judged: object = None
        self._retry_at = 0.0
        self._key = ""
        self._announced: object = None
        self._is_decided = False
        self.status = Status()
        if not self._bare.config_dir and not self._in_force:
            self._source.read()
            if self._source.refusal:
                raise self._source.refusal
            self._in_force = self._source.wanted

    @property
    def config(self) -> Config:
        return self._in_force.config if self._in_force else self._bare

    @property
    def is_settled(self) -> bool:
        """Whether GPUs may be offered. After a start, the stored settings are used only if the new ones cannot be."""
        return self._is_decided and self._in_force is not None

    @property
    def warnings(self) -> list[str]:
        return [*self._store_warnings, *self._source.warnings, self.status.message]

    def reload(self) -> None:
        if self._is_decided:
            self._source.read(self._key)
        self._trial = self._judged = None

    def follow(self, observation: Observation, node_labels: Mapping[str, str] | None) -> None:
        """Puts the wanted settings in force if they can be. `node_labels` is None if the Node cannot be read."""
        if self._bare.config_dir:
            if node_labels is None:
                unknown = f"the Node's label {CONFIG_LABEL} is not known, since the Node cannot be read."
                self._hold(WAITING, f"{unknown} Check NODE_NAME, the ClusterRole and the API server.")
                return
            self._key = node_labels.get(CONFIG_LABEL, "")
        self._source.follow(self._key)
        wanted = self._source.wanted
        if wanted is None:
            self._hold(REFUSED, str(self._source.refusal))
        elif self._in_force is None or wanted.config == self._in_force.config:
            self._adopt(wanted)
        elif (wanted, observation.state) != self._judged or time.monotonic() >= self._retry_at:
            self._judge(wanted, observation)

    def announce(self, record: Callable[..., None]) -> None:
        """Records an Event for each change of status, but none for a start that goes as it should."""
        status = self.status
        now = status.reason, status.subject or status.message
        if self._is_decided and now != self._announced:
            if status.message:
                record(status.reason, status.message)
            elif status.subject and self._announced:
                record(APPLIED, f"{status.subject.label} is in force.", warning=False)
            self._announced = now

    def note_working(self) -> None:
        """Stores the settings in force, which have proved that they can offer GPUs."""
        if self._in_force and self._in_force != self._stored:
            self._stored, self._store_warnings = self._in_force, [last_config.save(self._in_force)]

    def _adopt(self, wanted: Revision) -> None:
        if wanted != self._in_force:
            structlog.get_logger().info("configuration read", file=wanted.config.config_file)
        self._in_force, self.status, self._is_decided = wanted, Status(subject=wanted), True
        self._trial = self._judged = None

    def _hold(self, why: str, message: str) -> None:
        meanwhile = (
            "The earlier settings stay in force." if self._in_force else "Until then no GPU is offered."
        )
        self.status, self._is_decided = Status(why, f"{message} {meanwhile}", self._source.wanted), True

    def _judge(self, wanted: Revision, observation: Observation) -> None:
        try:
            state = self._state_under(wanted.config.watch_options, observation)
            if state is None:
                return
            has_devices = bool(make_resources(state.node.gpus, wanted.config, []))
            if obstacle := self._obstacle(wanted, state):
                self._hold(WAITING, obstacle)
            else:
                if has_devices:  # last, since it writes the CDI specs
                    prepare_allocator(state, wanted.config, [])
                self._adopt(wanted)
        except (Refusal, OSError) as error:
            self._hold(REFUSED, f"{wanted.label} cannot be used on this node: {reason(error)}")
        self._judged, self._retry_at = (wanted, observation.state), time.monotonic() + _RETRY_SECONDS

    def _state_under(self, options: WatchOptions, observation: Observation) -> NodeState | None:
        """Gives the node as settings with these options find it, or None if that is not known yet."""
        if options == self.config.watch_options:
            return observation.state if observation.state and observation.state.options == options else None
        if observation == Observation():
            return None
        if not (self._trial and self._trial.serves(options, observation.state)):
            self._trial = _Trial(options, observation.state)
        if self._trial.thread.is_alive():
            return None
        if refusal := self._trial.watcher.observation.refusal:
            raise refusal
        return self._trial.watcher.observation.state

    def _obstacle(self, wanted: Revision, state: NodeState) -> str:
        """Says which pods the change has to wait for, or gives an empty string."""
        changed = changed_gpus(state.node.gpus, self.config, wanted.config)
        busy = (
            in_use.by_plugin_pods(self._kubelet_root_dir, self.config.plugin_dir, changed) if changed else {}
        )
        if not busy:
            return ""
        names = listed((f"GPU {gpu.index}" for gpu in changed if gpu in busy), 8)
        pods = os.path.join(self._kubelet_root_dir, "pods")
        if not os.path.isdir(pods):
            # The kubelet's checkpoint keeps a pod that has ended until the next allocation, which may never come.
            message = (
                f"{wanted.label} changes how {names} is offered, which a pod may still have. "
                f"To make such a change wait for pods, mount {pods}."
            )
            structlog.get_logger().warning("warning", message=message)
            return ""
        gpu = next(gpu for gpu in changed if gpu in busy)
        return (
            f"{wanted.label} waits, since it would share or withdraw what is in use: {names}. "
            f"For GPU {gpu.index}, {busy[gpu].cause}. {busy[gpu].cure} Cordon the node to keep new pods off it."
        )
