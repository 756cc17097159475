"""Finds the configuration, and loads it without a YAML parser when it has not changed."""

from __future__ import annotations

import os

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache, files, identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "GPU_RUNTIME_CONFIG"
SYSTEM_CONFIG = "/etc/gpu-runtime/config.yaml"
INCUMBENT_CONFIG = "/etc/nvidia-container-runtime/config.toml"


def find_config(remembered: str = "") -> str:
    """The file in force, or "" for the defaults. `remembered` is the one that a launcher was installed with."""
    named = os.environ.get(VARIABLE) or remembered
    if named:
        return os.path.abspath(named)
    candidates = [SYSTEM_CONFIG, INCUMBENT_CONFIG]
    if not identity.is_real_root():
        candidates.insert(0, os.path.join(_user_config_home(), "gpu-runtime/config.yaml"))
    # A dangling link counts: falling back to the defaults could drop a restriction.
    return next((path for path in candidates if os.path.lexists(path)), "")


def _directory_in(variable: str) -> str:
    """A relative one counts as unset, as the XDG specification says: our working directory is often a bundle."""
    value = os.environ.get(variable, "")
    return value if value.startswith("/") else ""


def _user_config_home() -> str:
    if named := _directory_in("XDG_CONFIG_HOME"):
        return named
    home = _directory_in("HOME")
    if not home:
        import pwd

        try:
            home = pwd.getpwuid(identity.outer_uid()).pw_dir
        except KeyError:
            home = "/nonexistent"
    return os.path.join(home, ".config")


def default_settings() -> Settings:
    if identity.is_real_root():
        return Settings(state_dir="/run/gpu-runtime", log_file="/var/log/gpu-runtime.log")
    runtime_dir = _directory_in("XDG_RUNTIME_DIR") or f"/run/user/{identity.outer_uid()}"
    return Settings(state_dir=os.path.join(runtime_dir, "gpu-runtime"))


def read_config(path: str) -> bytes:
    try:
        return files.read_bytes(path, limits.CONFIG_BYTES)
    except OSError as error:
        raise Refusal(
            f"cannot read the configuration {reason(error)}. "
            f"Restore it, or name another in {VARIABLE} and run `gpu-runtime-ctl install` again."
        ) from None


def load_settings(path: str) -> Settings:
    defaults = default_settings()
    if not path:
        return _completed(defaults, defaults)
    data = read_config(path)
    key = (path, data, Settings._fields)
    cache_dir = _usable(_guess_state_dir(data), defaults)
    fields: dict[str, Any] | None = cache.load(cache_dir, "settings", key)
    if fields is None:
        from gpu_runtime.config.keys import KEYS
        from gpu_runtime.config.parse import parse_config

        fields = {KEYS[name][0]: value for name, value in parse_config(path, data).values.items()}
        named = _usable(fields.get("state_dir", ""), defaults)
        if cache_dir in (named, defaults.state_dir):
            cache.store(cache_dir, "settings", key, fields)
    return _completed(defaults._replace(**fields), defaults)


def settings_with(fields: dict[str, Any]) -> Settings:
    """The settings that a file with these values would put in force. No cache is read or written."""
    defaults = default_settings()
    return _completed(defaults._replace(**fields), defaults)


def settings_or_defaults(path: str) -> Settings:
    """For what has to work whatever state the configuration is in, such as killing a container."""
    try:
        return load_settings(path)
    except (Refusal, ImportError):
        return default_settings()


def _guess_state_dir(data: bytes) -> str:
    """The parsed file is cached in the directory that it names. A wrong guess only costs a parse."""
    for line in data.decode("utf-8", "replace").splitlines():
        before, found, after = line.partition("state-dir")
        if found and "#" not in before:
            value = after.partition(":")[2].partition(" #")[0].partition(",")[0].strip(" \t\"'}")
            return os.path.normpath(value) if value.startswith("/") and value.isprintable() else ""
    return ""


def _usable(state_dir: str, defaults: Settings) -> str:
    """One configuration serves root and rootless users, so the latter fall back to their own directory."""
    if not state_dir or identity.is_real_root():
        return state_dir or defaults.state_dir
    existing = state_dir
    while (status := files.status_of(existing)) is None:
        existing = os.path.dirname(existing)
    mine = status.st_uid == os.geteuid() or (existing != state_dir and os.access(existing, os.W_OK))
    return state_dir if mine else defaults.state_dir


def _completed(settings: Settings, defaults: Settings) -> Settings:
    return settings._replace(
        state_dir=_usable(settings.state_dir, defaults),
        dev_root=settings.dev_root or _dev_root_of(settings.driver_root),
    )


def _dev_root_of(driver_root: str) -> str:
    return driver_root if os.path.exists(files.under(driver_root, "/dev/nvidiactl")) else "/"


def with_roots(settings: Settings, driver_root: str | None, dev_root: str | None = None) -> Settings:
    """For the commands whose flags can override these two."""
    if driver_root and os.path.abspath(driver_root) != settings.driver_root:
        driver_root = os.path.abspath(driver_root)
        settings = settings._replace(driver_root=driver_root, dev_root=_dev_root_of(driver_root))
    return settings._replace(dev_root=os.path.abspath(dev_root)) if dev_root else settings
