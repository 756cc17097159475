"""Our part of a container's start, by each of `ways_in`, with no runtime and no new interpreter.

It costs a tenth of a real start. The entry points run in a fork of the test, the wrapper hands over to the
fake runc, and the hooks enter a mount namespace that an idle process holds.
"""

import contextlib
import gc
import importlib
import io
import json
import os
import pkgutil
import select
import signal
import sys
import traceback
from pathlib import Path

from gpu_runtime import container, start
from gpu_runtime import nvidia_compat as nvidia
from gpu_runtime.cli import hook, wrapper
from gpu_runtime.linux import syscalls
from gpu_runtime.nvidia_compat import main as nvidia_main
from tests.harness import PATIENCE_SECONDS, kernel
from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.ways_in import CDI, CDI_HOOKS, CONTAINER_CLI, PRESTART, WRAPPER

_NVIDIA_HOOKS = (
    ["create-symlinks", f"--link=libcuda.so.1::{LIBRARY_DIRECTORY}/libcuda.so"],
    ["enable-cuda-compat", "--host-driver-version=550.163.01"],
    ["update-ldcache", f"--folder={LIBRARY_DIRECTORY}"],
    ["disable-device-node-modification"],
    ["update-application-profile"],
    ["chmod", "--mode=755", "--path=/dev/dri"],
)

# Loaded once here, rather than in every fork.
for _package in (container, start, nvidia):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)


def cdi_edit(node):
    """The edit from which the CDI hook learns that the engine gave GPU 0."""
    device = {"path": f"/dev/nvidia{node.gpus[0].minor}", "type": "c"}
    numbers = {"major": node.majors["nvidia"], "minor": node.gpus[0].minor}
    return lambda spec: spec["linux"].update(devices=[device | numbers])


def hook_call(way, bundle, pid):
    """The hook's verb and its stdin."""
    state = {"id": bundle.id, "pid": pid, "bundle": str(bundle.path)}
    return {PRESTART: "prestart", CDI: "cdi-1"}[way], json.dumps(state)


@contextlib.contextmanager
def held_namespace(bundle, proc_driver=None):
    """The pid of a process whose mount namespace has the bundle's /proc, /dev and volumes.

    There, both the host's and the container's /proc/driver show `proc_driver`, if that is given.
    """
    mounts = [mount for mount in bundle.spec["mounts"] if mount["type"] in ("proc", "tmpfs", "bind")]
    ready, their_ready = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            kernel.unshare(kernel.CLONE_NEWNS)
            kernel.set_propagation(kernel.MS_PRIVATE)
            for mount in mounts:
                target = str(bundle.rootfs) + mount["destination"]
                if os.path.realpath(target) != target or not os.path.isdir(target):
                    continue
                if mount["type"] == "bind":
                    kernel.bind(mount["source"], target)
                else:
                    kernel.mount(mount["type"], target)
                if proc_driver and mount["type"] == "proc":
                    for proc in ("/proc", target):
                        kernel.bind(proc_driver, f"{proc}/driver")
            os.write(their_ready, b"+")
            signal.pause()
        finally:
            os._exit(1)
    os.close(their_ready)
    try:
        assert os.read(ready, 1) == b"+", "the namespace could not be made"
        yield pid
    finally:
        os.close(ready)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def mounts_of(pid):
    """By id: the directory of its filesystem that each mount shows, where it is, and its options."""
    rows = (line.split(" ") for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines())
    return {row[0]: tuple(row[3:6]) for row in rows}


def rehearse(way, launcher, fake_runc, bundle, pid=None, *, first=None, meanwhile=None):
    """Run our part of a start, and return the refusal, or None if the container would start.

    Anything else, a hang included, fails the test.
    `first()` runs in the fork before we do, and the context manager `meanwhile` is entered while we work.
    """
    complaints, their_complaints = os.pipe()
    their_go, go = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            gc.disable()
            os.dup2(their_complaints, 2)
            for fd in (0, 1):
                os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            os.environ.pop("GPU_RUNTIME_CONFIG", None)
            if first:
                first()
            os.read(their_go, 1)
            _enter(way, launcher, fake_runc, bundle, pid)
            os._exit(0)
        except SystemExit as refusal:
            os.write(2, f"{refusal.code}\n".encode(errors="backslashreplace"))
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    os.close(their_complaints)
    said = b""
    try:
        with meanwhile or contextlib.nullcontext():
            os.write(go, b"+")
            while True:
                assert select.select([complaints], [], [], PATIENCE_SECONDS)[0], f"the {way} hangs"
                if not (chunk := os.read(complaints, 1 << 16)):
                    break
                said += chunk
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        for fd in (complaints, go, their_go):
            os.close(fd)
    if (status, said) == (0, b""):
        return None
    assert status == 1, said
    return assert_clear(said.decode())


def assert_clear(stderr):
    """Check that `stderr` is one line of ours, which names a cause and then a cure, and return it."""
    line = stderr.removesuffix("\n")
    assert line.startswith(("gpu-runtime: ", "gpu-runtime-hook: ", f"{CONTAINER_CLI}: ", f"{CDI_HOOKS}: ")), (
        stderr
    )
    assert line.isprintable() and len(line) < 1000, ascii(stderr[:2000])
    assert "internal error" not in line and ". " in line and line.endswith("."), stderr
    return line


def _enter(way, launcher, fake_runc, bundle, pid):
    if way == WRAPPER:
        wrapper.run(["create", "--bundle", str(bundle.path), bundle.id], str(launcher.config), str(fake_runc))
    elif way == CONTAINER_CLI:
        flags = ["--device=0", "--compute", "--utility", "--graphics", "--no-cgroups", f"--pid={pid}"]
        nvidia_main.run(way, "", ["configure", *flags, str(bundle.rootfs)], str(launcher.config))
    elif way == CDI_HOOKS:
        _run_nvidia_hooks(launcher, bundle, pid)
    else:
        verb, state = hook_call(way, bundle, pid)
        sys.stdin = io.TextIOWrapper(io.BytesIO(state.encode()))
        hook.run([verb], str(launcher.config))


def _run_nvidia_hooks(launcher, bundle, pid):
    """Run all of NVIDIA's hooks, even after a refusal, since a spec may hold any of them alone."""
    syscalls.setns(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY), kernel.CLONE_NEWNS)
    refusals = []
    for arguments in _NVIDIA_HOOKS:
        sys.stdin = io.TextIOWrapper(io.BytesIO(hook_call(CDI, bundle, pid)[1].encode()))
        try:
            nvidia_main.run(CDI_HOOKS, "", arguments, str(launcher.config))
        except SystemExit as refusal:
            refusals.append(assert_clear(refusal.code))
    if refusals:
        sys.exit(refusals[0])
