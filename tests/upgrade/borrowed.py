"""All that the upgrade tests take from the rest of the suite. They import nothing from the product."""

from tests.harness import PATIENCE_SECONDS, REPOSITORY
from tests.harness.cgroups import host_version
from tests.harness.inspection import assert_driver_works, driver_version, open_gpus
from tests.harness.machines import Machine
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import SYSTEM_PATH
from tests.harness.waiting import wait_for_value
from tests.services.dra import NODE, Site
from tests.services.kubelet import Kubelet

__all__ = [
    "NODE",
    "PATIENCE_SECONDS",
    "REPOSITORY",
    "SYSTEM_PATH",
    "Kubelet",
    "Machine",
    "Site",
    "assert_driver_works",
    "driver_version",
    "eventually",
    "host_version",
    "lacking",
    "open_gpus",
]


def eventually(look, expected=True):
    wait_for_value(look, expected)
