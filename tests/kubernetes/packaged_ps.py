"""`ps` as the .deb and the .rpm have it: without gRPC."""

import json
import sys

_CTL = "import sys; sys.modules['grpc'] = None; from gpu_runtime.cli.ctl import main; main()"


def assert_same_without_grpc(cluster, pods):
    """The kubelet's files must say of these pods what its API does."""
    reports = [
        json.loads(cluster.machine.ctl("ps", "--json")),
        json.loads(cluster.machine.output(sys.executable, "-B", "-c", _CTL, "ps", "--json")),
    ]
    names = {pod.name for pod in pods}
    asked, read = (
        [
            (row["container"], row["allocated"])
            for row in report["holders"]
            if row["kubernetes"]["pod"] in names
        ]
        for report in reports
    )
    assert reports[1]["warnings"] == []
    assert read == asked != []
