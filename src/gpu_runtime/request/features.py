"""The extras that a GPU container can ask for, and the operator's policy on each."""

from __future__ import annotations

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.base.versions import is_number
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.ids import split_list
from gpu_runtime.request.model import DeviceId, RequestInput
from gpu_runtime.request.sources import mounted_names, trusts_environment


class Feature(NamedTuple):
    """An extra. The setting `features.NAME` allows it, ignores it or refuses it."""

    variable: str
    """The container's variable that asks for it."""
    nodes: tuple[tuple[str, str], ...] = ()
    """The host's nodes that it brings: a directory, and how their names start."""
    manages_mig: bool = False
    """Such a feature takes the value `all`, and brings MIG's capability nodes. The others take `enabled`."""


FEATURES = {
    "mig-config": Feature("NVIDIA_MIG_CONFIG_DEVICES", manages_mig=True),
    "mig-monitor": Feature("NVIDIA_MIG_MONITOR_DEVICES", manages_mig=True),
    "gds": Feature("NVIDIA_GDS", (("/dev", "nvidia-fs"),)),
    "mofed": Feature("NVIDIA_MOFED", (("/dev/infiniband", "uverbs"), ("/dev/infiniband", "rdma_cm"))),
    "nvswitch": Feature("NVIDIA_NVSWITCH", (("/dev", "nvidia-nvswitch"),)),
    "gdrcopy": Feature("NVIDIA_GDRCOPY", (("/dev", "gdrdrv"),)),
}
MIG_FEATURES = frozenset(name for name, feature in FEATURES.items() if feature.manages_mig)
# IMEX has a policy too, but is asked for by channel, so a Request keeps it apart.
IMEX_VARIABLE = "NVIDIA_IMEX_CHANNELS"
_LAST_IMEX_CHANNEL = 2**20 - 1


def is_permitted(feature: str, source: str, settings: Settings, warnings: list[str]) -> bool:
    """Applies the operator's policy to a feature that `source` asks for. Every way in asks here."""
    policy: str = getattr(settings, feature.replace("-", "_"))
    if policy == "refuse":
        raise Refusal(
            f"{source} asks for {feature}, which this node forbids",
            cure=f"Leave it out, or set features.{feature} to allow.",
            code="request.feature-forbidden",
        )
    if policy == "ignore":
        warnings.append(f"{source} is ignored, because features.{feature} is set to ignore.")
    return policy == "allow"


def read_features(
    given: RequestInput, ids: tuple[DeviceId, ...], settings: Settings, warnings: list[str]
) -> frozenset[str]:
    """Gives the names of the features that the container's variables ask for, and that it may have."""
    names = set()
    for name, feature in FEATURES.items():
        value = given.env.get(feature.variable, "")
        asked = bool(value) if feature.manages_mig else value == "enabled"
        if asked and is_permitted(name, feature.variable, settings, warnings):
            if feature.manages_mig:
                check_mig_management(feature.variable, value, ids, privileged=given.privileged)
            names.add(name)
    return frozenset(names)


def check_mig_management(source: str, value: str, ids: tuple[DeviceId, ...], *, privileged: bool) -> None:
    """Refuses to let a container manage MIG unless it is privileged, and asks for that on whole GPUs."""
    if value.strip().lower() != "all":
        raise Refusal(
            f"{source} is {quoted(value)}, but its only valid value is all",
            cure="Set it to all, or leave it out.",
            code="request.bad-mig-management",
        )
    if not privileged:
        raise Refusal(
            f"{source} needs CAP_SYS_ADMIN, which this container lacks",
            cure="Add it (--cap-add SYS_ADMIN), or unset the variable.",
            code="request.needs-privilege",
        )
    if any(device_id.is_mig for device_id in ids):
        raise Refusal(
            f"{source} covers whole GPUs, but the container asks for MIG devices",
            cure="Ask for their GPUs.",
            code="request.bad-mig-management",
        )


def read_imex_channels(given: RequestInput, settings: Settings, warnings: list[str]) -> tuple[int, ...]:
    """Gives the IMEX channels that the container asks for by its mounts, or else by its environment."""
    mounted = [
        name.removeprefix("imex/") for name in mounted_names(given, settings) if name.startswith("imex/")
    ]
    if mounted:
        return parse_imex_channels(mounted, "an imex mount", settings, warnings)
    items = [item for item in split_list(given.env.get(IMEX_VARIABLE, ""), IMEX_VARIABLE) if item != "all"]
    if items and not trusts_environment(given, settings):
        warnings.append(f"{IMEX_VARIABLE} is ignored: requests.accept-env-when-unprivileged is false.")
        return ()
    return parse_imex_channels(items, IMEX_VARIABLE, settings, warnings)


def parse_imex_channels(
    items: list[str], source: str, settings: Settings, warnings: list[str]
) -> tuple[int, ...]:
    """Reads channels such as `0` and `channel0`, if the operator's policy permits any."""
    if not items or not is_permitted("imex", source, settings, warnings):
        return ()
    channels = set()
    for item in items:
        number = item.removeprefix("channel")
        if not is_number(number) or int(number) > _LAST_IMEX_CHANNEL:
            raise Refusal(
                f"{source} asks for {quoted(item)}, but a channel is a number from 0 to {_LAST_IMEX_CHANNEL}",
                cure="Name a channel by its number.",
                code="request.bad-imex-channel",
            )
        channels.add(int(number))
    return tuple(sorted(channels))
