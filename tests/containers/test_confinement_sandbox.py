"""ldconfig's confinement, seen from outside and from within, and what Python does in another namespace."""

import contextlib
import errno
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpu_runtime.base import limits
from gpu_runtime.linux.python import python_command
from tests.harness import REPOSITORY
from tests.harness.bundles import bind_mount
from tests.harness.forked_start import assert_clear, cdi_edit, held_namespace, hook_call, mounts_of
from tests.harness.hostile import plant
from tests.harness.specs import asking_for
from tests.harness.waiting import wait_for
from tests.harness.ways_in import OUR_WAYS

NAMESPACES = ("mnt", "net", "ipc", "pid")
CAP_DAC_OVERRIDE = 1 << 1

# Logs what is loaded outside the mount namespace where it began, and two signs of work there.
AUDITOR = """
import os, sys
log, home = sys.argv.pop(2), os.readlink("/proc/self/ns/mnt")
def audit(event, arguments):
    if event in ("import", "ctypes.dlopen", "os.mkdir", "os.symlink") and os.readlink("/proc/self/ns/mnt") != home:
        fd = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.write(fd, f"{event} {arguments[0]}\\n".encode())
        os.close(fd)
sys.addaudithook(audit)
"""


@pytest.fixture(scope="session")
def stand_in(session_dir, build_tools):
    path = session_dir / "ldconfig-stand-in"
    subprocess.run(
        ["cc", "-static", "-o", path, REPOSITORY / "tests/harness/ldconfig_stand_in.c"], check=True
    )
    return path


@pytest.fixture
def taken_over(install, fake_runc, stand_in, in_sandbox):
    return install(fake_runc, {"ldconfig": str(stand_in)})


@pytest.fixture
def bundle(make_bundle, node, workdir):
    (workdir / "volume").mkdir()
    (workdir / "volume").chmod(0o777)
    volume = bind_mount(workdir / "volume", "/usr/lib/volume")
    bundle = make_bundle(env=asking_for("0"), mounts=[volume], edit=cdi_edit(node))
    os.mkfifo(bundle.rootfs / "gate")
    plant(bundle.rootfs, "/zero", "device", workdir)
    return bundle


def processes_of(program):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "exe").samefile(program):
                found.append(process)
    return found


def call(way, launcher, bundle, caller, pid, **options):
    if way == "wrapper":
        return caller.run(launcher.path, "create", "--bundle", bundle.path, bundle.id, **options)
    verb, state = hook_call(way, bundle, pid)
    return caller.run(launcher.hook, verb, input=state, **options)


def run_stand_in(way, launcher, bundle, caller, stand_in, act):
    """Our result, and what /proc said of the stand-in while it waited at the gate."""

    def observe():
        try:
            (process,) = wait_for(lambda: processes_of(stand_in))
            wait_for((process / "fd/3").exists)
            return describe(process)
        finally:
            os.write(gate, act)

    gate = os.open(bundle.rootfs / "gate", os.O_RDWR)
    try:
        with held_namespace(bundle) as pid, ThreadPoolExecutor() as pool:
            seen = pool.submit(observe)
            # An engine's descriptors, such as the one here, are inherited by us.
            return call(way, launcher, bundle, caller, pid, pass_fds=[gate]), seen.result()
    finally:
        os.close(gate)


def describe(process):
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    rows = (process / "limits").read_text().splitlines()
    return status | {
        "shared": [name for name in NAMESPACES if (process / "ns" / name).samefile(f"/proc/self/ns/{name}")],
        "limits": {row[:26].strip(): row[26:].split()[:2] for row in rows},
        "mounts": {point: set(flags.split(",")) for _, point, flags in mounts_of(process.name).values()},
        "descriptors": {int(fd.name): fd.stat().st_mode for fd in (process / "fd").iterdir()},
        "environment": (process / "environ").read_bytes(),
        "directories": {(process / name).stat().st_ino for name in ("root", "cwd")},
    }


@pytest.mark.parametrize(
    "way", [*OUR_WAYS, pytest.param("wrapper", marks=pytest.mark.rootless, id="wrapper-rootless")]
)
def test_ldconfig_is_confined(way, taken_over, bundle, caller, stand_in):
    result, seen = run_stand_in(way, taken_over, bundle, caller, stand_in, b"r")

    assert result.returncode == 0, result.stderr
    assert seen["shared"] == []
    assert seen["directories"] == {bundle.rootfs.stat().st_ino}
    assert seen["environment"] == b""
    assert seen["NoNewPrivs"] == "1"
    sets = {name: int(seen[f"Cap{name}"], 16) for name in ("Eff", "Prm", "Bnd", "Inh", "Amb")}
    assert sets == dict.fromkeys(("Eff", "Prm", "Bnd"), CAP_DAC_OVERRIDE) | {"Inh": 0, "Amb": 0}
    # A signal to one's own process group, which is the engine's, crosses pid namespaces.
    assert seen["NSpgid"] == seen["NSsid"] == seen["NSpid"]
    assert seen["limits"]["Max data size"] == [str(limits.LDCONFIG_MEMORY_BYTES)] * 2
    assert seen["limits"]["Max file size"] == [str(limits.LINKER_CACHE_BYTES)] * 2
    assert seen["limits"]["Max core file size"] == ["0", "0"]
    kinds = {number: stat.S_IFMT(mode) for number, mode in seen["descriptors"].items()}
    assert kinds == dict.fromkeys((0, 1, 2), stat.S_IFREG) | {3: stat.S_IFIFO}
    assert all(flags >= {"nosuid", "nodev", "noexec"} for flags in seen["mounts"].values())
    assert [point for point, flags in seen["mounts"].items() if "ro" not in flags] == ["/usr/lib/nvidia-host"]

    lines = (bundle.rootfs / "etc/ld.so.cache").read_text().split("\n")[1:]
    assert {name: errno.errorcode.get(int(code)) for name, code in (line.split("=") for line in lines)} == {
        **dict.fromkeys(("create", "change", "change-volume"), "EROFS"),
        # To a user namespace the host's files are those of a stranger, which is checked first.
        "change-driver": "EACCES" if caller.uid else "EROFS",
        **dict.fromkeys(("execute", "device"), "EACCES"),
        **dict.fromkeys(("remount", "chroot", "unshare"), "EPERM"),
    }


@pytest.mark.parametrize("act", [b"l", b"f", b"g"], ids=["link", "fifo", "garbage"])
def test_what_ldconfig_leaves_is_not_trusted(act, taken_over, bundle, caller, stand_in):
    before = (bundle.rootfs / "etc/ld.so.cache").read_bytes()

    result, _ = run_stand_in("wrapper", taken_over, bundle, caller, stand_in, act)

    assert "cache" in assert_clear(result.stderr)
    assert (bundle.rootfs / "etc/ld.so.cache").read_bytes() == before


def test_an_ldconfig_that_hangs_is_killed(install, fake_runc, stand_in, bundle, caller, in_sandbox):
    launcher = install(fake_runc, {"ldconfig": str(stand_in), "ldconfig-timeout": 0.3})

    result = call("wrapper", launcher, bundle, caller, None)

    assert "did not finish" in assert_clear(result.stderr)
    assert wait_for(lambda: not processes_of(stand_in))


@pytest.mark.parametrize("failing", [False, True], ids=["served", "refused"])
@pytest.mark.parametrize("way", OUR_WAYS)
def test_nothing_is_imported_in_another_mount_namespace(
    way, failing, fake_runc_launcher, taken_over, fake_runc, bundle, caller
):
    log = bundle.path.with_suffix(".audit")
    log.touch()
    python, *flags, code, path = python_command("gpu_runtime.cli.launch")
    command = [python, *flags, AUDITOR + code, path, log, "1"]
    if failing and way == "wrapper":
        # The sandbox reports that ldconfig failed.
        (bundle.rootfs / "gate").unlink()
        fake_runc_launcher = taken_over
    elif failing:
        # The child in the container reports that it cannot place the nodes.
        plant(bundle.rootfs, "/dev", "loop", bundle.path)

    with held_namespace(bundle) as pid:
        if way == "wrapper":
            arguments = ("create", "--bundle", bundle.path, bundle.id)
            result = caller.run(*command, "wrapper", fake_runc_launcher.config, fake_runc, *arguments)
        else:
            verb, state = hook_call(way, bundle, pid)
            result = caller.run(*command, "hook", fake_runc_launcher.config, verb, input=state)

    assert result.returncode == failing, result.stderr
    events = log.read_text().splitlines()
    assert any(event.startswith("os.") for event in events), "the auditor saw nothing of the namespace"
    assert [event for event in events if not event.startswith("os.")] == []
