"""`nvidia-cdi-hook`, also spelled `nvidia-ctk hook`: what the CDI specs of NVIDIA's toolkit call."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any

from gpu_runtime.base import flags
from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.flags import Flag, HelpWanted
from gpu_runtime.config.load import settings_or_defaults
from gpu_runtime.linux.confined import Root, quoted_reason
from gpu_runtime.linux.files import read_bytes
from gpu_runtime.nvidia_compat import bad_value, banner, cannot_honour
from gpu_runtime.nvidia_compat import hook_steps as steps
from gpu_runtime.oci.bundle import load_bundle
from gpu_runtime.oci.state import bundle_directory, parse_state, state_bytes
from gpu_runtime.plan.image import COMPAT_DIR

GLOBAL = [Flag("debug d", "switch"), Flag("quiet", "switch"), Flag("version v", "switch")]
_COMPAT_ROOT = "cuda-compat-container-root"
# The flags of each hook.
_HOOKS = {
    "create-symlinks": [Flag("link", "list")],
    "update-ldcache": [Flag("folder", "list"), Flag("ldconfig-path")],
    "enable-cuda-compat": [Flag("host-driver-version"), Flag("host-cuda-version"), Flag(_COMPAT_ROOT)],
    "disable-device-node-modification": [],
    "update-application-profile": [],
    "chmod": [Flag("mode"), Flag("path", "list")],
}


def run(arguments: list[str], config: str) -> None:
    values, rest = flags.parse("nvidia-cdi-hook [flags] HOOK", GLOBAL, arguments, stop=True)
    if values["version"]:
        print(banner("NVIDIA CDI Hook"))
    else:
        run_hook(config, rest)


def run_hook(config: str, arguments: list[str]) -> None:
    """Runs the hook that `arguments` names, on the container whose state is on stdin."""
    if not arguments or arguments[0] in ("help", "-h", "--help"):
        raise HelpWanted(f"nvidia-cdi-hook, as gpu-runtime provides it. Hooks: {', '.join(_HOOKS)}")
    name = arguments[0]
    if name not in _HOOKS:
        # As in NVIDIA's, so that a spec from another release still starts its container.
        print(f"warning: there is no hook {quoted(name)}, so it is passed over.", file=sys.stderr)
        state_bytes()
        return
    known = [*_HOOKS[name], Flag("container-spec")]
    values, operands = flags.parse(f"nvidia-cdi-hook {name}", known, arguments[1:])
    flags.no_operands(name, operands)
    with _open_rootfs(values["container-spec"]) as root:
        try:
            _run_step(name, root, values, config)
        except (OSError, ValueError) as error:
            # A ValueError is about the image's linker cache, and names no path.
            what = quoted_reason(error) if isinstance(error, OSError) else f"libraries: {error}"
            cause = f"{name} cannot use the container's {what}"
            if isinstance(error, OSError) and error.errno == errno.EXDEV:
                cure = "Mount that volume elsewhere, or use a spec from `gpu-runtime-ctl cdi generate`."
                raise Refusal(cause, cure=cure, code="apply.link-into-volume") from error
            cure = "Check that path in the image, and that the root filesystem is writable."
            raise Refusal(cause, cure=cure, code="apply.rootfs") from error


def _run_step(name: str, root: Root, values: dict[str, Any], config: str) -> None:
    """Checks one hook's flags, and does its step."""
    if name == "create-symlinks":
        for path, target in [_link(text) for text in values["link"]]:
            root.link(path, target)
    elif name == "update-ldcache":
        folders = [folder for folder in flags.items(values["folder"]) if folder.startswith("/")]
        settings = settings_or_defaults(config)
        ldconfig = values["ldconfig-path"] or settings.ldconfig
        steps.update_cache(root, folders, settings._replace(ldconfig=ldconfig))
    elif name == "enable-cuda-compat":
        _enable_compat(root, values, config)
    elif name == "disable-device-node-modification":
        steps.freeze_device_files(root)
    elif name == "update-application-profile":
        steps.write_egl_profile(root)
    else:
        steps.change_modes(root, flags.items(values["path"]), _mode(values["mode"] or ""))


def _link(text: str) -> tuple[str, str]:
    """Reads TARGET::LINK into the link's path and its target."""
    target, _, path = text.partition("::")
    if not target or not os.path.basename(path):
        raise bad_value("--link", text, "have the form TARGET::LINK")
    return path, target


def _mode(text: str) -> int:
    if not text or text.strip("01234567") or len(text) > 4:
        raise bad_value("--mode", text, "be an octal number such as 755")
    return int(text, 8) & 0o777


def _enable_compat(root: Root, values: dict[str, Any], config: str) -> None:
    if values[_COMPAT_ROOT] not in (None, "", COMPAT_DIR):
        raise cannot_honour(f"--{_COMPAT_ROOT}: it looks only in {COMPAT_DIR}", "Leave it out.")
    if values["host-driver-version"]:
        steps.enable_compat(root, values["host-driver-version"], settings_or_defaults(config))
    elif values["host-cuda-version"]:
        raise cannot_honour("--host-cuda-version alone, which is for Tegra", "Give --host-driver-version.")


def _open_rootfs(state_file: str | None) -> Root:
    """Opens the root filesystem that the state names. That is in `state_file`, or else on stdin."""
    try:
        data = read_bytes(state_file) if state_file and state_file != "-" else state_bytes()
    except OSError as error:
        cause = f"cannot read the container's state in {quoted_reason(error)}"
        raise Refusal(cause, cure="Check --container-spec.", code="command.no-state-file") from error
    state = parse_state(data, needs_pid=False)
    # crun adds the root, since config.json may be out of a user namespace's reach.
    rootfs = state.root or load_bundle(bundle_directory(state.bundle)).rootfs
    if not os.path.isabs(rootfs):
        rootfs = os.path.join(bundle_directory(state.bundle), rootfs)
    if not os.path.isdir(rootfs):
        cause = f"the container's root filesystem {rootfs} is no directory"
        raise Refusal(cause, cure="Check root.path in its spec.", code="plan.no-rootfs")
    if os.path.realpath(rootfs) == "/":
        cause = "the container's root filesystem is the host's own, which is not ours to change"
        raise Refusal(cause, cure="Give it a directory of its own.", code="plan.host-rootfs")
    # Unlike our own hooks, these write to the image while the container's volumes are mounted on it.
    return Root(os.path.realpath(rootfs), guard_volumes=True)
