"""Gives the wrapper's launcher what it needs to skip Python: the runtime, and the words that mark a request.

`install` writes these values into the launcher, and sets its modification time to the configuration's. When
the two times differ, the launcher calls `refresh`, which leaves a cache that is stamped in the same way.
Launchers outlive upgrades, so the answer and the cache are stored formats. See hooks/gpu-runtime.sh.in.
"""

from __future__ import annotations

import binascii
import os

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache, files
from gpu_runtime.oci.runtime import find_runtime
from gpu_runtime.request.sources import request_markers

CACHE_NAME = "launcher-1"
_UNKNOWN_CONFIG = "?"
# The shell takes quadratic time to split its values. There are fewer one-character markers than this.
_MOST_MARKERS = 80
_LONGEST_MARKER = 64


def is_chosen(settings: Settings) -> bool:
    """Whether the operator has set `runtimes`. Spelling out the default, as NVIDIA's stock file does, is no choice."""
    return settings.runtimes != Settings().runtimes


def runtime_path(settings: Settings, preferred: str = "") -> str:
    """Finds the low-level runtime, or gives "". Every call then goes to Python, which says what is wrong.

    `preferred` is the one that a launcher stays with, unless the operator has chosen.
    """
    try:
        first = (preferred,) if preferred and not is_chosen(settings) else ()
        return find_runtime((*first, *settings.runtimes))
    except Refusal:
        return ""


def cache_name(preferred: str) -> str:
    """Names the cache of the launchers that prefer this runtime. Those that would answer alike share one."""
    if preferred in ("", runtime_path(Settings())):
        return CACHE_NAME
    return f"{CACHE_NAME}-{binascii.crc32(os.fsencode(preferred)):08x}"


def grep_arguments(settings: Settings) -> str:
    """Spells the configuration's markers as arguments for grep, which the shell will split at spaces."""
    markers = [_plain_prefix(marker)[:_LONGEST_MARKER] for marker in request_markers(settings)]
    # A marker's beginning matches wherever it does, so a shorter one can only send more calls to Python.
    while len(markers := list(dict.fromkeys(markers))) > _MOST_MARKERS:
        length = max(map(len, markers)) - 1
        markers = [marker[:length] for marker in markers]
    return " ".join(f"-e{marker}" for marker in markers)


def _plain_prefix(marker: str) -> str:
    """Cuts a marker at the first character that JSON or the shell might spell in another way.

    If nothing is left, it gives a quote. That is in every spec, so every container then goes to Python.
    """
    for position, character in enumerate(marker):
        if not (character.isascii() and character.isalnum()) and character not in "_.-":
            return marker[:position] or '"'
    return marker or '"'


def refresh(
    remembered_config: str, watched_config: str, cache_path: str, last_answer: str, preferred: str = ""
) -> str:
    """Answers a launcher with `MARKERS|RUNTIME`, and caches that for as long as `watched_config` is unchanged.

    While the configuration is broken, `last_answer` stands, so that ordinary containers keep working.
    """
    # This comes before the file is read, so that an edit made meanwhile leaves the cache stale.
    status = files.status_of(watched_config)
    try:
        settings = load_settings(find_config(remembered_config))
        answer = f"{grep_arguments(settings)}|{runtime_path(settings, preferred)}"
    except Refusal:
        answer = last_answer
    if watched_config == _UNKNOWN_CONFIG or answer.endswith("|"):
        return answer
    try:
        directory = cache.open_state_dir(os.path.dirname(cache_path), create=True)
        data = os.fsencode(f"{watched_config}\n{answer}\n")
        files.replace_file(
            os.path.basename(cache_path), data, mtime_ns=status and status.st_mtime_ns, dir_fd=directory
        )
    except OSError:
        pass  # the launcher will ask again
    return answer
