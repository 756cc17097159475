"""Where each kind of system keeps the driver.

Paths are relative to the driver root, and may hold `{triplet}`, `{version}`, `{branch}` and `{hash}`.
"""

from typing import NamedTuple

STANDARD_FIRMWARE = "usr/lib/firmware"


class Layout(NamedTuple):
    """The directories and the oddities of one way of packaging the driver."""

    description: str
    libraries: str
    libraries32: str
    programs: str = "usr/bin"
    data: str = "usr/share"
    etc: str = "etc"
    firmware: str = STANDARD_FIRMWARE
    xorg_drivers: str = "{libraries}/xorg/modules/drivers"
    xorg_extensions: str = "{libraries}/xorg/modules/extensions"
    vulkan_icd: str = "nvidia_icd.json"
    driver_root: str = "."  # Relative to the node's directory.
    has_linker_cache: bool = True
    node_mode: int = 0o666
    node_group: int = 0
    # Libraries with a stable SONAME live in this subdirectory, and are reached through /etc/alternatives.
    alternatives_subdirectory: str | None = None
    # The Xorg modules live here, and only their unversioned names are linked into Xorg's directories.
    xorg_alternatives: str | None = None
    # Programs are linked from /usr/bin through /etc/alternatives.
    program_alternatives: bool = False
    # The usable libnvidia-tls is in tls/, and one for older kernels sits beside the other libraries.
    two_tls_libraries: bool = False
    # Libraries whose file is named for the SONAME, with no driver version.
    unversioned: tuple[str, ...] = ()
    absolute_icd_paths: bool = False
    # Each file below the second directory gets an absolute link below the first.
    link_farms: tuple[tuple[str, str], ...] = ()
    links: tuple[tuple[str, str], ...] = ()


def _self_contained(description: str, prefix: str) -> Layout:
    """Describes a driver that is installed below one prefix, which no linker cache lists."""
    return Layout(
        description,
        libraries=f"{prefix}/lib64",
        libraries32=f"{prefix}/lib",
        programs=f"{prefix}/bin",
        data=prefix,
        etc=prefix,
        firmware=f"{prefix}/firmware",
        has_linker_cache=False,
    )


_UBUNTU = Layout(
    "Ubuntu's multiarch packages",
    libraries="usr/lib/{triplet}",
    libraries32="usr/lib/i386-linux-gnu",
    xorg_drivers="{libraries}/nvidia/xorg",
    xorg_extensions="{libraries}/nvidia/xorg",
)
_NIX_DRIVER = "nix/store/{hash}-nvidia-x11-{version}"
_NIX_PROFILE = "nix/store/{hash}-graphics-drivers"
_SNAP = "snap/docker/2963/graphics"

LAYOUTS = {
    "ubuntu": _UBUNTU,
    "debian": Layout(
        "Debian's split directories, joined by absolute links through /etc/alternatives",
        libraries="usr/lib/{triplet}",
        libraries32="usr/lib/i386-linux-gnu",
        programs="usr/lib/nvidia/current",
        xorg_drivers="usr/lib/xorg/modules/drivers",
        xorg_extensions="usr/lib/xorg/modules/extensions",
        alternatives_subdirectory="nvidia/current",
        # As the postinst scripts of nvidia-alternative and glx-alternative-nvidia link them.
        xorg_alternatives="usr/lib/nvidia/current",
        program_alternatives=True,
    ),
    "ubuntu-old": Layout(
        "Ubuntu's older packages, with a directory for each branch and two libnvidia-tls",
        libraries="usr/lib/nvidia-{branch}",
        libraries32="usr/lib32/nvidia-{branch}",
        programs="usr/lib/nvidia-{branch}/bin",
        xorg_drivers="{libraries}/xorg",
        xorg_extensions="{libraries}/xorg",
        program_alternatives=True,
        two_tls_libraries=True,
    ),
    "rhel": Layout("RHEL and Fedora", libraries="usr/lib64", libraries32="usr/lib"),
    "negativo17": Layout(
        "Fedora with the negativo17 packages",
        libraries="usr/lib64",
        libraries32="usr/lib",
        vulkan_icd="nvidia_icd.{machine}.json",
        unversioned=("libGLX_nvidia",),
        absolute_icd_paths=True,
    ),
    "arch": Layout(
        "Arch Linux",
        libraries="usr/lib",
        libraries32="usr/lib32",
        xorg_extensions="{libraries}/nvidia/xorg",
    ),
    "gentoo": Layout(
        "Gentoo, with device nodes for the video group only",
        libraries="usr/lib64",
        libraries32="usr/lib",
        programs="opt/bin",
        node_mode=0o660,
        node_group=27,
    ),
    "nixos": Layout(
        "NixOS, with links from /run/opengl-driver into the store",
        libraries=f"{_NIX_DRIVER}/lib",
        libraries32=f"{_NIX_DRIVER}-lib32/lib",
        programs=f"{_NIX_DRIVER}-bin/bin",
        data=f"{_NIX_DRIVER}/share",
        etc=f"{_NIX_DRIVER}/etc",
        firmware=f"{_NIX_DRIVER}-firmware/lib/firmware",
        vulkan_icd="nvidia_icd.{machine}.json",
        has_linker_cache=False,
        absolute_icd_paths=True,
        link_farms=(
            (_NIX_PROFILE, _NIX_DRIVER),
            (f"{_NIX_PROFILE}-32bit", f"{_NIX_DRIVER}-lib32"),
            ("run/current-system/sw", f"{_NIX_DRIVER}-bin"),
        ),
        links=(
            ("run/opengl-driver", f"/{_NIX_PROFILE}"),
            ("run/opengl-driver-32", f"/{_NIX_PROFILE}-32bit"),
        ),
    ),
    "gke": _self_contained("GKE on Container-Optimized OS", "home/kubernetes/bin/nvidia"),
    "cos": _self_contained("Container-Optimized OS outside GKE", "var/lib/nvidia"),
    "gpu-operator": _UBUNTU._replace(
        description="The GPU Operator's driver container", driver_root="run/nvidia/driver"
    ),
    "snap": Layout(
        "The Docker snap on Ubuntu Core",
        libraries=f"{_SNAP}/lib/{{triplet}}",
        libraries32=f"{_SNAP}/lib/i386-linux-gnu",
        programs=f"{_SNAP}/bin",
        data=f"{_SNAP}/share",
        etc=f"{_SNAP}/etc",
        has_linker_cache=False,
        links=(("snap/docker/current", "2963"),),
    ),
}
