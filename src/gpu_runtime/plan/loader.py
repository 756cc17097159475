"""How the container's dynamic loader comes to find the driver."""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple
from gpu_runtime.base.versions import parse_version
from gpu_runtime.linux.machine import MUSL_PATH_FILE
from gpu_runtime.node.driver.catalog import CONSUMER_BRANDS
from gpu_runtime.node.model import Accelerator, Node
from gpu_runtime.plan.image import (
    COMPAT_DIR,
    DRIVER_DIRS,
    DROP_IN,
    LINKER_CACHE,
    LINKER_CONF,
    CompatLibrary,
    Image,
)
from gpu_runtime.plan.model import Text, Variable

_INCLUDES = ("/etc/ld.so.conf.d/*.conf", "ld.so.conf.d/*.conf", DROP_IN)


class Loader(NamedTuple):
    cached_dirs: list[str]
    texts: list[Text]
    env: list[Variable]


def uses_compat(compat: CompatLibrary, node: Node, grants: tuple[Accelerator, ...]) -> bool:
    """Whether the image's own libcuda is newer than the host's, and can work with these GPUs and this module."""
    gpus = [grant.gpu for grant in grants] or node.gpus
    return not any(gpu.brand in CONSUMER_BRANDS for gpu in gpus) and is_newer(compat, node.driver.version)


def is_newer(compat: CompatLibrary, driver_version: str) -> bool:
    theirs, ours = parse_version(compat.version) or (0,), parse_version(driver_version) or (0,)
    if compat.branches is None:
        return theirs[0] > ours[0]
    return ours[0] in compat.branches and theirs > ours


def plan_loader(image: Image, driver_dir: str, dirs: list[str], warnings: list[str]) -> Loader:
    cached_dirs, texts, obstacles = [], [], []
    if image.uses_cache:
        if obstacle := image.obstacle(LINKER_CACHE) or image.obstacle(driver_dir):
            obstacles.append(f"{LINKER_CACHE} cannot be used: {obstacle}")
        else:
            cached_dirs = dirs
            texts += _linker_conf(image, dirs)
    if image.musl_path is not None:
        if obstacle := image.obstacle(MUSL_PATH_FILE):
            obstacles.append(f"{MUSL_PATH_FILE} cannot be used: {obstacle}")
        else:
            # The file replaces musl's default path, so that is repeated after ours.
            theirs = [
                each for each in image.musl_path.replace(":", "\n").split("\n") if each and not _is_ours(each)
            ]
            content = "".join(f"{each}\n" for each in [*dirs, *theirs])
            texts.append(Text(MUSL_PATH_FILE, content, "musl's search path; it reads no cache"))
    if not obstacles or not dirs:
        return Loader(cached_dirs, texts, [])
    warnings.append(f"the driver is found through LD_LIBRARY_PATH, because {obstacles[0]}.")
    value = ":".join(filter(None, [*dirs, image.env.get("LD_LIBRARY_PATH")]))
    return Loader(cached_dirs, texts, [Variable("LD_LIBRARY_PATH", value, obstacles[0])])


def _is_ours(directory: str) -> bool:
    return directory == COMPAT_DIR or directory.startswith(DRIVER_DIRS)


def _linker_conf(image: Image, dirs: list[str]) -> list[Text]:
    """Keeps the driver first when the container runs its own ldconfig."""
    if image.obstacle(DROP_IN):
        return []
    texts = [Text(DROP_IN, "".join(f"{each}\n" for each in dirs), "puts the driver first for ldconfig")]
    conf = image.linker_conf
    if conf is None or image.obstacle(LINKER_CONF):
        return texts
    lines = [words for line in conf.splitlines() if (words := line.partition("#")[0].split())]
    if not lines or lines[0][0] != "include" or lines[0][-1] not in _INCLUDES:
        texts.append(Text(LINKER_CONF, f"include {DROP_IN}\n{conf}", "it did not read our file first"))
    return texts
