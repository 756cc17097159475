"""The cluster of several nodes is what its users take it for."""

from tests.harness.control_plane import API_ADDRESS, running
from tests.harness.fleet import HARDWARE, Fleet


def test_bare_nodes_run_pods_that_reach_each_other_and_the_api_server(in_sandbox, workdir, image):
    with Fleet(workdir, image, {"gpu": {"profile": "rtx3050"}, "cpu": None}) as fleet:
        first, second = running(*(fleet.create_pod(nodeName=name) for name in fleet.workers))

        first.sh("busybox httpd -p 8000 -h /etc")
        assert second.run(f"busybox nc {first.status()['podIP']} 8000 </dev/null").status == 0
        assert second.run(f"busybox nc {API_ADDRESS} 443 </dev/null").status == 0
        gpu, cpu = (worker.machine for worker in fleet.workers.values())
        assert gpu.path(f"{HARDWARE}/proc/driver/nvidia").exists()
        assert not cpu.path(f"{HARDWARE}/proc").exists()
        assert gpu.run("sh", "-c", "/usr/bin/python3 -V").returncode != 0
