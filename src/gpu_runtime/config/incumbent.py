"""NVIDIA's /etc/nvidia-container-runtime/config.toml, in our terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from gpu_runtime.config import documents
from gpu_runtime.config.settings import CAPABILITIES

_UNSET = object()


def _same(value: object) -> object:
    return value


def _unless_empty(value: object) -> object:
    return _UNSET if value == "" else value


def _negated(value: object) -> object:
    return not value if isinstance(value, bool) else value


def _split(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _capabilities(value: object) -> object:
    names = _split(value)
    return list(CAPABILITIES) if isinstance(names, list) and "all" in names else names


def _host_ldconfig(value: object) -> object:
    # Without "@" it names the image's ldconfig, which we never run. The two usual names are our default.
    if isinstance(value, str):
        usual = value in ("@/sbin/ldconfig", "@/sbin/ldconfig.real")
        return value[1:] if value.startswith("@") and not usual else _UNSET
    return value


_TRANSLATIONS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "accept-nvidia-visible-devices-envvar-when-unprivileged": (
        "requests.accept-env-when-unprivileged",
        _same,
    ),
    "accept-nvidia-visible-devices-as-volume-mounts": ("requests.accept-volume-mounts", _same),
    "disable-require": ("requests.check-requirements", _negated),
    "swarm-resource": ("requests.swarm-variables", _split),
    "supported-driver-capabilities": ("requests.allowed-capabilities", _capabilities),
    "nvidia-container-cli.root": ("driver-root", _unless_empty),
    "nvidia-container-cli.load-kmods": ("load-kernel-modules", _same),
    "nvidia-container-cli.ldconfig": ("ldconfig", _host_ldconfig),
    "nvidia-container-runtime.runtimes": ("runtimes", _same),
    "nvidia-container-runtime.debug": (
        "log-file",
        lambda path: _UNSET if path in ("", "/dev/null") else path,
    ),
    "nvidia-container-runtime.modes.legacy.cuda-compat-mode": (
        "cuda-compat",
        lambda mode: mode != "disabled",
    ),
    "nvidia-container-runtime.modes.cdi.spec-dirs": ("cdi-spec-dirs", _same),
    "nvidia-container-runtime.modes.cdi.annotation-prefixes": ("cdi-annotation-prefixes", _same),
    "features.ignore-imex-channel-requests": ("features.imex", lambda on: "ignore" if on is True else _UNSET),
    "features.disable-imex-channel-creation": ("create-imex-channels", _negated),
    "features.no-additional-gids-for-device-nodes": ("device-groups", _negated),
}

# Key -> (values that need no remark, why it has no effect).
_WITHOUT_EFFECT: dict[str, tuple[tuple[object, ...], str]] = {
    "nvidia-container-cli.no-cgroups": ((False,), "whether cgroup rules apply is decided for each container"),
    "nvidia-container-cli.no-pivot": ((False,), "nothing here needs pivot_root"),
    "nvidia-container-cli.user": (("",), "NVML runs as the caller"),
    "nvidia-container-cli.ldcache": (("", "/etc/ld.so.cache"), "name further directories in library-dirs"),
    "nvidia-container-cli.debug": (("",), "everything is logged to log-file"),
    "nvidia-container-cli.environment": (([],), "no helper program is run"),
    "nvidia-container-runtime.mode": (("auto",), "there are no modes; a request means the same everywhere"),
    "features.allow-ldconfig-from-container": ((False,), "nothing of an image is ever run"),
}


def translate(data: bytes, notes: list[str]) -> Iterator[tuple[str, str, object]]:
    """Our key, NVIDIA's key and the value. Like NVIDIA's toolkit, it passes over keys that it does not know."""
    try:
        document = tomlkit.parse(documents.decode_configuration(data)).unwrap()
    except (TOMLKitError, RecursionError) as error:
        raise ValueError(f"it is not TOML: {error}") from None
    for name, value in _flatten(document):
        leaf = name.rpartition(".")[2]
        if name in _TRANSLATIONS:
            key, convert = _TRANSLATIONS[name]
            if (converted := convert(value)) is not _UNSET:
                yield key, name, converted
        elif name in _WITHOUT_EFFECT and value not in _WITHOUT_EFFECT[name][0]:
            notes.append(f"{name} has no effect: {_WITHOUT_EFFECT[name][1]}")
        elif leaf in _TRANSLATIONS:
            notes.append(
                f"{name} has no effect, here or in NVIDIA's toolkit: move {leaf} above the first [table]"
            )


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
