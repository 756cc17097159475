"""Builds the Node of a WSL2 distribution, where the driver is Windows's and all GPUs share /dev/dxg.

The driver's files are in its *store*, a directory whose name changes with each Windows driver. Older stores and
other vendors' stay beside it, so only libdxcore can tell which is in use.
"""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, listed
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import cache, files
from gpu_runtime.node.devices import existing_node
from gpu_runtime.node.driver.search import Search, foreign_owner, open_driver_root
from gpu_runtime.node.model import Devices, Driver, Node, Platform
from gpu_runtime.node.platforms.ask import ask_library, ask_nvml, cached_survey
from gpu_runtime.node.platforms.listed_files import cached_search, driver_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_runtime.node.load import Scope

DXG = "/dev/dxg"
_DXCORE = "/usr/lib/wsl/lib/libdxcore.so"
_STORES = "/usr/lib/wsl/drivers"
_MARK_OF_NVIDIAS = "libcuda.so.1.1"
# Windows can go back to a store that is there already, which changes nothing on disk.
_STORE_BELIEVED_SECONDS = 10
_RESTART = "then run `wsl --shutdown` in Windows, and start the distribution again."


def build_node(settings: Settings, scope: Scope, warnings: list[str], change_host: bool, fresh: bool) -> Node:
    dxg = existing_node(settings.dev_root, DXG)
    if dxg is None:
        raise Refusal(
            f"this is WSL, but it has no {DXG}, so Windows shares no GPU with it",
            cure=f"Check that `wsl -l -v` shows version 2, and that .wslconfig leaves gpuSupport on; {_RESTART}",
            code="node.no-dxg",
        )
    driver = find_driver(settings)
    if driver.passed_over:
        warnings.append(str(foreign_owner(driver.passed_over)))
    version, cuda_version, gpus = cached_survey(settings, driver, ask_nvml, fresh=fresh)
    if len(gpus) > 1:
        warnings.append(
            f"WSL2 cannot keep one GPU from another, so a container with any of the {len(gpus)} can use them all. "
            "Choose among them with CUDA_VISIBLE_DEVICES."
        )
    by_gpu: dict[int, tuple[str, ...]] = {gpu.index: (DXG,) for gpu in gpus}
    devices = Devices({DXG: dxg}, {}, {}, dict.fromkeys(scope.features, ()), by_gpu, control=())
    # CUDA's forward compatibility needs the Linux kernel module.
    return Node(driver._replace(version=version), cuda_version, gpus, devices, (), "", compat_dir="")


def find_driver(settings: Settings) -> Driver:
    """Gives the files of the store in use. Only NVML knows their version, so the store's name stands for it."""
    store = _find_store(settings)

    def find(search: Search) -> tuple[Driver, None]:
        names = filter(_is_for_containers, search.root.names(store))
        paths = [_DXCORE, *(f"{store}/{name}" for name in names)]
        return driver_of(search, os.path.basename(store), paths)._replace(moves=True), None

    return cached_search(settings, "wsl-driver", store, find)[0]


def _is_for_containers(name: str) -> bool:
    return ".so" in name or name.endswith((".bin", ".dll")) or name == "nvidia-smi"


def _find_store(settings: Settings) -> str:
    """Gives the store of NVIDIA's adapter, from the cache while that is recent and no store has come or gone."""
    key = settings.driver_root, files.list_names(files.under(settings.driver_root, _STORES))
    if cache.is_recent(settings.state_dir, "wsl-store", _STORE_BELIEVED_SECONDS) and (
        cached := cache.load(settings.state_dir, "wsl-store", key)
    ):
        return str(cached)
    with open_driver_root(settings) as root:
        search = Search(root)
        stores = _ask_dxcore(search, settings.nvml_timeout)
        store = next((store for store in stores if search.file(f"{store}/{_MARK_OF_NVIDIAS}")), None)
    if store is None and search.passed_over:
        raise foreign_owner(search.describe_passed_over())
    if store is None:
        raise Refusal(
            f"no driver store that Windows names has NVIDIA's {_MARK_OF_NVIDIAS}: {listed(stores) or 'it names none'}",
            cure=f"Install NVIDIA's driver in Windows, and none in Linux; {_RESTART}",
            code="node.no-driver-store",
        )
    cache.store(settings.state_dir, "wsl-store", key, store)
    return store


def _ask_dxcore(search: Search, timeout: float) -> list[str]:
    try:
        if not (dxcore := search.file(_DXCORE)):
            raise OSError("it is missing, or root does not own it")
        stores = ask_library("stores", search.host_path(dxcore), timeout)
    except OSError as error:
        raise Refusal(
            f"{search.host_path(_DXCORE)} does not tell where the Windows driver is: {error}",
            cure=f"Run `wsl --update`; {_RESTART}",
            code="node.no-dxcore",
        ) from error
    return [os.path.normpath(store) for store in stores if store.startswith("/")]


PLATFORM = Platform("WSL2", build_node, find_driver, lambda settings: existing_node(settings.dev_root, DXG))
