"""The copy of the image's Python that the node installer gives a host."""

import shutil
import subprocess

from gpu_runtime import __version__
from tests.harness import images
from tests.harness.runtimes import find_program

_COPY = """
from gpu_runtime.node_installer.carried import CarriedPython
python = CarriedPython()
python.copy_to("/host", f"/opt/{python.name}")
print(python.name)
"""


def chroot(root, *command):
    done = subprocess.run([find_program("chroot"), root, *command], capture_output=True, text=True, env={})
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_it_runs_on_a_host_with_no_c_library_and_a_damaged_copy_is_mended(in_sandbox, workdir, plugin_image):
    pod, host = workdir / "pod", workdir / "pod/host"
    images.copy_image(plugin_image, pod)
    (host / "bin").mkdir(parents=True)
    shutil.copy(find_program("busybox"), host / "bin/sh")

    name = chroot(pod, "/opt/gpu-runtime/bin/interpreter", "-Bc", _COPY)
    (host / "opt" / name / "lib/system/libc.so.6").write_bytes(b"")
    assert chroot(pod, "/opt/gpu-runtime/bin/interpreter", "-Bc", _COPY) == name

    assert __version__ in chroot(host, f"/opt/{name}/bin/gpu-runtime-ctl", "--version")
    code = "import ctypes, hashlib, sys, zlib; print(sys.executable)"
    assert chroot(host, f"/opt/{name}/bin/python3", "-c", code) == f"/opt/{name}/bin/python3"
