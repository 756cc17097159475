"""Prepares and unprepares claims.

A record is written before its spec and removed after it, so whatever a crash leaves, repeating either call
finishes the job. A record never stands in for the work: each prepare looks at the node and writes the spec.
"""

from __future__ import annotations

import os
import threading
import time

import structlog

from gpu_runtime.base.errors import Refusal, quoted, reason
from gpu_runtime.cdi.generate import Document
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.kubernetes.common import specs
from gpu_runtime.kubernetes.common.tenants import Tenants
from gpu_runtime.kubernetes.dra import names
from gpu_runtime.kubernetes.dra.catalog import Catalog, Stock
from gpu_runtime.kubernetes.dra.claim import Allocation, Reference, Result, read_allocation
from gpu_runtime.kubernetes.dra.cluster import NOT_FOUND, Cluster, ClusterError
from gpu_runtime.kubernetes.dra.config import Config
from gpu_runtime.kubernetes.dra.opaque import check_settings
from gpu_runtime.kubernetes.dra.state import SET_ASIDE, Record, Store
from gpu_runtime.linux import files
from gpu_runtime.node.health.ledger import FaultStore
from gpu_runtime.node.health.memory import boot_id
from gpu_runtime.node.model import Accelerator
from gpu_runtime.service.watcher import NodeWatcher

Grants = dict[str, Accelerator]
"""By device name."""


class Preparer:
    """Any thread may use it."""

    def __init__(
        self, config: Config, cluster: Cluster, tracker: NodeWatcher, catalog: Catalog, ledger: FaultStore
    ) -> None:
        self.store = Store(config.kubelet_root_dir, _set_aside)
        self._config, self._cluster = config, cluster
        self._tracker, self._catalog, self._ledger = tracker, catalog, ledger
        settings = load_settings(find_config())
        self._boot, self._spec_dir = boot_id(settings.host_root), specs.spec_dir(settings)
        # Over the files only, so that an unprepare waits for neither NVML nor the API server.
        self._lock = threading.Lock()

    def recover(self) -> None:
        """Clears away what a crash has left half written."""
        for name in files.list_names(self.store.directory):
            if name.startswith(files.TEMPORARY_PREFIX):
                files.discard(os.path.join(self.store.directory, name))
        self.store.read_all()

    def prepare(self, claim: Reference, deadline: float) -> tuple[Result, ...]:
        allocation = self._allocation(claim)
        if not allocation.results:
            return ()

        def plan(*, retry: bool) -> tuple[Stock, Grants, Document]:
            stock = self._look(deadline, retry=retry)
            grants = self._grants(stock, claim, allocation.results)
            return stock, grants, self._spec(stock, claim, grants)

        try:
            stock, grants, spec = plan(retry=False)
        except Refusal:
            self._tracker.refresh()
            stock, grants, spec = plan(retry=True)
        for result in allocation.results:
            check_settings(allocation.settings, result, is_mig=bool(grants[result.device].mig))
        # NVIDIA's plugin takes no lock, so its pods can arrive at any time.
        tenants = self._catalog.ownership.find_tenants([grant.gpu for grant in grants.values()])
        with self._lock:
            # The kubelet has given up by now, and may already have sent the unprepare.
            if time.monotonic() > deadline:
                raise _too_slow()
            record = self._record(stock, claim, allocation.results, grants)
            earlier = self.store.read(claim.uid)
            if not (earlier and earlier.boot_id == self._boot and earlier.uuids == record.uuids):
                self._check_available(record, grants, tenants)
            self._commit(record, spec, earlier)
        return allocation.results

    def unprepare(self, claim: Reference) -> None:
        """Needs neither the claim, which may be gone, nor a GPU, nor even the record."""
        with self._lock:
            record = self.store.read(claim.uid)
            if record:
                _remove_spec(os.path.dirname(record.spec), claim.uid)
            _remove_spec(self._spec_dir, claim.uid)
            _remove(self.store.path(claim.uid) + SET_ASIDE)
            _remove(self.store.path(claim.uid))

    def keep_specs(self, stock: Stock) -> list[str]:
        """A container that restarts gets its claim's spec with no new prepare. Gives the problems."""
        problems = []
        with self._lock:
            for earlier in self.store.read_all():
                if earlier.boot_id != self._boot:
                    continue
                claim, grants = earlier.claim, None
                try:
                    grants = self._grants(stock, claim, earlier.results)
                    spec = self._spec(stock, claim, grants)
                    self._commit(self._record(stock, claim, earlier.results, grants), spec, earlier)
                except Refusal as refusal:
                    # A vanished MIG device's numbers go to its successor, which may be another tenant's.
                    if grants is None:
                        files.discard(earlier.spec)
                    problems.append(
                        f"the spec of claim {claim.namespace}/{claim.name} is not renewed: {refusal}"
                    )
        return problems

    def _allocation(self, claim: Reference) -> Allocation:
        self.store.path(claim.uid)
        try:
            document = self._cluster.claim(claim.namespace, claim.name)
        except ClusterError as error:
            # A restarted kubelet asks again, and running pods should not depend on the API server for that.
            with self._lock:
                record = self.store.read(claim.uid)
            if error.status == NOT_FOUND or not record or record.boot_id != self._boot:
                raise
            return Allocation(record.results)
        return read_allocation(document, claim, self._config.node_name)

    def _look(self, deadline: float, *, retry: bool) -> Stock:
        findings = self._tracker.confirm(deadline - time.monotonic())
        if findings is None:
            raise _too_slow()
        # The last inventory may have other device numbers, and the kubelet tries again.
        if findings.problem or not findings.inventory:
            raise Refusal(findings.problem)
        return self._catalog.stock_of(findings.inventory, retry=retry)

    def _grants(self, stock: Stock, claim: Reference, results: tuple[Result, ...]) -> Grants:
        """A prepared claim keeps a device that is withheld from new ones, as long as the node has it."""
        grants = {name: device.grant for name, device in stock.devices.items()}
        if (earlier := self.store.read(claim.uid)) and earlier.boot_id == self._boot:
            present = {
                grant.uuid: grant
                for gpu in stock.inventory.node.gpus
                for grant in [
                    Accelerator(gpu, mig) for mig in (gpu.mig_devices if gpu.mig_enabled else [None])
                ]
            }
            grants = {name: present[uuid] for name, uuid in earlier.uuids.items() if uuid in present} | grants
        for result in results:
            if result.device not in grants:
                raise Refusal(
                    f"the claim was allocated {quoted(result.device)}, which this node no longer offers. MIG or "
                    "the driver's settings have changed, the GPU has failed, or a device plugin has given it out: "
                    "create the pod and its claim again."
                )
        return {result.device: grants[result.device] for result in results}

    def _spec(self, stock: Stock, claim: Reference, grants: Grants) -> Document:
        devices = {names.cdi_name(claim.uid, name): [grant] for name, grant in grants.items()}
        driver = stock.inventory.node.driver
        if gone := [each.source for each in driver.libraries if not os.path.exists(each.source)]:
            raise Refusal(f"the driver's file {gone[0]} has gone. Finish installing the driver.")
        try:
            return specs.host_spec(stock.inventory, names.CDI_KIND, devices, self._config.hook_path)
        except KeyError as error:
            raise Refusal(f"the node has no device {error}. Look for NVRM lines in `dmesg`.") from None

    def _record(self, stock: Stock, claim: Reference, results: tuple[Result, ...], grants: Grants) -> Record:
        self._spec_dir = specs.spec_dir(stock.inventory.settings)
        uuids = {name: grant.uuid for name, grant in grants.items()}
        return Record(
            claim, self._boot, os.path.join(self._spec_dir, names.spec_name(claim.uid)), results, uuids
        )

    def _check_available(self, record: Record, grants: Grants, tenants: Tenants) -> None:
        """Admin access is for looking at devices that are busy or ill, so nothing here concerns it."""
        # No container outlasts a boot, so neither does a hold.
        holders = {
            other.uuids[result.device]: other.claim
            for other in self.store.read_all()
            for result in other.results
            if other.claim.uid != record.claim.uid and other.boot_id == self._boot and not result.admin
        }
        for name in (result.device for result in record.results if not result.admin):
            grant = grants[name]
            if grant.gpu in tenants:
                self._catalog.expire()
                raise Refusal(f"{name} is not free: {tenants[grant.gpu]}")
            if fault := self._ledger.fault_of(grant.gpu, grant.mig):
                raise Refusal(
                    f"{name} ({grant.uuid}) is unhealthy: {fault.reason}. Create the pod and its claim again, "
                    "to be given another."
                )
            if holder := holders.get(grant.uuid):
                raise Refusal(
                    f"{name} is still prepared for the claim {holder.namespace}/{holder.name}. Wait for its pods "
                    f"to end. If none is left on this node, remove {self.store.path(holder.uid)}."
                )

    def _commit(self, record: Record, spec: Document, earlier: Record | None) -> None:
        if earlier and earlier.spec != record.spec:
            _remove_spec(os.path.dirname(earlier.spec), record.claim.uid)
        if record != earlier:
            self.store.write(record)
        _remove(_nvidias_twin(record.spec))
        try:
            specs.write_spec(record.spec, spec)
        except Refusal:
            if not earlier:
                files.discard(self.store.path(record.claim.uid))
            raise


def _too_slow() -> Refusal:
    return Refusal("the GPUs could not be checked in time. See whether `nvidia-smi` works on the node.")


def _remove_spec(directory: str, uid: str) -> None:
    path = os.path.join(directory, names.spec_name(uid))
    _remove(_nvidias_twin(path))
    _remove(path)


def _nvidias_twin(spec_path: str) -> str:
    """What NVIDIA's driver wrote for the same claim. Beside ours, engines would accept neither."""
    return spec_path.removesuffix(".json") + ".yaml"


def _remove(path: str) -> None:
    try:
        if os.path.lexists(path):
            os.unlink(path)
    except OSError as error:
        raise Refusal(f"cannot remove {reason(error)}. Make its directory writable for the driver.") from None


def _set_aside(path: str, why: str) -> None:
    aside = path + SET_ASIDE
    try:
        os.replace(path, aside)
        outcome = (
            f"It is set aside as {aside} until the claim is unprepared. The next prepare writes a new one."
        )
    except OSError as error:
        outcome = f"It cannot be set aside: {error.strerror}. Remove it."
    structlog.get_logger().warning(
        "warning", message=f"the claim state {path} cannot be read: {why}. {outcome}"
    )
