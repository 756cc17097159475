"""WSL2 and Jetson: their drivers' files, and what their kernels show in place of the Linux driver's.

WSL2's names are from pkg/nvcdi/driver-wsl.go in NVIDIA's toolkit. The CSV files have a line of each sort that
the toolkit's testdata/lookup has for Orin and Thor: globs, absent paths, a doubled slash, and chains of links.
"""

import hashlib
from posixpath import basename

from gpu_runtime.simulator import device_nodes, elf, files, modules, procfs, sysfs, versions
from gpu_runtime.simulator.compiler import MACHINE, compile_dynamic_program, compile_library
from gpu_runtime.simulator.device_nodes import DeviceNode
from gpu_runtime.simulator.nvml_state import NVML_STATE_FILE
from gpu_runtime.simulator.package import File, HardLink, Package, Symlink
from gpu_runtime.simulator.profiles import PROFILES
from gpu_runtime.simulator.state import State

_LIB = f"usr/lib/{MACHINE}-linux-gnu"
_STORES = "usr/lib/wsl/drivers"
_CSV_DIR = "etc/nvidia-container-runtime/host-files-for-container.d"
_FIRMWARE = "usr/lib/firmware/tegra23x/nvhost_nvdec050_desc_prod.bin"
_RELEASES = {"jetpack5": (35, "4.1"), "jetpack6": (36, "4.3"), "jetpack7": (38, "2.1")}
_VIDEO_GROUP = 44

_TEGRA_NODES = ("nvmap", "host1x-fence")
_NVGPU_NODES = ("nvgpu/igpu0/ctrl", "nvgpu/igpu0/as", "nvhost-ctrl-gpu", "nvhost-gpu")
# The nodes that each has beyond the Linux driver's. Where the first is not Thor's, it opens every GPU.
_NODES = {
    "wsl2": ("dxg",),
    "jetpack5": (*_NVGPU_NODES, *_TEGRA_NODES),
    "jetpack6": (*_NVGPU_NODES, *_TEGRA_NODES),
    "jetpack7": (*_TEGRA_NODES, "nvidia2"),
}
_DEVICES_CSV = [
    *(
        f"dev, /dev/{name}"
        for name in ("dri/card*", "dri/renderD*", "fb0", "nvidia0", "nvidiactl", "nvidia-modeset")
    ),
    *(f"dev, /dev/{name}" for name in (*_NVGPU_NODES, *_TEGRA_NODES)),
    "dir, /dev/dri/by-path",
]


def package_for(state: State, version: str) -> Package:
    """Compiles the driver of the node's platform."""
    kind = PROFILES[state.profile].platform
    return (_WindowsDriver if kind == "wsl2" else _JetPack if kind else Package)(state, version)


def show_platform(state: State) -> None:
    """Turns what the Linux driver has just shown, or ceased to show, into what the node's platform has."""
    kind = PROFILES[state.profile].platform
    if not kind:
        return
    mode, group = (0o666, 0) if kind == "wsl2" else (0o660, _VIDEO_GROUP)
    # They borrow a major that no real driver has. The real /dev/dxg is a misc device.
    nodes = [DeviceNode(path, "nvidia-nvlink", minor, mode, group) for minor, path in enumerate(_NODES[kind])]
    if kind != "jetpack7":
        _hide_linux_driver(state, keep_display=kind == "jetpack6")
    device_nodes.remove_nodes(state, nodes)
    if state.driver_loaded:
        device_nodes.create_nodes(state, nodes)
    if kind != "wsl2":
        files.write_file(state.root / "sys/devices/soc0/family", "Tegra\n")


def _hide_linux_driver(state: State, *, keep_display: bool) -> None:
    """Takes the GPUs off the PCI bus. In JetPack 6 the module nvidia stays, to drive Orin's display."""
    sysfs.remove_driver(state)
    files.remove(state.root / "sys/bus/pci/devices")
    display = ("dri/", "nvidia0", "nvidiactl", "nvidia-modeset") if keep_display else ()
    unwanted = [node for node in device_nodes.all_nodes(state) if not node.path.startswith(display)]
    device_nodes.remove_nodes(state, unwanted)
    if keep_display:
        files.remove(state.root / "proc/driver/nvidia/gpus")
    else:
        procfs.remove_driver(state.root)
        modules.set_loaded_modules(state, ())


class _ListedPackage(Package):
    """A driver whose files have no common version. It keeps nothing of the Linux package but its methods."""

    def __init__(self, state: State, version: str) -> None:
        super().__init__(state, version)
        self._kind = PROFILES[state.profile].platform
        self.entries.clear()

    def _add_core(self, sources: dict[str, tuple[str, str]], state_file: str) -> None:
        """Adds libraries, by path, from their C sources and SONAMEs. A container reads the state as `state_file`."""
        node = "" if self._kind == "jetpack7" else f"/dev/{_NODES[self._kind][0]}"
        for path, (source, soname) in sources.items():
            marks = {"STATE_IN_CONTAINER": f"/{state_file}".encode(), "ONLY_NODE": node.encode()}
            self.entries[path] = self._finish_library(elf.fill_in(compile_library(source), **marks), soname)
        self.entries[state_file] = HardLink(self._state.root / NVML_STATE_FILE)

    def _add_smi(self, path: str) -> None:
        image = elf.fill_in(compile_dynamic_program("nvidia_smi.c"), DRIVER_VERSION=self._version.encode())
        self.entries[path] = File(image, 0o755)


class _WindowsDriver(_ListedPackage):
    def __init__(self, state: State, version: str) -> None:
        super().__init__(state, version)
        store = f"{_STORES}/nv_dispi.inf_amd64_{hashlib.sha256(version.encode()).hexdigest()[:16]}"
        old, other = f"{_STORES}/nvami.inf_amd64_{'1' * 16}", f"{_STORES}/iigd_dch.inf_amd64_{'2' * 16}"
        cuda, nvml = ("platform_cuda.c", "libcuda.so.1"), ("platform_nvml.c", "libnvidia-ml.so.1")
        sources = {
            f"{store}/libcuda.so.1.1": cuda,
            f"{store}/libcuda_loader.so": cuda,
            f"{store}/libnvidia-ml.so.1": nvml,
            f"{store}/libnvidia-ml_loader.so": nvml,
            f"{store}/libnvidia-ptxjitcompiler.so.1": ("stub.c", "libnvidia-ptxjitcompiler.so.1"),
            f"{store}/libnvdxgdmal.so.1": ("stub.c", "libnvdxgdmal.so.1"),
            f"{old}/libcuda.so.1.1": ("stub.c", "libcuda.so.1"),
            f"{other}/libigdgmm.so.12": ("stub.c", "libigdgmm.so.12"),
        }
        self._add_core(sources, f"{store}/nvcubins.bin")
        self._add_smi(f"{store}/nvidia-smi")
        self.entries |= {f"{store}/{name}": File(b"MZ") for name in ("nvoptix.dll", "nvlddmkm.sys")}
        stores = {"OLD_STORE": old, "OTHER_STORE": other, "STORE": store}
        dxcore = elf.fill_in(
            compile_library("dxcore.c"), **{name: f"/{path}".encode() for name, path in stores.items()}
        )
        self.entries["usr/lib/wsl/lib/libdxcore.so"] = self._finish_library(dxcore, "libdxcore.so")


class _JetPack(_ListedPackage):
    def __init__(self, state: State, version: str) -> None:
        super().__init__(state, version)
        is_old = self._kind == "jetpack5"
        home = f"{_LIB}/{'tegra' if is_old else 'nvidia'}"
        jit = f"libnvidia-ptxjitcompiler.so.{versions.branch(version)}.0"
        sources = {
            f"{home}/libcuda.so.1.1": ("platform_cuda.c", "libcuda.so.1"),
            f"{home}/{jit}": ("stub.c", "libnvidia-ptxjitcompiler.so.1"),
            f"{home}/libnvrm_gpu.so": ("stub.c", "libnvrm_gpu.so"),
            f"{_LIB}/tegra-egl/libEGL_nvidia.so.0": ("stub.c", "libEGL_nvidia.so.0"),
            f"{_LIB}/gstreamer-1.0/libgstnvvidconv.so": ("stub.c", "libgstnvvidconv.so"),
        }
        if not is_old:
            sources[f"{home}/libnvidia-ml.so.1"] = ("platform_nvml.c", "libnvidia-ml.so.1")
            self._add_smi("usr/sbin/nvidia-smi")
        self._add_core(sources, _FIRMWARE)
        self.entries[f"{_LIB}/tegra-egl/nvidia.json"] = File(
            b'{"ICD": {"library_path": "libEGL_nvidia.so.0"}}\n'
        )
        lines = [f"lib, /{path}" for path in self.entries if path != _FIRMWARE]
        lines += [f"lib, /{_FIRMWARE.removeprefix('usr')}", f"lib, /{home}/weston/weston-flower"]
        links = {
            f"{_LIB}/libcuda.so": f"{basename(home)}/libcuda.so",
            f"{home}/libcuda.so": "libcuda.so.1",
            f"{home}/libcuda.so.1": "libcuda.so.1.1",
            f"{home}/libnvidia-ptxjitcompiler.so.1": jit,
            "usr/share/glvnd/egl_vendor.d/10_nvidia.json": f"../../../../{_LIB}/tegra-egl/nvidia.json",
            **({} if is_old else {f"{_LIB}/tegra": "nvidia"}),
        }
        self.entries |= {path: Symlink(target) for path, target in links.items()}
        lines += [f"sym, /{path}" for path in (*links, f"{_LIB}/libnvcudla.so")]
        self.entries[f"{home}/libunlisted.so"] = self._finish_library(
            compile_library("stub.c"), "libunlisted.so"
        )
        self._add_lists(lines)

    def _add_lists(self, lines: list[str]) -> None:
        devices = [*_DEVICES_CSV, *(["dev, /dev/nvidia1"] if self._kind == "jetpack7" else [])]
        is_old = self._kind == "jetpack5"
        lists = {"l4t.csv": devices + lines} if is_old else {"devices.csv": devices, "drivers.csv": lines}
        self.entries |= {
            f"{_CSV_DIR}/{name}": File("\n".join([*rows, ""]).encode()) for name, rows in lists.items()
        }
        release = "# R{} (release), REVISION: {}, GCID: 1, BOARD: generic, EABI: aarch64\n"
        self.entries["etc/nv_tegra_release"] = File(release.format(*_RELEASES[self._kind]).encode())
