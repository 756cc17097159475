"""Changes to the host: loading the driver's modules, and making the nodes that it makes only lazily."""

from __future__ import annotations

import os
import stat

from gpu_runtime.base.errors import reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import files, identity
from gpu_runtime.linux.files import under
from gpu_runtime.node import procfs
from gpu_runtime.node.model import DeviceNode

_MODPROBE = ("/sbin/modprobe", "/usr/sbin/modprobe", "/run/current-system/sw/bin/modprobe")
_MODPROBE_SECONDS = 60


def load_module(settings: Settings, module: str) -> str:
    """Why it was not loaded, or nothing."""
    if not settings.load_kernel_modules:
        return "load-kernel-modules is false"
    if not identity.is_real_root():
        return "only root can load it"
    import subprocess
    from functools import partial

    from gpu_runtime.linux.confined import Root

    # A driver container has its own modules, and its own modprobe to load them.
    for prefix in dict.fromkeys([settings.driver_root, settings.host_root]):
        try:
            with Root(prefix) as root:
                program = next(filter(root.status, _MODPROBE), None)
            if program is None:
                continue
            done = subprocess.run(
                [program, module],
                preexec_fn=partial(_change_root, prefix),
                env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MODPROBE_SECONDS,
            )
        except (OSError, subprocess.SubprocessError) as error:
            return f"modprobe failed: {reason(error)}"
        words = " ".join(done.stderr.decode("utf-8", "replace").split())
        return (words or f"modprobe exited with {done.returncode}") if done.returncode else ""
    return "there is no modprobe"


def _change_root(path: str) -> None:
    os.chroot(path)
    os.chdir("/")


def may_create_nodes(settings: Settings) -> bool:
    if not settings.create_device_nodes or not identity.is_real_root():
        return False
    # With this parameter the operator tells all of NVIDIA's software to leave /dev alone.
    return procfs.read_fields(settings.host_root, "params").get("ModifyDeviceFiles") != "0"


def create_nodes(settings: Settings, nodes: list[DeviceNode], warnings: list[str]) -> None:
    """The missing nodes, and for each node the /dev/char link by which runc names it to systemd."""
    links = under(settings.host_root, "/dev/char")
    pending = [
        each for each in nodes if not each.exists or not os.path.exists(f"{links}/{each.major}:{each.minor}")
    ]
    if not pending or not may_create_nodes(settings):
        return
    for node in pending:
        try:
            if not node.exists:
                make_node(node)
            make_char_link(node, links)
        except OSError as error:
            warnings.append(f"cannot create {node.source} or its link in /dev/char: {reason(error)}")


def make_char_link(node: DeviceNode, directory: str) -> None:
    os.makedirs(directory, 0o755, exist_ok=True)
    target = os.path.relpath(node.source, os.path.realpath(directory))
    files.replace_link(f"{directory}/{node.major}:{node.minor}", target)


def make_node(node: DeviceNode) -> None:
    directory = os.path.dirname(node.source)
    os.makedirs(directory, 0o755, exist_ok=True)
    temporary = os.path.join(directory, files.temporary_name())
    os.mknod(temporary, stat.S_IFCHR | 0o600, os.makedev(node.major, node.minor))
    try:
        os.chown(temporary, node.uid, node.gid)
        os.chmod(temporary, node.mode)
        os.rename(temporary, node.source)
    except OSError:
        files.discard(temporary)
        raise
