"""The kernel's announcements of modules and devices that come and go."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable, Mapping

from pyroute2 import UeventSocket

_KERNEL_GROUP = 1


def listen(on_event: Callable[[Mapping[str, str]], None], on_failure: Callable[[Exception], None]) -> None:
    """Calls `on_event` from a thread of its own. Events can be lost, so callers must poll as well."""

    def receive() -> None:
        try:
            with UeventSocket() as socket:
                socket.bind(groups=_KERNEL_GROUP)
                while True:
                    try:
                        for event in socket.get():
                            on_event(event)
                    except OSError as error:
                        if error.errno != errno.ENOBUFS:  # a burst overran the socket
                            raise
        except Exception as error:
            on_failure(error)

    threading.Thread(target=receive, name="uevents", daemon=True).start()
