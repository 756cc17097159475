"""Driver versions, and the CUDA version that each supports."""

import re

from gpu_runtime.simulator.errors import SimulatorError

# By the first driver branch that has it. NVIDIA's compat libraries name theirs in an ELF note.
_CUDA_VERSIONS = {
    0: (9, 0), 410: (10, 0), 418: (10, 1), 440: (10, 2), 450: (11, 0), 455: (11, 1), 460: (11, 2),
    465: (11, 3), 470: (11, 4), 495: (11, 5), 510: (11, 6), 515: (11, 7), 520: (11, 8), 525: (12, 0),
    530: (12, 1), 535: (12, 2), 545: (12, 3), 550: (12, 4), 555: (12, 5), 560: (12, 6), 565: (12, 7),
    570: (12, 8), 575: (12, 9), 580: (13, 0), 590: (13, 1), 595: (13, 2),
}  # fmt: skip

# From the tags of NVIDIA/open-gpu-kernel-modules.
FIRST_WITHOUT_FRONTEND = 545  # Before it, major 195 is called nvidia-frontend.
FIRST_WITH_IMEX = 550


def check_driver_version(version: str) -> None:
    if not re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){1,2}", version):
        raise SimulatorError(f"{version!r} is not a driver version. Give one like 550.163.01 or 470.86.")


def branch(driver_version: str) -> int:
    """Gives a version's first number, such as 550."""
    return int(driver_version.partition(".")[0])


def cuda_version(driver_version: str) -> tuple[int, int]:
    """Gives the newest CUDA that a driver supports, as its major and minor."""
    return _CUDA_VERSIONS[max(first for first in _CUDA_VERSIONS if first <= branch(driver_version))]
