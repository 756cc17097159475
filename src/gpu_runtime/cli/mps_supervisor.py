"""`gpu-mps-supervisor`: reads its options, and runs `kubernetes.common.mps.supervisor`.

The image also has it as `mps-control-daemon`, which NVIDIA's manifests run.
"""

from __future__ import annotations

import os

from gpu_runtime.config.load import find_config, load_settings
from gpu_runtime.kubernetes.common import command
from gpu_runtime.kubernetes.common.mps.daemon import mount_shm
from gpu_runtime.kubernetes.common.mps.orders import MpsRoot
from gpu_runtime.kubernetes.common.mps.supervisor import Supervisor
from gpu_runtime.kubernetes.common.names import MPS_SUPERVISOR as NAME
from gpu_runtime.kubernetes.common.options import MPS_ROOT, ServiceConfig, read_options


def main() -> None:
    description = "Runs the MPS control daemons, and sets the time slices, that this node's services ask for."
    parser = command.make_parser(NAME, description, [MPS_ROOT])
    parser.add_argument(
        "step",
        nargs="?",
        choices=["mount-shm"],
        help="Only mount the shared memory, as in an init container.",
    )
    arguments = parser.parse_args()
    with command.exit_on_failure(NAME):
        root = MpsRoot(ServiceConfig(**read_options(NAME, [MPS_ROOT], vars(arguments), os.environ)).mps_root)
        command.set_up_process()
        if arguments.step:
            mount_shm(root.path)
        else:
            Supervisor(root, load_settings(find_config())).run()
