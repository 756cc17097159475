"""Finds the configuration, and loads it without a YAML parser when it has not changed."""

from __future__ import annotations

import binascii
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
NVIDIA_CONFIG = "/etc/nvidia-container-runtime/config.toml"
PACKAGE_DEFAULTS = "/usr/share/gpu-runtime/defaults.yaml"


def find_config(remembered: str = "") -> str:
    """Gives the file in force, or "" for none. `remembered` is the one that a launcher was installed with."""
    if named := os.environ.get(VARIABLE) or remembered:
        return os.path.abspath(named)
    candidates = dict.fromkeys((own_config(), SYSTEM_CONFIG, NVIDIA_CONFIG))
    # A dangling link counts: falling back to the defaults could drop a restriction.
    return next((path for path in candidates if os.path.lexists(path)), "")


def own_config() -> str:
    """Gives the place of the caller's own file, which is the first that is searched."""
    if identity.is_real_root():
        return SYSTEM_CONFIG
    directory = _directory_in("XDG_CONFIG_HOME") or os.path.join(_home(), ".config")
    return os.path.join(directory, "gpu-runtime/config.yaml")


def read_config(path: str) -> bytes:
    try:
        return files.read_bytes(path, limits.CONFIG_BYTES)
    except OSError as error:
        raise Refusal(
            f"cannot read the configuration {reason(error)}",
            cure=f"Check the path. To change the launchers' file, set {VARIABLE} and run `gpu-runtime-ctl install`.",
            code="configuration.unreadable",
        ) from error


def load_settings(path: str) -> Settings:
    """Gives the settings that the file puts in force. It is parsed only if its bytes are not in the cache."""
    packaged = _read_package_defaults()
    if not path and not packaged:
        return _completed({})
    data = read_config(path) if path else b""
    directory, name = _cache_directory(), f"settings-{binascii.crc32(os.fsencode(path)):08x}"
    key = (path, data, packaged, Settings._fields)
    fields = cache.load(directory, name, key)
    if fields is None:
        from gpu_runtime.config.parse import parse_config, valid_part

        fields = valid_part(packaged).fields | parse_config(path, data).fields
        cache.store(directory, name, key, fields)
    return _completed(fields)


def package_defaults() -> dict[str, Any]:
    """Gives the fields that the .deb or the .rpm sets, which hold wherever the file in force is silent."""
    if not (packaged := _read_package_defaults()):
        return {}
    from gpu_runtime.config.parse import valid_part

    return valid_part(packaged).fields


def _read_package_defaults() -> bytes:
    """Reads the package's file, if there is one. It holds no restriction, so a fault in it refuses nothing."""
    try:
        return files.read_bytes(PACKAGE_DEFAULTS, limits.CONFIG_BYTES)
    except OSError:
        return b""


def settings_or_defaults(path: str) -> Settings:
    """Loads the settings for what has to work whatever state they are in, such as killing a container."""
    try:
        return load_settings(path)
    except (Refusal, ImportError):
        return default_settings()


def default_settings() -> Settings:
    """Gives the defaults, with the state directory and the log that suit the caller."""
    if identity.is_real_root():
        return Settings(state_dir="/run/gpu-runtime", log_file="/var/log/gpu-runtime.log")
    runtime_dir = _directory_in("XDG_RUNTIME_DIR") or f"/run/user/{identity.outer_uid()}"
    return Settings(state_dir=os.path.join(runtime_dir, "gpu-runtime"))


def settings_with(fields: dict[str, Any]) -> Settings:
    """Gives the settings that a file with these values would put in force. No cache is read or written."""
    return _completed(package_defaults() | fields)


def _completed(fields: dict[str, Any]) -> Settings:
    """Fills in the defaults that depend on the caller or the host.

    One configuration serves root and rootless users, so one who cannot use its state-dir gets their own.
    """
    defaults = default_settings()
    settings = defaults._replace(**fields)
    return settings._replace(
        state_dir=settings.state_dir if _is_usable(settings.state_dir) else defaults.state_dir,
        dev_root=settings.dev_root or _dev_root_of(settings.driver_root),
    )


def with_roots(settings: Settings, driver_root: str | None, dev_root: str | None = None) -> Settings:
    """Overrides the two roots with a command's flags, where those are given."""
    if driver_root and os.path.abspath(driver_root) != settings.driver_root:
        driver_root = os.path.abspath(driver_root)
        settings = settings._replace(driver_root=driver_root, dev_root=_dev_root_of(driver_root))
    return settings._replace(dev_root=os.path.abspath(dev_root)) if dev_root else settings


def _dev_root_of(driver_root: str) -> str:
    return driver_root if os.path.exists(files.under(driver_root, "/dev/nvidiactl")) else "/"


def _cache_directory() -> str:
    """Gives the place of parsed settings, which cannot depend on a setting: the default state directory.

    A user with no login session has none, and gets the usual directory for caches.
    """
    directory = default_settings().state_dir
    if _is_usable(directory):
        return directory
    return os.path.join(_directory_in("XDG_CACHE_HOME") or os.path.join(_home(), ".cache"), "gpu-runtime")


def _is_usable(directory: str) -> bool:
    """Whether the caller owns the directory, or can make it."""
    if identity.is_real_root():
        return True
    existing = directory
    while (status := files.status_of(existing)) is None:
        existing = os.path.dirname(existing)
    return status.st_uid == os.geteuid() or (existing != directory and os.access(existing, os.W_OK))


def _directory_in(variable: str) -> str:
    """Reads a variable that names a directory. As in XDG, a relative one is unset: we often run in a bundle."""
    value = os.environ.get(variable, "")
    return value if value.startswith("/") else ""


def _home() -> str:
    """Gives the caller's home directory, as the launcher's shell finds it."""
    if home := _directory_in("HOME"):
        return home
    if os.stat("/").st_uid == os.geteuid():
        return "/nonexistent"  # Root of a system container, whose outer uid means nothing in its passwd.
    import pwd

    try:
        return pwd.getpwuid(identity.outer_uid()).pw_dir
    except KeyError:
        return "/nonexistent"
