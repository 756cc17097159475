"""NVIDIA's /etc/nvidia-container-runtime/config.toml: its keys, and what each means in our terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

from gpu_runtime.base.errors import quoted
from gpu_runtime.config import documents, keys
from gpu_runtime.config.settings import CAPABILITIES, Settings
from gpu_runtime.config.validation import check, did_you_mean


class Key(NamedTuple):
    """A key of NVIDIA's file. One with neither `ours` nor `no_effect` is passed over in silence."""

    default: object
    """NVIDIA's default, which also gives the type."""
    ours: str = ""
    """The key of ours that it sets."""
    convert: Callable[[Any], object] = lambda value: value
    """Makes our value of it, or None to leave ours unset. A wrong type is left for our validator."""
    no_effect: str = ""
    """Why another value than the default changes nothing here."""
    stock: bool = False
    """Whether NVIDIA's stock file spells it out."""


def _negated(value: object) -> object:
    return not value if isinstance(value, bool) else value


def _split(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _capabilities(value: object) -> object:
    names = _split(value)
    return list(CAPABILITIES) if isinstance(names, list) and "all" in names else names


def _unless(*unset: str) -> Callable[[Any], object]:
    return lambda value: None if value in unset else value


def _host_ldconfig(value: object) -> object:
    """Without "@" it names the image's ldconfig, which we never run. The two usual names are our default."""
    if not isinstance(value, str):
        return value
    is_usual = value in ("@/sbin/ldconfig", "@/sbin/ldconfig.real")
    return value[1:] if value.startswith("@") and not is_usual else None


_CLI, _RUNTIME = "nvidia-container-cli", "nvidia-container-runtime"
_MODE = f"{_RUNTIME}.mode"
KEYS = {
    "accept-nvidia-visible-devices-envvar-when-unprivileged": Key(
        True, "requests.accept-env-when-unprivileged"
    ),
    "accept-nvidia-visible-devices-as-volume-mounts": Key(False, "requests.accept-volume-mounts"),
    "disable-require": Key(False, "requests.check-requirements", _negated, stock=True),
    "supported-driver-capabilities": Key(
        ",".join(sorted(CAPABILITIES)), "requests.allowed-capabilities", _capabilities, stock=True
    ),
    "swarm-resource": Key("", "requests.swarm-variables", _split),
    f"{_CLI}.debug": Key("", no_effect="everything is logged to log-file"),
    f"{_CLI}.environment": Key([], no_effect="no helper program is run", stock=True),
    f"{_CLI}.ldcache": Key("/etc/ld.so.cache", "driver-ldcache", _unless("")),
    f"{_CLI}.ldconfig": Key("@/sbin/ldconfig", "ldconfig", _host_ldconfig, stock=True),
    f"{_CLI}.load-kmods": Key(True, "load-kernel-modules", stock=True),
    f"{_CLI}.no-cgroups": Key(False, no_effect="whether cgroup rules apply is decided for each container"),
    f"{_CLI}.no-pivot": Key(False, no_effect="nothing here needs pivot_root"),
    f"{_CLI}.path": Key(""),
    f"{_CLI}.root": Key("", "driver-root", _unless("")),
    f"{_CLI}.user": Key("", no_effect="NVML runs as the caller"),
    f"{_RUNTIME}.debug": Key("/dev/null", "log-file", _unless("", "/dev/null")),
    f"{_RUNTIME}.log-level": Key("info", stock=True),
    _MODE: Key("auto", no_effect="there are no modes; a request means the same everywhere", stock=True),
    f"{_RUNTIME}.runtimes": Key(["runc", "crun"], "runtimes", stock=True),
    f"{_RUNTIME}.modes.cdi.annotation-prefixes": Key(["cdi.k8s.io/"], "cdi-annotation-prefixes", stock=True),
    f"{_RUNTIME}.modes.cdi.default-kind": Key("nvidia.com/gpu", stock=True),
    f"{_RUNTIME}.modes.cdi.spec-dirs": Key(["/etc/cdi", "/var/run/cdi"], "cdi-spec-dirs", stock=True),
    f"{_RUNTIME}.modes.csv.compat-container-root": Key("", "csv.compat-dir", _unless("")),
    f"{_RUNTIME}.modes.csv.mount-spec-path": Key(
        f"/etc/{_RUNTIME}/host-files-for-container.d", "csv.dir", _unless("", Settings().csv_dir), stock=True
    ),
    f"{_RUNTIME}.modes.jit-cdi.nvcdi-disable-hooks": Key([]),
    f"{_RUNTIME}.modes.jit-cdi.nvcdi-feature-flags": Key([]),
    f"{_RUNTIME}.modes.legacy.cuda-compat-mode": Key(
        "ldconfig", "cuda-compat", lambda mode: mode != "disabled", stock=True
    ),
    f"{_RUNTIME}-hook.path": Key("nvidia-container-runtime-hook", stock=True),
    f"{_RUNTIME}-hook.skip-mode-detection": Key(False, stock=True),
    "nvidia-ctk.path": Key("nvidia-ctk", stock=True),
    "features.allow-cuda-compat-libs-from-container": Key(False),
    "features.allow-ldconfig-from-container": Key(False, no_effect="nothing of an image is ever run"),
    "features.allow-unknown-oci-spec-fields": Key(False),
    "features.disable-cuda-compat-lib-hook": Key(False),
    "features.disable-imex-channel-creation": Key(False, "create-imex-channels", _negated),
    "features.ignore-imex-channel-requests": Key(
        False, "features.imex", lambda ignore: "ignore" if ignore is True else None
    ),
    "features.no-additional-gids-for-device-nodes": Key(False, "device-groups", _negated),
}


def translate(text: str) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """Gives the checked values by our key, NVIDIA's key for each, and notes on what has no effect.

    Like NVIDIA's toolkit, it accepts keys that it does not know. Raises ValueError.
    """
    values, spelled, notes = {}, {}, []
    for name, value in _entries(text):
        key = KEYS.get(name)
        if key is None:
            notes.append(_unknown_key_note(name))
        elif key.ours and (converted := key.convert(value)) is not None:
            if key.ours in values:
                raise ValueError(f"{name} is set twice; keep one")
            values[key.ours] = check(converted, keys.KEYS[key.ours].validator, name)
            spelled[key.ours] = name
        elif key.no_effect and value not in (key.default, ""):
            notes.append(f"{name} has no effect: {key.no_effect}")
    return values, spelled, notes


def mode_of(text: str) -> object:
    """Gives the mode that the file chooses for NVIDIA's runtime. Raises ValueError."""
    return dict(_entries(text)).get(_MODE, KEYS[_MODE].default)


def _unknown_key_note(name: str) -> str:
    """Words a key that is misplaced, misspelt or newer than our table. It may be a restriction that never held."""
    leaf = name.rpartition(".")[2]
    if leaf in KEYS:
        return f"{name} has no effect, here or in NVIDIA's toolkit: move {leaf} above the first [table]"
    shown = name if name.isprintable() else quoted(name)
    return f"{shown} has no effect: we know no such key{did_you_mean(name, KEYS)}"


def _entries(text: str) -> Iterator[tuple[str, object]]:
    try:
        return _flatten(tomlkit.parse(text).unwrap())
    except (TOMLKitError, RecursionError) as error:
        place = documents.in_line(text, getattr(error, "line", 0))
        raise ValueError(f"it is not TOML: {error}{place}") from error


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
