"""Whether the configuration is valid, and whether it has silenced NVIDIA's."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.keys import KEYS
from gpu_runtime.config.load import INCUMBENT_CONFIG, read_config
from gpu_runtime.config.parse import parse_config
from gpu_runtime.diagnostics.doctor.finding import (
    Finding,
    failure,
    listed,
    ok,
    refused,
    warning,
)
from gpu_runtime.diagnostics.doctor.host import Host

_CHECK = "gpu-runtime-ctl config"
_POLICY = ("requests.", "features.", "cdi-annotation-prefixes", "create-imex-channels", "device-groups")


def check(host: Host) -> Iterator[Finding]:
    if host.config_error:
        cause = refused("", host.config_error).cause
        cure = "Correct it: GPU containers are refused until then. The other checks used its valid lines."
        yield failure("config.invalid", cause, cure, _CHECK)
        return
    yield ok("config.ok", f"{host.config} is valid" if host.config else "no file, so the defaults apply")
    for note in host.parsed.notes:
        yield warning("config.no-effect", note, f"Take it out of {host.config}.", _CHECK)
    if dropped := _dropped_policy(host):
        yield warning(
            "config.toml-not-read",
            f"{INCUMBENT_CONFIG} sets {listed(dropped)}, but {host.config} is read in its place",
            "Carry those keys over, or set them there to say that you mean to differ. This prints them:",
            "gpu-runtime-ctl config --convert",
        )


def _dropped_policy(host: Host) -> list[str]:
    def plain(value: object) -> object:
        return set(value) if isinstance(value, tuple) else value

    try:
        theirs = parse_config(INCUMBENT_CONFIG, read_config(INCUMBENT_CONFIG))
    except Refusal:
        return []
    return [
        theirs.spelled[key]
        for key, value in theirs.values.items()
        if key.startswith(_POLICY)
        and key not in host.parsed.values
        and plain(value) != plain(getattr(host.settings, KEYS[key][0]))
    ]
