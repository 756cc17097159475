"""What belongs to an NVIDIA driver, where systems keep it, and which capability brings it."""

from gpu_runtime.linux.machine import ARCH, TRIPLET, TRIPLET_32

UTILITY = ("utility",)
COMPUTE = ("compute", "video")
VIDEO = ("video",)
GRAPHICS = ("graphics", "display")
DISPLAY = ("display",)
NGX = ("ngx",)

_LIBRARIES = (
    (UTILITY, "libnvidia-ml libnvidia-cfg libnvidia-nscq libnvidia-sandboxutils"),
    (
        COMPUTE,
        "libcuda libcudadebugger libnvidia-opencl libnvidia-fatbinaryloader libnvidia-compiler libnvidia-pkcs11 "
        "libnvidia-pkcs11-openssl3 libnvidia-nvvm libnvidia-nvvm70 libnvidia-tileiras libnvidia-ptxjitcompiler",
    ),
    (COMPUTE + GRAPHICS, "libnvidia-gpucomp libnvidia-allocator"),
    (VIDEO, "libvdpau_nvidia libnvidia-encode libnvidia-opticalflow libnvcuvid"),
    (
        GRAPHICS,
        "libnvidia-eglcore libnvidia-glcore libnvidia-tls libnvidia-glsi libnvidia-fbc libnvidia-ifr "
        "libnvidia-rtcore libnvoptix libGLX_nvidia libEGL_nvidia libGLESv2_nvidia libGLESv1_CM_nvidia "
        "libnvidia-glvkspirv libnvidia-cbl libnvidia-vulkan-producer libnvidia-api libnvidia-egl-gbm "
        "libnvidia-egl-wayland libnvidia-egl-wayland2 libnvidia-egl-xcb libnvidia-egl-xlib",
    ),
    (DISPLAY, "libnvidia-gtk2 libnvidia-gtk3 libnvidia-wayland-client"),
    (NGX, "libnvidia-ngx"),
)
# By the file name's part before ".so". One that is not here, with the driver's version, goes to every container.
LIBRARIES = {stem: capabilities for capabilities, stems in _LIBRARIES for stem in stems.split()}

# A driver is installed if it has one of these, with its version in the file's name.
CORE_LIBRARIES = ("libnvidia-ml", "libcuda")

# Old drivers have these with their version. They would displace the image's vendor-neutral ones.
NOT_INJECTED = (
    "libGL",
    "libEGL",
    "libGLESv1_CM",
    "libGLESv2",
    "libglx",
    "libglxserver_nvidia",
    "libnvidia-wfb",
)

# Names that programs use whether or not the host has them.
ALIASES = {
    "libcuda": ("libcuda.so",),
    "libnvidia-opticalflow": ("libnvidia-opticalflow.so",),
    "libnvidia-vulkan-producer": ("libnvidia-vulkan-producer.so",),
    "libGLX_nvidia": ("libGLX_indirect.so.0",),
}

# Where plug-in loaders look, relative to the library directory, and the capabilities that need it.
PLUG_INS = {
    "libnvidia-allocator": ("gbm/nvidia-drm_gbm.so", GRAPHICS),
    "libvdpau_nvidia": ("vdpau/libvdpau_nvidia.so.1", VIDEO),
}

# By word size: where NixOS keeps the driver (nixpkgs, addDriverRunpath).
NIX_DIRS = {64: "/run/opengl-driver/lib", 32: "/run/opengl-driver-32/lib"}

# Proton seeks NGX's DLLs here, below the real directory of libGLX_nvidia (`find_nvidia_wine_dll_dir` in `proton`).
WINE_SUBDIR = "nvidia/wine"
WINE_DIR = f"/usr/lib/{WINE_SUBDIR}"

LIBRARY_DIRS = (
    f"/usr/lib/{TRIPLET}",
    f"/usr/lib/{TRIPLET}/nvidia/current",
    "/usr/lib64",
    "/usr/lib",
    f"/lib/{TRIPLET}",
    f"/lib/{TRIPLET}/nvidia/current",
    "/lib64",
    "/lib",
    "/",
    "/usr/lib64/nvidia",
    NIX_DIRS[64],
    "/home/kubernetes/bin/nvidia/lib64",  # GKE
    "/var/lib/nvidia/lib64",  # Container-Optimized OS
    "/usr/local/nvidia/lib64",
    f"/snap/docker/current/graphics/lib/{TRIPLET}",
    f"/usr/lib/{TRIPLET_32}",
    f"/usr/lib/{TRIPLET_32}/nvidia/current",
    "/usr/lib32",
    "/lib32",
    NIX_DIRS[32],
)
# Ubuntu's old packages: the name ends in the driver's major version.
BRANCH_DIRS = ("/usr/lib/nvidia-", "/usr/lib32/nvidia-")
LIBRARY_SUBDIRS = ("tls", "vdpau")

PROGRAMS = {
    "nvidia-smi": UTILITY,
    "nvidia-debugdump": UTILITY,
    "nvidia-persistenced": UTILITY,
    "nv-fabricmanager": UTILITY,
    "nvidia-imex": UTILITY,
    "nvidia-imex-ctl": UTILITY,
    "nvidia-cuda-mps-control": COMPUTE,
    "nvidia-cuda-mps-server": COMPUTE,
    "nvidia-xconfig": DISPLAY,
}
PROGRAM_DIRS = (
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/opt/bin",
    "/usr/lib/nvidia/current",
    "/run/current-system/sw/bin",
    "/",
)

# {kernel} is the kernel's release. Each holds nvidia/<version>/gsp*.bin.
FIRMWARE_DIRS = (
    "/lib/firmware/updates/{kernel}",
    "/lib/firmware/updates",
    "/lib/firmware/{kernel}",
    "/lib/firmware",
    "/usr/lib/firmware",
    "/run/current-system/firmware",
)

DATA_DIRS = (
    "/etc",
    "/usr/local/share",
    "/usr/share",
    "/run/opengl-driver/share",
    "/run/opengl-driver/etc",
    "/run/opengl-driver-32/share",
    "/",
)
# Path below one of DATA_DIRS -> (the container's directory for it, capabilities).
DATA_FILES = {
    "OpenCL/vendors/nvidia.icd": ("/etc", COMPUTE + GRAPHICS),
    "vulkan/icd.d/nvidia_layers.json": ("/etc", GRAPHICS),
    "vulkan/implicit_layer.d/nvidia_layers.json": ("/etc", GRAPHICS),
    "glvnd/egl_vendor.d/10_nvidia.json": ("/usr/share", GRAPHICS),
    "egl/egl_external_platform.d/09_nvidia_wayland2.json": ("/usr/share", GRAPHICS),
    "egl/egl_external_platform.d/10_nvidia_wayland.json": ("/usr/share", GRAPHICS),
    "egl/egl_external_platform.d/15_nvidia_gbm.json": ("/usr/share", GRAPHICS),
    "egl/egl_external_platform.d/20_nvidia_xcb.json": ("/usr/share", GRAPHICS),
    "egl/egl_external_platform.d/20_nvidia_xlib.json": ("/usr/share", GRAPHICS),
    "nvidia/nvoptix.bin": ("/usr/share", GRAPHICS),
    "X11/xorg.conf.d/10-nvidia.conf": ("/usr/share", GRAPHICS),
    "X11/xorg.conf.d/nvidia-drm-outputclass.conf": ("/usr/share", GRAPHICS),
}

# Vulkan's loader reads every manifest in this directory, below each of these (Vulkan-Loader,
# LoaderDriverInterface.md).
VULKAN_DIR = "vulkan/icd.d"
VULKAN_BASES = ("/etc/xdg", "/etc", "/usr/local/share", "/usr/share")
VULKAN_LIBRARIES = ("libGLX_nvidia", "libEGL_nvidia")
VULKAN_MANIFEST = f"/etc/{VULKAN_DIR}/nvidia_icd.json"
VULKAN_MANIFEST_64 = f"/etc/{VULKAN_DIR}/nvidia_icd.{ARCH}.json"
VULKAN_MANIFEST_32 = f"/etc/{VULKAN_DIR}/nvidia_icd.{'armv7l' if ARCH == 'aarch64' else 'i686'}.json"
# The paths that the host's manifests can have in a container, and the word size that brings each.
VULKAN_MANIFESTS = {VULKAN_MANIFEST: 64, VULKAN_MANIFEST_64: 64, VULKAN_MANIFEST_32: 32}

# {lib} is the driver's library directory. The modules keep the host's path, which the Xorg files above name.
XORG_DIRS = (
    "{lib}/nvidia/xorg",
    "{lib}/xorg",  # Ubuntu's old packages
    *(
        f"{base}/modules{updates}/{kind}"
        for base in ("{lib}/xorg", "/usr/lib/xorg", "/usr/lib64/xorg", "/usr/X11R6/lib", "/usr/X11R6/lib64")
        for updates in ("", "/updates")
        for kind in ("drivers", "extensions")
    ),
    "/usr/lib/nvidia/current",
)

SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")
MPS_DIR = "/tmp/nvidia-mps"

# What GPUDirect Storage needs beside its device nodes.
GDS_FILES = ("/run/udev", "/etc/cufile.json")


def stem(name: str) -> str:
    """Gives a library's name without its version: libcuda, for libcuda.so.1."""
    return name.partition(".so")[0]
