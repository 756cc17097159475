"""`gpu-node-installer`: reads its options, and runs one of the jobs of `node_installer`."""

from __future__ import annotations

import os
import threading

from gpu_runtime.kubernetes.common import command
from gpu_runtime.kubernetes.common.options import read_options
from gpu_runtime.node_installer.config import NAME, OPTIONS, Config
from gpu_runtime.service.process import stop_on_signals


def main() -> None:
    parser = command.make_parser(
        NAME, "Puts gpu-runtime on a cluster's nodes, from the Helm chart's pods.", OPTIONS
    )
    parser.add_argument(
        "job",
        choices=("run", "detect", "remove"),
        help="Install this node; label it as having a GPU or not; or uninstall every node.",
    )
    arguments = parser.parse_args()
    with command.exit_on_failure(NAME):
        config = Config(**read_options(NAME, OPTIONS, vars(arguments), os.environ))
        command.set_up_process("lightkube")
        from gpu_runtime.kubernetes.common.cluster import Cluster
        from gpu_runtime.node_installer import agent, departure, marks

        cluster = Cluster(config.kubeconfig, config.node_name)
        if arguments.job == "run":
            agent.Agent(config, cluster).run()
        elif arguments.job == "remove":
            departure.remove_chart(cluster, config)
        else:
            stop = stop_on_signals(threading.Event())
            marks.mark_detected(cluster, config.host_root)
            stop.wait()  # The label has its DaemonSet delete the pod. To exit would only be to start again.
