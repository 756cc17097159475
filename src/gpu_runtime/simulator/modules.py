"""Kernel modules: their device majors, their files, and their lines in /proc/devices and /proc/modules."""

from collections.abc import Collection
from pathlib import Path

from gpu_runtime.simulator import files, versions
from gpu_runtime.simulator.compiler import compile_static_program
from gpu_runtime.simulator.state import State

KERNEL_RELEASE = "6.8.0-simulated"

# The names that each module registers in /proc/devices.
MODULES = {
    "nvidia": ("nvidia", "nvidiactl", "nvidia-caps", "nvidia-caps-imex-channels", "nvidia-nvlink"),
    "nvidia-modeset": ("nvidia-modeset",),
    "nvidia-uvm": ("nvidia-uvm",),
    "nvidia-drm": (),
}
_USUAL_MAJORS = {
    "nvidia": 195,
    "drm": 226,
    "nvidia-caps-imex-channels": 235,
    "nvidia-caps": 236,
    "nvidia-nvlink": 237,
    "kfd": 238,
    "nvidia-uvm": 508,
}
_FIXED_MAJORS = ("nvidia", "drm")
_SPARE_MAJORS = range(507, 383, -1)
_OTHER_DEVICES = ("  1 mem", "  5 /dev/tty", " 10 misc", "136 pts")
# Block majors are a separate number space. Reusing uvm's catches a parser that reads past the heading.
_BLOCK_DEVICES = "\nBlock devices:\n  7 loop\n259 blkext\n508 virtblk\n"


def choose_majors(avoid: Collection[int] = ()) -> dict[str, int]:
    """Picks majors that no real driver holds, so that opening a node gives ENXIO and reaches no hardware.

    Dynamic majors also stay clear of `avoid`.
    """
    real = _real_majors()
    spare = (major for major in _SPARE_MAJORS if major not in real and major not in avoid)
    majors = {
        name: next(spare) if usual in real or (usual in avoid and name not in _FIXED_MAJORS) else usual
        for name, usual in _USUAL_MAJORS.items()
    }
    return majors | dict.fromkeys(("nvidiactl", "nvidia-modeset"), majors["nvidia"])


def _real_majors() -> set[int]:
    character_devices = Path("/proc/devices").read_text().partition("\n\n")[0]
    return {int(line.split()[0]) for line in character_devices.splitlines()[1:]}


def compile_modprobe() -> bytes:
    return compile_static_program("modprobe.c", f'-DKERNEL_RELEASE="{KERNEL_RELEASE}"')


def module_file(state: State, module: str) -> Path:
    return state.driver_root / f"usr/lib/modules/{KERNEL_RELEASE}/updates/{module}.ko"


def install_modules(state: State) -> None:
    """Writes each module's file. It holds what modprobe adds: a line of /proc/modules, then those of /proc/devices."""
    for module in MODULES:
        lines = [_module_line(module), *_device_lines(state, module)]
        files.write_file(module_file(state, module), _text(lines))


def loaded_modules(root: Path) -> list[str]:
    """Lists the loaded modules. They are read from the tree, since modprobe does not change the state."""
    lines = (root / "proc/modules").read_text().splitlines()
    return [line.split()[0].replace("_", "-") for line in lines]


def set_loaded_modules(state: State, modules: Collection[str]) -> None:
    """Rewrites /proc/devices and /proc/modules so that they show exactly these modules."""
    ours = (line for module in modules for line in _device_lines(state, module))
    devices = sorted([*_OTHER_DEVICES, f"{state.majors['drm']:3} drm", *ours])
    contents = {
        "proc/devices": f"Character devices:\n{_text(devices)}{_BLOCK_DEVICES}",
        "proc/modules": _text([_module_line(module) for module in modules]),
    }
    for path, content in contents.items():
        files.write_file(state.root / path, content)
        # modprobe runs chrooted into the driver root, and must reach the host's copy from there.
        files.write_hard_link(state.driver_root / path, state.root / path)


def _module_line(module: str) -> str:
    return f"{module.replace('-', '_')} 1048576 0 - Live 0x0000000000000000 (POE)"


def _device_lines(state: State, module: str) -> list[str]:
    """Gives a module's lines of /proc/devices, which differ between branches of the driver."""
    majors = {name: state.majors[name] for name in MODULES[module]}
    branch = versions.branch(state.driver_version)
    if branch < versions.FIRST_WITH_IMEX:
        majors.pop("nvidia-caps-imex-channels", None)
    if branch < versions.FIRST_WITHOUT_FRONTEND:
        majors = {name: major for name, major in majors.items() if major != state.majors["nvidia"]}
        majors |= {"nvidia-frontend": state.majors["nvidia"]} if module == "nvidia" else {}
    return [f"{major:3} {name}" for name, major in majors.items()]


def _text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
