"""The kernel's announcements of modules and devices that come and go."""

from __future__ import annotations

import errno
import threading

import structlog
from pyroute2 import UeventSocket

_KERNEL_GROUP = 1


def wake_on_gpu_events(wake: threading.Event) -> None:
    """Sets `wake`, from a thread of its own, when one of NVIDIA's modules, a PCI device or a DRM node changes.

    Callers must poll as well: events can be lost, and MIG and package upgrades send none.
    """
    threading.Thread(target=_receive, args=(wake,), name="uevents", daemon=True).start()


def _receive(wake: threading.Event) -> None:
    try:
        with UeventSocket() as socket:
            socket.bind(groups=_KERNEL_GROUP)
            while True:
                try:
                    for event in socket.get():
                        if "nvidia" in event.get("DEVPATH", "") or event.get("SUBSYSTEM") in ("pci", "drm"):
                            wake.set()
                except OSError as error:
                    if error.errno != errno.ENOBUFS:  # a burst overran the socket
                        raise
    except Exception as error:
        log = structlog.get_logger()
        log.warning("no kernel events, so changes are found by polling alone", reason=str(error))
