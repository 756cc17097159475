"""A small container, made of the host's own shell and C library, that shows what it was granted."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from gpu_runtime.base.errors import Refusal
from gpu_runtime.linux import machine
from gpu_runtime.linux.python import python_command

UNGRANTED_NODE = "/dev/not-granted"

_SECONDS = 300
_PROGRAMS = ("sh", "ls")
# What the real nvidia-smi and NVML link against, beside libc.
_LIBC_PARTS = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")


def make_bundle(directory: Path, devices: str, script: str, ungranted: tuple[int, int]) -> Path:
    """Writes the bundle of a container that asks for `devices` and runs the shell's `script`.

    `ungranted` is the major and minor of a node that the container gets, as UNGRANTED_NODE, with no rule.
    """
    _make_rootfs(directory / "rootfs")
    tmpfs = {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]}
    node = {"path": UNGRANTED_NODE, "type": "c", "major": ungranted[0], "minor": ungranted[1]}
    spec = {
        "ociVersion": "1.0.2",
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ["/usr/bin/sh", "-c", script],
            "env": [
                "PATH=/usr/bin",
                f"NVIDIA_VISIBLE_DEVICES={devices}",
                "NVIDIA_DRIVER_CAPABILITIES=compute,utility",
            ],
            "cwd": "/",
            "capabilities": {},
            "noNewPrivileges": True,
        },
        "root": {"path": "rootfs", "readonly": True},
        "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, tmpfs],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")],
            "devices": [node],
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
        },
    }
    (directory / "config.json").write_text(json.dumps(spec, indent=2))
    return directory


def _make_rootfs(rootfs: Path) -> None:
    """Copies the host's programs into a rootfs, with the libraries that ldd says they need."""
    (rootfs / "usr/bin").mkdir(parents=True)
    for name in _PROGRAMS:
        program = shutil.which(name)
        if program is None or shutil.which("ldd") is None:
            raise Refusal(
                f"the probe container is made from the host's {name} with ldd, which are not both on PATH",
                cure="Install them, or add their directory to PATH.",
                code="command.no-probe-programs",
            )
        shutil.copy(program, rootfs / "usr/bin" / name)
        listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", listing)]
        libraries += [
            libc.parent / part for libc in libraries if libc.name == "libc.so.6" for part in _LIBC_PARTS
        ]
        for library in [*libraries, Path(machine.GLIBC_LOADER)]:
            if library.exists():
                copy = rootfs / library.relative_to("/")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, copy)


def call_wrapper(config: str, *arguments: str, seconds: float = _SECONDS) -> subprocess.CompletedProcess[str]:
    """Runs this installation's `gpu-runtime` with the given configuration, and captures what it prints."""
    env = {**os.environ, "GPU_RUNTIME_CONFIG": config}
    command = [*python_command("gpu_runtime.cli.wrapper"), *arguments]
    return subprocess.run(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
    )


def run_bundle(config: str, bundle: Path, seconds: float = _SECONDS) -> subprocess.CompletedProcess[str]:
    """Runs a bundle to its end. After `seconds` it deletes the container, and raises TimeoutExpired."""
    name, state = f"gpu-runtime-probe-{os.getpid()}", ("--root", str(bundle / "state"))
    try:
        return call_wrapper(config, *state, "run", "--bundle", str(bundle), name, seconds=seconds)
    except subprocess.TimeoutExpired:
        # Killing the runtime leaves its container running.
        call_wrapper(config, *state, "delete", "--force", name, seconds=30)
        raise
