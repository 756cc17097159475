"""`nvidia-cdi-hook`, also spelled `nvidia-ctk hook`: what the CDI specs of NVIDIA's toolkit call."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any

from gpu_runtime.base import fastjson, flags
from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.flags import Flag, HelpWanted
from gpu_runtime.config.load import settings_or_defaults
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux.confined import Root, blame
from gpu_runtime.linux.files import read_bytes
from gpu_runtime.nvidia_compat import banner
from gpu_runtime.nvidia_compat import hook_steps as steps
from gpu_runtime.oci.bundle import load_bundle
from gpu_runtime.oci.state import bundle_directory, state_bytes
from gpu_runtime.plan.image import COMPAT_DIR

GLOBAL = [Flag("debug d", "switch"), Flag("quiet", "switch"), Flag("version v", "switch")]
_HOOKS = {
    "create-symlinks": [Flag("link", "list")],
    "update-ldcache": [Flag("folder", "list"), Flag("ldconfig-path")],
    "enable-cuda-compat": [
        Flag("host-driver-version"),
        Flag("host-cuda-version"),
        Flag("cuda-compat-container-root"),
    ],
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
    if not arguments or arguments[0] in ("help", "-h", "--help"):
        raise HelpWanted(f"nvidia-cdi-hook, as gpu-runtime provides it. Hooks: {', '.join(_HOOKS)}")
    name = arguments[0]
    if name not in _HOOKS:
        # As in NVIDIA's, so that a spec from another release still starts its container.
        print(f"warning: there is no hook {quoted(name)}, so it is passed over.", file=sys.stderr)
        state_bytes()
        return
    values, operands = flags.parse(
        f"nvidia-cdi-hook {name}", [*_HOOKS[name], Flag("container-spec")], arguments[1:]
    )
    flags.no_operands(name, operands)
    with _open_rootfs(values["container-spec"]) as root:
        try:
            _run_step(name, root, values, config)
        except OSError as error:
            cure = (
                "Mount that volume elsewhere, or use a spec from `gpu-runtime-ctl cdi generate`."
                if error.errno == errno.EXDEV
                else "Check that path in the image, and that the root filesystem is writable."
            )
            raise Refusal(f"{name} cannot use the container's {blame(error)}. {cure}") from None


def _run_step(name: str, root: Root, values: dict[str, Any], config: str) -> None:
    if name == "create-symlinks":
        steps.create_links(root, [_link(each) for each in values["link"]])
    elif name == "update-ldcache":
        folders = [each for each in flags.items(values["folder"]) if each.startswith("/")]
        settings = settings_or_defaults(config)
        steps.update_cache(
            root, folders, settings._replace(ldconfig=values["ldconfig-path"] or settings.ldconfig)
        )
    elif name == "enable-cuda-compat":
        _enable_compat(root, values, settings_or_defaults(config))
    elif name == "disable-device-node-modification":
        steps.freeze_device_files(root)
    elif name == "update-application-profile":
        steps.write_egl_profile(root)
    else:
        steps.change_modes(root, flags.items(values["path"]), _mode(values["mode"] or ""))


def _link(text: str) -> tuple[str, str]:
    target, _, path = text.partition("::")
    if not target or not os.path.basename(path):
        raise Refusal(f"--link is {quoted(text)}, but must have the form TARGET::LINK.")
    return target, path


def _mode(text: str) -> int:
    if not text or text.strip("01234567") or len(text) > 4:
        raise Refusal(f"--mode is {quoted(text)}, but must be an octal number such as 755.")
    return int(text, 8) & 0o777


def _enable_compat(root: Root, values: dict[str, Any], settings: Settings) -> None:
    if values["cuda-compat-container-root"] not in (None, "", COMPAT_DIR):
        raise Refusal(
            f"gpu-runtime cannot honour --cuda-compat-container-root: it looks only in {COMPAT_DIR}."
        )
    if values["host-driver-version"]:
        steps.enable_compat(root, values["host-driver-version"], settings)
    elif values["host-cuda-version"]:
        raise Refusal(
            "gpu-runtime cannot honour --host-cuda-version alone, which is for Tegra. Give --host-driver-version."
        )


def _open_rootfs(state_file: str | None) -> Root:
    try:
        from_file = state_file not in (None, "", "-")
        state = fastjson.loads(read_bytes(state_file or "") if from_file else state_bytes())
        # crun adds the root, since config.json may be out of a user namespace's reach.
        rootfs: str = state.get("root") or load_bundle(bundle_directory(state["bundle"])).rootfs
        if not os.path.isabs(rootfs):
            rootfs = os.path.join(bundle_directory(state["bundle"]), rootfs)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Refusal(
            "stdin does not hold an OCI state, with `bundle`. This command is for a runtime to call."
        ) from None
    except OSError as error:
        raise Refusal(
            f"cannot read the container's state in {blame(error)}. Check --container-spec."
        ) from None
    if not os.path.isdir(rootfs):
        raise Refusal(
            f"the container's root filesystem {rootfs} is no directory. Check root.path in its spec."
        )
    if os.path.realpath(rootfs) == "/":
        raise Refusal("the container's root filesystem is the host's own, which is not ours to change.")
    # Unlike our own hooks, these write to the image while the container's volumes are mounted on it.
    return Root(os.path.realpath(rootfs), guard_volumes=True)
