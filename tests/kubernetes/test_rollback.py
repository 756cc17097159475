"""Going back to another device plugin, under a real kubelet."""

import subprocess
import sys

from tests.harness.cluster import GPU
from tests.harness.waiting import wait_for
from tests.services import other_plugin

DIRECTORY = "/var/lib/kubelet/device-plugins"


def test_a_plugin_that_is_started_before_ours_stops_keeps_the_node(cluster):
    cluster.start_plugin({GPU: 8})
    theirs = cluster.machine.popen(
        sys.executable, "-B", other_plugin.__file__, DIRECTORY, stdin=subprocess.PIPE
    )
    try:
        cluster.wait_for_allocatable({GPU: other_plugin.DEVICES})
        cluster.plugin.stop()

        assert cluster.machine.path(f"{DIRECTORY}/{other_plugin.SOCKET}").exists()
        # Only a kubelet that is still connected to it can report the Allocate that it lacks.
        pod = cluster.create_pod({GPU: 1})
        wait_for(lambda: "Unimplemented" in pod.describe(), pod.describe)
    finally:
        theirs.stdin.close()
    cluster.wait_for_allocatable({})
