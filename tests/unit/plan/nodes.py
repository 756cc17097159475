"""A small Node, written out by hand, so that the planner can be tested with no root and no simulator."""

from gpu_runtime.config.settings import Settings
from gpu_runtime.node.model import DeviceNode, Devices, Driver, DriverFile, Gpu, Library, MigDevice, Node
from gpu_runtime.plan.image import Image
from gpu_runtime.plan.make import make_plan
from gpu_runtime.plan.select import check_requirements, select_accelerators
from gpu_runtime.request.model import RequestInput
from gpu_runtime.request.read import read_requested

VERSION = "550.1.2"
VIDEO_GROUP = 44

# The minors are not the indices, as on many real nodes.
WHOLE = Gpu(0, 3, "GPU-aa", "0000:3b:00.0", "H100", brand="nvidia", compute_capability="9.0")
SPLIT = WHOLE._replace(
    index=1,
    minor=1,
    uuid="GPU-bb",
    bus_id="0000:af:00.0",
    mig_capable=True,
    mig_enabled=True,
    mig_devices=(MigDevice(0, "MIG-c0", "3g.40gb", 2, 0, 1), MigDevice(1, "MIG-c1", "1g.10gb", 9, 0, 1)),
)
CAPS = {
    "config": 1,
    "monitor": 2,
    "gpu1/gi2/access": 21,
    "gpu1/gi2/ci0/access": 22,
    "gpu1/gi9/access": 91,
    "gpu1/gi9/ci0/access": 92,
}


def _library(stem, *capabilities, bits=64, needs=(), aliases=()):
    name = f"{stem}.so.{VERSION}"
    needed = tuple(f"{other}.so.{VERSION}" for other in needs)
    return Library(f"/host/lib{bits}/{name}", name, bits, f"{stem}.so.1", aliases, needed, capabilities)


def _nodes():
    plain = ["nvidiactl", "nvidia3", "nvidia1", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset", "gdrdrv"]
    plain += [
        "nvidia-caps-imex-channels/channel0",
        *(f"nvidia-caps/nvidia-cap{minor}" for minor in CAPS.values()),
    ]
    nodes = [DeviceNode(f"/dev/{name}", f"/dev/{name}", 500, minor) for minor, name in enumerate(plain)]
    nodes.append(DeviceNode("/dev/dri/renderD128", "/dev/dri/renderD128", 226, 128, 0o660, gid=VIDEO_GROUP))
    return {node.path: node for node in nodes}


NODE = Node(
    driver=Driver(
        VERSION,
        libraries=(
            _library("libnvidia-ml", "utility"),
            _library("libcuda", "compute", aliases=("libcuda.so",)),
            _library("libcuda", "compute", bits=32),
            _library("libnvcuvid", "video", needs=["libcuda"]),
            _library("libGLX_nvidia", "graphics", "display"),
        ),
        files=(DriverFile("program", "/host/bin/nvidia-smi", "/usr/bin/nvidia-smi", ("utility",)),),
    ),
    cuda_version="12.4",
    gpus=(WHOLE, SPLIT),
    devices=Devices(
        nodes=_nodes(),
        drm={WHOLE.bus_id: ("/dev/dri/renderD128",), SPLIT.bus_id: ()},
        capabilities={name: f"/dev/nvidia-caps/nvidia-cap{minor}" for name, minor in CAPS.items()},
        features={"gdrcopy": ("/dev/gdrdrv",), "mofed": ()},
    ),
    services=(DriverFile("socket", "/run/p/socket", "/var/run/nvidia-persistenced/socket", ("utility",)),),
    proc_dir="/proc/driver/nvidia",
)


def plan_for(devices="0", capabilities="", *, node=NODE, image=None, settings=None, **variables):
    """Plans for a privileged container with these NVIDIA_* variables."""
    settings = settings or Settings()
    variables |= {"VISIBLE_DEVICES": devices, "DRIVER_CAPABILITIES": capabilities}
    given = RequestInput({f"NVIDIA_{name}": value for name, value in variables.items()}, privileged=True)
    request = read_requested(given, settings, []).request
    accelerators = select_accelerators(request, node, [])
    check_requirements(request, node, accelerators)
    return make_plan(request, accelerators, node, image or Image(), settings)
