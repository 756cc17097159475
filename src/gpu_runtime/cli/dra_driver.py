"""`gpu-dra-driver`: reads its options, and runs `kubernetes.dra.driver`."""

from __future__ import annotations

import os

from gpu_runtime.kubernetes.common import command
from gpu_runtime.kubernetes.common.names import DRA_DRIVER as NAME
from gpu_runtime.kubernetes.common.options import read_options
from gpu_runtime.kubernetes.dra.config import OPTIONS, Config


def main() -> None:
    description = "Offers this node's NVIDIA GPUs through Kubernetes' Dynamic Resource Allocation."
    arguments = command.make_parser(NAME, description, OPTIONS).parse_args()
    with command.exit_on_failure(NAME):
        config = Config(**read_options(NAME, OPTIONS, vars(arguments), os.environ))
        command.set_up_process("lightkube")
        from gpu_runtime.kubernetes.dra.driver import DraDriver

        DraDriver(config).run()
