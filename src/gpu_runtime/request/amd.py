"""AMD_VISIBLE_DEVICES, in the grammar of ROCm/container-toolkit 192fe8e (parseGPUsList)."""

from __future__ import annotations

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.versions import is_number
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.ids import ALL, id_key, split_list
from gpu_runtime.request.model import AMD, DeviceId, Request, RequestInput
from gpu_runtime.request.sources import trusts_environment

_HEX = frozenset("0123456789abcdef")
_LONGEST_INDEX, _UNIQUE_ID_DIGITS = 8, 16


def read_request(
    given: RequestInput, variables: list[str], settings: Settings, warnings: list[str]
) -> tuple[Request | None, bool]:
    """Reads the request in `variables`, which are all set, and says whether policy has withheld it.

    Docker's --gpus leaves no mark of its own for AMD, so it cannot vouch for the variable as it does for NVIDIA's.
    """
    source = " and ".join(variables)
    items = [item for name in variables for item in split_list(given.env[name], name)]
    if not items or not {"void", "none"}.isdisjoint(map(str.lower, items)):
        return None, False
    if not trusts_environment(given, settings):
        warnings.append(
            f"{source} is ignored, and the container gets no AMD GPU: it lacks CAP_SYS_ADMIN, "
            "and requests.accept-env-when-unprivileged is false."
        )
        return None, True
    return Request(source, parse_ids(items, source), frozenset(), vendor=AMD), False


def parse_ids(items: list[str], source: str) -> tuple[DeviceId, ...]:
    """Reads `all`, indices, ranges of them, unique ids and PCI addresses, and drops repeats."""
    ids: dict[str, DeviceId] = {}
    count = 0
    for item in items:
        named = _parse_item(item, source)
        if (count := count + len(named)) > limits.REQUEST_ITEMS:
            raise Refusal(
                f"{source} names more than {limits.REQUEST_ITEMS} GPUs, which is the limit",
                cure="Shorten it.",
                code="request.too-long",
            )
        for device_id in named:
            ids.setdefault(device_id.key, device_id)
    return (ALL,) if ALL.key in ids else tuple(ids.values())


def _parse_item(item: str, source: str) -> list[DeviceId]:
    word = item.lower()
    digits = word.removeprefix("gpu-") if word.startswith("gpu-") else word.removeprefix("0x")
    if word == ALL.key:
        return [ALL]
    # With no prefix, only its length tells a unique id from an index.
    if (digits != word or len(word) > _LONGEST_INDEX) and _is_unique_id(digits):
        return [DeviceId(item, f"gpu-{int(digits, 16):016x}")]
    first, _, last = word.partition("-")
    if is_number(first) and is_number(last) and int(first) <= int(last):
        indices = range(int(first), int(last) + 1)[: limits.REQUEST_ITEMS + 1]
        return [DeviceId(str(index), str(index)) for index in indices]
    if (is_number(word) or word.count(":") == 2) and (key := id_key(word)):
        return [DeviceId(item, key)]
    raise Refusal(
        f"{source} asks for {quoted(item)}, which is not an AMD GPU's name",
        cure="Use all, an index (0), a rising range (0-3), a unique id (0x...) or a PCI address. "
        "See `gpu-runtime-ctl list`.",
        code="request.bad-id",
    )


def _is_unique_id(digits: str) -> bool:
    return 0 < len(digits) <= _UNIQUE_ID_DIGITS and _HEX.issuperset(digits)
