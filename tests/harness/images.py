"""Container images, as plain directories made from the host's own files."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

from tests.harness.compiler import compile_library, compile_program
from tests.harness.runtimes import find_program

TRIPLET = f"{platform.machine()}-linux-gnu"
LIBRARY_DIRECTORY = f"/usr/lib/{TRIPLET}"

_DIRECTORIES = "dev etc/ld.so.conf.d proc run sys tmp usr/bin usr/lib64 usr/sbin var/cache/ldconfig"
_TEXT_FILES = {
    "etc/debian_version": "12.0\n",
    "etc/group": "root:x:0:\n",
    "etc/passwd": "root:x:0:0:root:/:/bin/sh\n",
    "etc/ld.so.conf": "include /etc/ld.so.conf.d/*.conf\n",
    f"etc/ld.so.conf.d/{TRIPLET}.conf": f"/lib/{TRIPLET}\n{LIBRARY_DIRECTORY}\n",
}
# Drivers are linked against these, although the probe is not.
_GLIBC_COMPANIONS = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")


def missing_tool():
    """A program that building an image needs and this machine lacks, or None."""
    return next((name for name in ("cc", "busybox", "ldconfig", "ldd") if not find_program(name)), None)


def build_debian_image(root):
    """A small image laid out like Debian's: glibc, busybox, an ldconfig of its own, and the probe."""
    for directory in (*_DIRECTORIES.split(), LIBRARY_DIRECTORY[1:]):
        (root / directory).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "var/run").symlink_to("/run")
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")
    for name, text in _TEXT_FILES.items():
        (root / name).write_text(text)

    _add_busybox(root)
    shutil.copy(_host_ldconfig(), root / "usr/sbin/ldconfig")
    _add_dependencies(root, compile_program("probe.c", root / "usr/bin/probe"))
    update_linker_cache(root)
    return root


def copy_image(image, root):
    """A copy to change, since every container of an image reads the same directory."""
    return shutil.copytree(image, root, symlinks=True)


def add_libraries(root, count):
    """Add libfiller00000.so.1 and so on, each a real library with its own SONAME and link.

    Real directories are untidy, which costs `linker-cache: auto` time: on a Debian 12 host with 612 entries in its
    cache, it opens 33 files and links. So one library in 32 is not named like its SONAME, as libelf-0.188.so is not,
    and another has a link that the cache does not list.
    """
    directory = root / LIBRARY_DIRECTORY[1:]
    placeholder = "libfillerNNNNN.so.1"
    template = compile_library(directory / placeholder, placeholder).read_bytes()
    (directory / placeholder).unlink()
    for number in range(count):
        soname = f"libfiller{number:05}.so.1"
        name = f"libfiller{number:05}-0.9.so" if number % 32 == 15 else f"{soname}.0"
        (directory / name).write_bytes(template.replace(placeholder.encode(), soname.encode()))
        (directory / soname).symlink_to(name)
        if number % 32 == 31:
            (directory / f"libalias{number:05}.so").symlink_to(soname)
    update_linker_cache(root)
    return root


def update_linker_cache(root):
    subprocess.run([_host_ldconfig(), "-r", root], check=True)
    # Published images do not carry it, and it would spare ldconfig most of its work.
    (root / "var/cache/ldconfig/aux-cache").unlink(missing_ok=True)


def _host_ldconfig():
    # Ubuntu's `ldconfig` is a shell script.
    return find_program("ldconfig.real") or find_program("ldconfig")


def _add_busybox(root):
    busybox = find_program("busybox")
    shutil.copy(busybox, root / "usr/bin/busybox")
    _add_dependencies(root, busybox)
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if applet != "busybox":
            (root / "usr/bin" / applet).symlink_to("busybox")


def _add_dependencies(root, program):
    # ldd fails on a static program, which needs nothing.
    listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    libraries = [Path(path) for path in re.findall(r"=> (/\S+)", listing)]
    libraries += [library.with_name(name) for library in libraries[:1] for name in _GLIBC_COMPANIONS]
    for library in filter(Path.exists, libraries):
        shutil.copy(library, root / LIBRARY_DIRECTORY[1:])
    for loader in re.findall(r"^\s*/(\S+) \(", listing, re.MULTILINE):
        shutil.copy(f"/{loader}", root / loader)
