"""Run a command as root where it cannot change the host, and leave nothing behind.

    python -m tests.harness.sandbox [--cgroup v1|v2] [--mask-sysctls] -- COMMAND...

The command gets new pid, mount, network, UTS, IPC and cgroup namespaces, an empty /run, a small /dev,
throwaway overlays on /etc, /var and /opt, and a $TMPDIR that every user can reach. The rest of the file
system is the host's. This guards against accidents, not against hostile code.

    caller ── keeper ── init ── command

The keeper stays outside to clean up, which it also does when the caller is killed. Init is pid 1: when
it ends, the kernel kills whatever the command left running, and the mounts go with their namespace.
"""

import argparse
import fcntl
import importlib.util
import os
import shutil
import signal
import socket
import stat
import struct
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

from tests.harness import REPOSITORY, cgroups, kernel

_MARKER = "GPU_RUNTIME_TEST_SANDBOX"
_SET_UP_FAILED = 125
_NAMESPACES = (
    kernel.CLONE_NEWNS
    | kernel.CLONE_NEWNET
    | kernel.CLONE_NEWUTS
    | kernel.CLONE_NEWIPC
    | kernel.CLONE_NEWCGROUP
)
_OVERLAID = ("etc", "var", "opt")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "kmsg", "fuse")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
# No namespace covers these, and kubelet and dockerd write them.
_HOST_WIDE_SYSCTLS = (
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
)


class Options(NamedTuple):
    """What may differ between sandboxes."""

    cgroup: str | None = None  # what /sys/fs/cgroup is, "v1" or "v2"; by default the host's version
    mask_sysctls: bool = False  # then user namespaces cannot mount /proc: the kernel wants it fully visible


def inside():
    """Whether this process is in a sandbox."""
    return _MARKER in os.environ


def obstacle():
    """Why no sandbox can be made here, or None."""
    if os.geteuid() != 0:
        return "containers need root"
    if importlib.util.find_spec("prctl") is None:
        return "python-prctl is not installed"
    if not all(os.access(hierarchy.own, os.W_OK) for hierarchy in cgroups.hierarchies()):
        return "the cgroups are read-only, as in an unprivileged container"
    if _wait(_fork(_try_namespaces)) != 0:
        return "root may not create namespaces here"
    return None


def command_prefix():
    """The words that put the command after them in a new sandbox, whatever the working directory is."""
    program = (
        f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); import {__name__} as s; sys.exit(s.main())"
    )
    return [sys.executable, "-B", "-c", program, "--"]


def run(command, *, cwd=None, **options):
    """Run `command` in a new sandbox with these Options, and return its exit status once all is cleaned up."""
    keeper = _fork(_keep, command, Options(**options), cwd or os.getcwd())
    # The terminal sends Ctrl-C to the command too, which decides what it means.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    on_terminate = signal.signal(signal.SIGTERM, lambda *_: os.kill(keeper, signal.SIGTERM))
    try:
        return _wait(keeper)
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
        signal.signal(signal.SIGTERM, on_terminate)


def _fork(function, *arguments):
    """Start a child that exits with what `function` returns."""
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    status = _SET_UP_FAILED
    try:
        status = function(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _wait(pid):
    return _exit_code(os.waitpid(pid, 0)[1])


def _exit_code(wait_status):
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def _try_namespaces():
    try:
        kernel.unshare(_NAMESPACES | kernel.CLONE_NEWPID)
        kernel.set_propagation(kernel.MS_PRIVATE)
    except OSError:
        return 1
    return 0


def _keep(command, options, cwd):
    import prctl

    # Taken with sigwait, so that none can interrupt the set-up or the clean-up.
    awaited = {signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited | {signal.SIGINT})
    prctl.set_pdeathsig(signal.SIGTERM)

    # Not $TMPDIR, which may be private, or below a directory that the sandbox covers.
    scratch = Path(tempfile.mkdtemp(prefix="gpu-sandbox-", dir="/tmp"))
    own_cgroups = [hierarchy.own / scratch.name for hierarchy in cgroups.hierarchies()]
    try:
        for own in own_cgroups:
            cgroups.create(own)
        kernel.unshare(kernel.CLONE_NEWPID)
        init = _fork(_be_init, command, options, cwd, scratch, own_cgroups)
        os.setpgid(0, 0)  # outlive a SIGKILL sent to the caller's whole process group
        while True:
            received = signal.sigtimedwait(awaited, 1)
            ended, status = os.waitpid(init, os.WNOHANG)
            if ended:
                return _exit_code(status)
            if received and received.si_signo != signal.SIGCHLD:
                os.kill(init, signal.SIGKILL)
            if _is_exiting(init):
                for own in own_cgroups:
                    cgroups.thaw(own)
    finally:
        for own in own_cgroups:
            cgroups.remove(own)
        shutil.rmtree(scratch)


def _is_exiting(pid):
    # Init gives up its namespaces before it waits for the last of its processes.
    return not os.path.exists(f"/proc/{pid}/ns/mnt")


def _be_init(command, options, cwd, scratch, own_cgroups):
    import prctl

    prctl.set_pdeathsig(signal.SIGKILL)
    hierarchies = cgroups.hierarchies()
    cgroup = options.cgroup or cgroups.host_version()
    for own in own_cgroups:
        cgroups.join(own)
    kernel.unshare(_NAMESPACES)
    kernel.set_propagation(kernel.MS_PRIVATE)

    socket.sethostname("sandbox")
    _raise_loopback()
    kernel.mount("proc", "/proc")
    _mount_sys(cgroup, hierarchies)
    _prepare_scratch(scratch)
    _mount_dev(scratch / "dev")
    kernel.mount("tmpfs", "/run", "mode=755")
    for name in _OVERLAID:
        if os.path.isdir(f"/{name}"):
            kernel.mount_overlay(f"/{name}", scratch / name, f"/{name}")
    if options.mask_sysctls:
        _mask_sysctls(scratch)
    # As under systemd. These are new peer groups, so nothing reaches the host.
    kernel.set_propagation(kernel.MS_SHARED)

    os.chdir(cwd)
    environment = {**os.environ, _MARKER: str(scratch), "TMPDIR": str(scratch / "tmp")}
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        child = os.posix_spawnp(command[0], command, environment, setsigmask=(), setsigdef=ignored_by_python)
    except OSError as error:
        print(f"sandbox: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while True:
        ended, status = os.wait()
        if ended == child:
            return _exit_code(status)


def _raise_loopback():
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_interface_flags, struct.pack("16sH22x", b"lo", up))


def _mount_sys(cgroup, hierarchies):
    """Mount a /sys of our own, since the inherited one shows the host's network interfaces and cgroups."""
    kernel.unmount("/sys")
    kernel.mount("sysfs", "/sys")
    if cgroup == "v1":
        cgroups.mount_v1(hierarchies)
    else:
        cgroups.mount_v2()
        # On version 2, a cgroup that holds processes cannot hand controllers to its children.
        cgroups.create(cgroups.ROOT / "init")
        cgroups.join(cgroups.ROOT / "init")


def _prepare_scratch(scratch):
    """Make $TMPDIR. It is on the host's disk, as real images are, if that can hold layers and nodes."""
    restricted = os.statvfs(scratch).f_flag & (os.ST_NODEV | os.ST_NOEXEC)
    if restricted or not _can_hold_layers(scratch / "trial"):
        kernel.mount("tmpfs", scratch)
    scratch.chmod(0o755)
    (scratch / "tmp").mkdir()
    (scratch / "tmp").chmod(0o1777)


def _can_hold_layers(trial):
    (trial / "lower").mkdir(parents=True)
    try:
        kernel.mount_overlay(trial / "lower", trial, trial / "lower")
    except OSError:
        return False
    kernel.unmount(trial / "lower")
    return True


def _mount_dev(staging):
    staging.mkdir()
    kernel.mount("tmpfs", staging, "mode=755")
    for name in _DEVICES:
        if os.path.exists(f"/dev/{name}"):
            original = os.stat(f"/dev/{name}")
            os.mknod(staging / name, original.st_mode, original.st_rdev)
            (staging / name).chmod(stat.S_IMODE(original.st_mode))
    for name, target in _DEVICE_LINKS.items():
        (staging / name).symlink_to(target)
    for name, kind, options in (("pts", "devpts", "newinstance,ptmxmode=666"), ("shm", "tmpfs", "mode=1777")):
        (staging / name).mkdir()
        kernel.mount(kind, staging / name, options)
    kernel.mount("", "/dev", source=staging, flags=kernel.MS_MOVE)


def _mask_sysctls(scratch):
    for name in _HOST_WIDE_SYSCTLS:
        real, mask = Path("/proc/sys", name), scratch / name.replace("/", ".")
        if real.exists():
            mask.write_text(real.read_text())
            kernel.bind(mask, real)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.harness.sandbox", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--cgroup", choices=("v1", "v2"), help="what /sys/fs/cgroup is (default: the host's)")
    parser.add_argument("--mask-sysctls", action="store_true", help="needed for kubelet and dockerd")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    if reason := obstacle():
        parser.exit(_SET_UP_FAILED, f"sandbox: {reason}\n")
    if options.cgroup == "v1" and cgroups.host_version() == "v2":
        parser.exit(_SET_UP_FAILED, "sandbox: this host has no cgroup v1\n")
    return run(**vars(options))


if __name__ == "__main__":
    sys.exit(main())
