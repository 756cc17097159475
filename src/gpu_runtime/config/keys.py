"""Every configuration key, and the values that it takes."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable

from gpu_runtime.base import limits
from gpu_runtime.config.settings import CAPABILITIES

FORMAT_VERSION = 1

# Each returns the value as Settings holds it, or raises ValueError saying what it must be.
Check = Callable[[object], object]


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _word(value: object) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise ValueError("a name")
    return value


def _path(value: object) -> str:
    if not isinstance(value, str) or not value.startswith("/") or not value.isprintable():
        raise ValueError("an absolute path")
    return "/" + os.path.normpath(value).lstrip("/")


def _path_or_none(value: object) -> str:
    if value is None or value is False or value in ("", "none", "/dev/null"):
        return ""
    try:
        return _path(value)
    except ValueError:
        raise ValueError("an absolute path, or none") from None


def _program(value: object) -> str:
    return _path(value) if "/" in _word(value) else _word(value)


def _seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value <= 3600:
        raise ValueError("a number of seconds, above 0 and at most 3600")
    return value


def _one_of(*choices: str) -> Check:
    def check(value: object) -> object:
        if value not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return value

    return check


def _list_of(item: Check, *, may_be_empty: bool = True) -> Check:
    def check(value: object) -> tuple[object, ...]:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not (items or may_be_empty):
            raise ValueError("a list" if may_be_empty else "a list of at least one item")
        if len(items) > limits.REQUEST_ITEMS:
            raise ValueError(f"a list of at most {limits.REQUEST_ITEMS} items")
        try:
            return tuple(item(each) for each in items)
        except ValueError as error:
            raise ValueError(f"a list in which each item is {error}") from None

    return check


_feature = _one_of("allow", "ignore", "refuse")

# Key -> (field of Settings, check). A dot stands for a section.
KEYS: dict[str, tuple[str, Check]] = {
    "runtimes": ("runtimes", _list_of(_program, may_be_empty=False)),
    "driver-root": ("driver_root", _path),
    "dev-root": ("dev_root", _path),
    "host-root": ("host_root", _path),
    "state-dir": ("state_dir", _path),
    "log-file": ("log_file", _path_or_none),
    "library-dirs": ("library_dirs", _list_of(_path)),
    "load-kernel-modules": ("load_kernel_modules", _flag),
    "create-device-nodes": ("create_device_nodes", _flag),
    "create-imex-channels": ("create_imex_channels", _flag),
    "device-groups": ("device_groups", _flag),
    "nvml-timeout": ("nvml_timeout", _seconds),
    "keep-driver": ("keep_driver", _flag),
    "keep-driver-dir": ("keep_driver_dir", _path),
    "linker-cache": ("linker_cache", _one_of("ldconfig", "merge")),
    "ldconfig": ("ldconfig", _path),
    "ldconfig-timeout": ("ldconfig_timeout", _seconds),
    "cuda-compat": ("cuda_compat", _flag),
    "cdi-spec-dirs": ("cdi_spec_dirs", _list_of(_path)),
    "cdi-annotation-prefixes": ("cdi_annotation_prefixes", _list_of(_word)),
    "cdi-allowed-kinds": ("cdi_allowed_kinds", _list_of(_word)),
    "requests.accept-env-when-unprivileged": ("accept_env_when_unprivileged", _flag),
    "requests.accept-volume-mounts": ("accept_volume_mounts", _flag),
    "requests.swarm-variables": ("swarm_variables", _list_of(_word)),
    "requests.allowed-capabilities": ("allowed_capabilities", _list_of(_one_of(*CAPABILITIES))),
    "requests.grant-all-capabilities": ("grant_all_capabilities", _flag),
    "requests.check-requirements": ("check_requirements", _flag),
    "features.mig-config": ("mig_config", _feature),
    "features.mig-monitor": ("mig_monitor", _feature),
    "features.imex": ("imex", _feature),
    "features.gds": ("gds", _feature),
    "features.mofed": ("mofed", _feature),
    "features.nvswitch": ("nvswitch", _feature),
    "features.gdrcopy": ("gdrcopy", _feature),
    "kubernetes.allocation-policy": ("allocation_policy", _one_of("warn", "enforce", "ignore")),
    "kubernetes.exempt-namespaces": ("exempt_namespaces", _list_of(_word)),
    "kubernetes.checkpoint": ("kubelet_checkpoint", _path),
    "kubernetes.root-dir": ("kubelet_root_dir", _path),
}

SECTIONS = frozenset(key.partition(".")[0] for key in KEYS if "." in key)


def nearest(key: str, known: Iterable[str]) -> str | None:
    """The known key most like `key`, even if it was put in the wrong section."""
    keys = list(known)
    leaves = {each.rpartition(".")[2]: each for each in keys}
    leaf = key.rpartition(".")[2].lower().replace("_", "-")
    close = difflib.get_close_matches(leaf, leaves, 1, 0.6)
    return leaves[close[0]] if close else next(iter(difflib.get_close_matches(key, keys, 1, 0.6)), None)
