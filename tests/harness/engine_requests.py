"""How a real engine is set up, and the options with which its user asks for GPUs.

A Way pairs the two, and so leads to one of the ways in that `ways_in` lists.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.harness.archives import CUDA_IMAGE

LAUNCHER = "/usr/local/bin/gpu-runtime"


class Setup(NamedTuple):
    """An engine after `install`. Tests with the same Setup share one machine and one daemon."""

    kind: type
    version: str
    cgroup: str | None = None  # the host's version
    default: bool = False  # --set-as-default

    def flags(self):
        if self.default:
            yield "--set-as-default"
        if self.version in self.kind.cdi_is_optional:
            yield "--enable-cdi"

    def __str__(self):
        words = (self.kind.__name__, self.version, self.cgroup, "default" if self.default else None)
        return "-".join(filter(None, words))


class Way(NamedTuple):
    """One engine, and one of the functions below for asking it."""

    setup: Setup
    asking: Callable  # from an engine and a list of devices, to options of the client's `run`

    def __str__(self):
        return f"{self.setup}-{self.asking.__name__}"

    def run(self, engine, devices, *options, image=CUDA_IMAGE):
        return engine.run(*self.asking(engine, devices), *options, image=image)

    def refusal(self, engine, devices):
        return engine.refusal(*self.asking(engine, devices))


def variable(engine, devices):
    """Through the wrapper, where that is the default runtime."""
    return ("--env", f"NVIDIA_VISIBLE_DEVICES={devices}")


def named_runtime(engine, devices):
    """Through the wrapper, chosen for this one container."""
    return ("--runtime", "nvidia", *variable(engine, devices))


def gpus_flag(engine, devices):
    """Through the wrapper where that is the default runtime, and otherwise through the hook alone."""
    return ("--gpus", "all" if devices == "all" else f'"device={devices}"')


def gpus_flag_under_runc(engine, devices):
    """Through the hook alone, whatever the default runtime is."""
    return ("--runtime", "runc", *gpus_flag(engine, devices))


def cdi_device(engine, devices):
    """Through CDI, applied by the engine."""
    engine.machine.need_cdi_spec()
    return tuple(f"--device=nvidia.com/gpu={name}" for name in devices.split(","))


def runc_binary(engine, devices):
    """Through the wrapper. ctr ignores containerd's runtimes, so it is told the program that they name."""
    return ("--runc-binary", engine.cri_runtimes()[1]["nvidia"], *variable(engine, devices))


def cdi_annotation(engine, devices):
    """Through CDI, applied by the wrapper."""
    engine.machine.need_cdi_spec()
    names = ",".join(f"nvidia.com/gpu={name}" for name in devices.split(","))
    return ("--runc-binary", LAUNCHER, "--annotation", f"cdi.k8s.io/test={names}")


def each_way(*ways):
    """Runs a test once for each Way, as its parameter `way`."""
    return pytest.mark.parametrize("way", ways, ids=str)
