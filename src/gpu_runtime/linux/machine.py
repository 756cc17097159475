"""Names and numbers that depend on the processor."""

import os

ARCH = os.uname().machine
TRIPLET = f"{ARCH}-linux-gnu"
TRIPLET_32 = "arm-linux-gnueabihf" if ARCH == "aarch64" else "i386-linux-gnu"
GLIBC_LOADER = "/lib/ld-linux-aarch64.so.1" if ARCH == "aarch64" else "/lib64/ld-linux-x86-64.so.2"
# What the real nvidia-smi, NVML and libcuda link against, beside libc.
GLIBC_PARTS = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")
MUSL_LOADER = f"/lib/ld-musl-{ARCH}.so.1"
MUSL_PATH_FILE = f"/etc/ld-musl-{ARCH}.path"

# By word size: the flags of an entry in ld.so.cache.
CACHE_FLAGS = {64: 0x0A03, 32: 0x0903} if ARCH == "aarch64" else {64: 0x0303, 32: 0x0003}
# By word size: e_machine in an ELF header.
ELF_MACHINES = {64: 183, 32: 40} if ARCH == "aarch64" else {64: 62, 32: 3}
