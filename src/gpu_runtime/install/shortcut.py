"""What the launcher must know of the configuration to skip Python: the runtime, and what marks a request.

It is written into the launcher, whose modification time is set to the configuration's. When the two times
differ, the launcher asks `refresh`, which leaves a record that is stamped in the same way.
"""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache, files
from gpu_runtime.oci.runtime import find_runtime
from gpu_runtime.request.sources import request_markers

RECORD_NAME = "launcher-1"
UNKNOWN = "?"


def shortcut(settings: Settings) -> str:
    """`ARGUMENTS FOR GREP|RUNTIME`. With no runtime, every call goes to Python, which says what is wrong."""
    try:
        runtime = find_runtime(settings.runtimes)
    except Refusal:
        runtime = ""
    return " ".join(f"-e{_plain_start(marker)}" for marker in request_markers(settings)) + f"|{runtime}"


def _plain_start(marker: str) -> str:
    """The part that neither JSON nor the shell would spell differently. A quote is in every spec."""
    end = next(
        (i for i, each in enumerate(marker) if not (each.isascii() and each.isalnum()) and each not in "_.-"),
        None,
    )
    return marker[:end] or '"'


def refresh(remembered_config: str, watched: str, record: str, last: str) -> str:
    # Before the file is read, so that an edit made meanwhile makes the record stale.
    status = files.status_of(watched)
    try:
        answer = shortcut(load_settings(find_config(remembered_config)))
    except Refusal:
        answer = last
    if watched == UNKNOWN or answer.endswith("|"):
        return answer
    try:
        directory = cache.open_state_dir(os.path.dirname(record), create=True)
        data = os.fsencode(f"{watched}\n{answer}\n")
        files.replace_file(
            os.path.basename(record), data, mtime_ns=status and status.st_mtime_ns, dir_fd=directory
        )
    except OSError:
        pass
    return answer
