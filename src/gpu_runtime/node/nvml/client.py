"""Asks NVML about the GPUs, in a child with a deadline, so that one bad GPU cannot hold up the others."""

from __future__ import annotations

import os
import time

from gpu_runtime.base import fastjson
from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.config.settings import Settings
from gpu_runtime.linux import children
from gpu_runtime.linux.files import under
from gpu_runtime.linux.python import python_command
from gpu_runtime.node import procfs
from gpu_runtime.node.driver.catalog import stem
from gpu_runtime.node.model import Driver, Gpu, MigDevice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Sequence
    from typing import Any

    Answer = dict[str, Any]


NOT_ASKED = "NVML did not start again after another GPU failed"


def nvml_libraries(driver: Driver) -> list[str]:
    """NVML, and then the libcuda that it asks for the CUDA version, which the host's loader might not find."""
    sources = {stem(each.name): each.source for each in driver.libraries if each.bits == 64}
    if "libnvidia-ml" not in sources:
        raise Refusal(
            f"the driver has no libnvidia-ml.so.{driver.version}. Install the package that holds it."
        )
    return [sources[name] for name in ("libnvidia-ml", "libcuda") if name in sources]


class NoAnswer(Refusal):
    """NVML did not start in time."""


def read_answers(command: list[str], first_timeout: float, timeout: float) -> Generator[Answer, None, None]:
    """A child's JSON lines, each within its timeout. The last answer says why no more came."""
    pid, fd = children.spawn(command)
    buffer, allowed = b"", first_timeout
    try:
        while True:
            deadline = time.monotonic() + allowed
            while b"\n" not in buffer:
                chunk = children.read_some(fd, deadline)
                if not chunk:
                    yield {"fault": "NVML crashed", "end": "crash"}
                    return
                buffer += chunk
            line, _, buffer = buffer.partition(b"\n")
            yield fastjson.loads(line)
            allowed = timeout
    except TimeoutError:
        yield {"fault": f"NVML gave no answer within {allowed:g} s", "end": "hang"}
    finally:
        os.close(fd)
        children.end_child(pid)


def _ask(settings: Settings, driver: Driver, wanted: Sequence[int | str] | None) -> tuple[str, list[Answer]]:
    """The CUDA version, and an answer for each index or UUID wanted, or for every GPU."""
    cuda = ""
    answers: list[Answer] = []
    # Some drivers wake every GPU as NVML starts, which takes seconds for each.
    to_start = settings.nvml_timeout * max(1, len(procfs.bus_ids(settings.host_root)) / 4)
    while True:
        rest = fastjson.dumps(None if wanted is None else list(wanted[len(answers) :])).decode()
        command = [*python_command("gpu_runtime.node.nvml.child"), rest, *nvml_libraries(driver)]
        stream = read_answers(command, to_start, settings.nvml_timeout)
        try:
            head = next(stream)
            if "fault" in head:
                if wanted is None or not answers:
                    raise _not_started(driver, head)
                # The failed GPU has taken NVML with it. Those that had answered can still be used.
                rest_failed = {"fault": f"{NOT_ASKED}: {head['fault']}"}
                return cuda, answers + [rest_failed] * (len(wanted) - len(answers))
            cuda = head["cuda"]
            wanted = range(head["count"]) if wanted is None else wanted
            while len(answers) < len(wanted):
                answers.append(next(stream))
                if "end" in answers[-1]:
                    break
        finally:
            stream.close()
        if len(answers) == len(wanted):
            return cuda, answers


def _not_started(driver: Driver, head: Answer) -> Refusal:
    if head.get("end") == "crash":
        try:
            # The child ends in the same way when it cannot import this. Importing it does not load NVML.
            import gpu_runtime.node.nvml.child  # noqa: F401
        except Exception as error:
            return Refusal(f"cannot import NVML's Python bindings: {reason(error)}. Reinstall gpu-runtime.")
    message = (
        f"NVML, of driver {driver.version}, did not start: {head['fault']}. "
        "See whether `nvidia-smi` works on the host, and look for NVRM lines in `dmesg`."
    )
    if head.get("end") == "hang":
        return NoAnswer(f"{message} If it is only slow, run nvidia-persistenced or raise nvml-timeout.")
    return Refusal(message)


def _gpu(settings: Settings, index: int, answer: Answer) -> Gpu:
    return Gpu(
        **{**answer, "mig_devices": tuple(MigDevice(**each) for each in answer["mig_devices"])},
        index=index,
        numa_node=procfs.numa_node(settings.host_root, answer["bus_id"]),
    )


def query_gpus(
    settings: Settings, driver: Driver, listed: list[procfs.GpuInformation]
) -> tuple[str, list[Gpu]]:
    """The CUDA version and every GPU. One that NVML cannot describe keeps its place, and is named from procfs."""
    cuda, answers = _ask(settings, driver, None)
    healthy = {answer["bus_id"][:-2] for answer in answers if "fault" not in answer}
    silent = [each for each in listed if each.bus_id[:-2] not in healthy]
    if len(silent) > len(answers) - len(healthy):
        # Inside a container, NVML also omits the GPUs that were not granted. Those have no node.
        silent = [
            each for each in silent if os.path.exists(under(settings.dev_root, f"/dev/nvidia{each.minor}"))
        ]
    if len(silent) > len(answers) - len(healthy):
        # NVML has dropped a GPU, which would shift the indices after it. They follow PCI order.
        by_bus = {answer["bus_id"]: answer for answer in answers if "fault" not in answer}
        by_bus.update({each.bus_id: {"fault": "NVML does not list it"} for each in silent})
        answers = [by_bus[bus_id] for bus_id in sorted(by_bus)]

    gpus = []
    for index, answer in enumerate(answers):
        if "fault" not in answer:
            gpus.append(_gpu(settings, index, answer))
            continue
        known = silent.pop(0) if silent else procfs.GpuInformation("unknown", "Unknown", None, None, False)
        minor = -1 if known.minor is None else known.minor
        numa = procfs.numa_node(settings.host_root, known.bus_id)
        gpus.append(
            Gpu(
                index,
                minor,
                known.uuid or "",
                known.bus_id,
                known.model,
                numa_node=numa,
                fault=answer["fault"],
            )
        )
    return cuda, gpus


def query_again(settings: Settings, driver: Driver, gpus: list[Gpu]) -> list[Gpu]:
    """The same GPUs as they are now, with their MIG devices."""
    _, answers = _ask(settings, driver, [gpu.uuid for gpu in gpus])
    return [
        gpu._replace(fault=answer["fault"]) if "fault" in answer else _gpu(settings, gpu.index, answer)
        for gpu, answer in zip(gpus, answers, strict=True)
    ]
