"""MPS and time-slicing intervals: both services, with the supervisor and the simulator's control daemon."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import grpc
import pytest

from gpu_runtime.kubernetes.common.mps.orders import MpsRoot, Order
from tests.harness.waiting import wait_for, wait_for_value
from tests.services.kubelet import GPU, Plugin
from tests.services.test_dra import name_of, opaque

pytestmark = [pytest.mark.private, pytest.mark.node("dgx-a100", gpu_count=2)]

DEFAULT, PROHIBITED, EXCLUSIVE = 0, 2, 3
MAIN = "from gpu_runtime.cli.mps_supervisor import main; main()"


class Mps:
    """A node's MPS directory, and its supervisors."""

    def __init__(self, node, workdir):
        self.node, self.workdir, self.supervisors = node, workdir, []
        self.root = Path(tempfile.mkdtemp(dir="/run"))  # short, for the sockets' sake
        self.flag = f"--mps-root={self.root}"

    def supervise(self):
        log, env = (
            self.workdir / f"mps-{len(self.supervisors)}.log",
            {"GPU_RUNTIME_CONFIG": str(self.node.config)},
        )
        self.supervisors.append(Plugin([self.flag], env, log, MAIN))
        wait_for(lambda: MpsRoot(str(self.root)).read_states() is not None, log.read_text)
        return self.supervisors[-1]

    def run(self, program, *arguments, stdin="", **env):
        env["LD_LIBRARY_PATH"] = next(self.node.driver_root.glob("usr/lib/*-gnu/libnvidia-ml.so.1")).parent
        command = [self.node.driver_root / "usr/bin" / program, *arguments]
        return subprocess.run(command, input=stdin, env=env, capture_output=True, text=True).stdout.split()

    def limits(self, pipe, devices=1):
        commands = [f"get_default_device_pinned_mem_limit {ordinal}" for ordinal in range(devices)]
        stdin = "\n".join(["get_default_active_thread_percentage", *commands, ""])
        return self.run("nvidia-cuda-mps-control", stdin=stdin, CUDA_MPS_PIPE_DIRECTORY=pipe)

    def modes(self):
        return [gpu.compute_mode for gpu in self.node.gpus]

    def daemons(self):
        return sorted(path.name for path in self.root.glob("daemons/*"))


def pid_of(pipe):
    return int(Path(pipe, "nvidia-cuda-mps-control.pid").read_text())


@pytest.fixture
def mps(node, workdir, in_sandbox):
    mps = Mps(node, workdir)
    yield mps
    for supervisor in mps.supervisors:
        supervisor.stop()
        print(supervisor.log.read_text())
    assert not any(each.said("Traceback") or each.said("internal error") for each in mps.supervisors)


@pytest.mark.exhaustive
def test_replicas_follow_their_gpus_daemon_which_outlasts_the_plugin(node, kubelet, start, configure, mps):
    sharing = {"mps": {"resources": [{"name": GPU, "replicas": 4}]}}
    plugin = start(mps.flag, sharing=sharing)
    assert len(kubelet.unhealthy()) == 8
    wait_for(lambda: "gpu-mps-supervisor is not running" in plugin.get("/readyz")[1])

    mps.supervise()
    wait_for_value(kubelet.unhealthy, set())
    assert mps.modes() == [EXCLUSIVE, EXCLUSIVE]
    ids = kubelet.ids()
    answer = kubelet.allocate(ids[:1])
    mounts = {mount.container_path: mount.host_path for mount in answer.mounts}
    assert list(mounts) == [answer.envs["CUDA_MPS_PIPE_DIRECTORY"], "/dev/shm"]
    pipe = mounts["/mps/nvidia.com/gpu/pipe"]
    assert mps.limits(pipe) == ["25.0", "20G"]
    assert os.path.samefile(f"/proc/{pid_of(pipe)}/root/dev/shm", mounts["/dev/shm"])
    assert f"CUDA_VISIBLE_DEVICES={node.gpus[0].uuid}\0" in Path(f"/proc/{pid_of(pipe)}/environ").read_text()
    with pytest.raises(grpc.RpcError, match="failRequestsGreaterThanOne"):
        kubelet.allocate(ids[:2])

    seen, directory = len(kubelet.lists[GPU]), os.stat(pipe).st_ino
    os.kill(pid_of(pipe), signal.SIGKILL)
    wait_for(lambda: len(kubelet.lists[GPU]) == seen + 2)
    down, back = (
        [each.ID for each in listed if each.health != "Healthy"] for listed in kubelet.lists[GPU][seen:]
    )
    assert (down, back) == (ids[:4], [])
    assert (mps.limits(pipe), os.stat(pipe).st_ino) == (["25.0", "20G"], directory)

    pid = pid_of(pipe)
    plugin.stop()
    start(mps.flag, sharing=sharing)
    assert (kubelet.unhealthy(), pid_of(pipe)) == (set(), pid)

    configure()
    wait_for_value(mps.daemons, [])
    assert mps.modes() == [DEFAULT, DEFAULT]


def test_a_supervisor_that_was_killed_is_made_good_by_the_next(node, mps):
    root = MpsRoot(str(mps.root))
    orders = {
        name: Order("test", (gpu.uuid,), thread_percentage=50)
        for name, gpu in zip("ab", node.gpus, strict=True)
    }
    mps.run("nvidia-smi", "-i", "0", "-c", "PROHIBITED")
    for name, order in orders.items():
        root.place(name, order)
    first = mps.supervise()
    wait_for_value(lambda: root.problems(orders), {})
    pid = pid_of(root.pipe_on_host("b"))

    first.process.kill()
    wait_for(lambda: len(root.problems(orders)) == 2)
    root.withdraw("a")
    second = mps.supervise()

    wait_for_value(mps.modes, [PROHIBITED, EXCLUSIVE])
    wait_for_value(lambda: list(root.problems(orders)), ["a"])
    assert (mps.daemons(), pid_of(root.pipe_on_host("b"))) == (["b"], pid)
    assert second.stop() == 0
    assert mps.modes() == [PROHIBITED, DEFAULT]
    assert mps.limits(root.pipe_on_host("b")) == []
    assert json.loads((mps.root / "modes.json").read_text())["gpus"] == {}


@pytest.mark.exhaustive
def test_clients_are_spared_while_the_control_program_is_missing(node, mps):
    root, orders = MpsRoot(str(mps.root)), {"a": Order("test", (node.gpus[0].uuid,))}
    root.place("a", orders["a"])
    mps.supervise()
    wait_for_value(lambda: root.problems(orders), {})
    pid, program = pid_of(root.pipe_on_host("a")), node.driver_root / "usr/bin/nvidia-cuda-mps-control"

    aside = program.rename(program.with_name("aside"))
    wait_for(lambda: root.problems(orders))
    aside.rename(program)

    wait_for_value(lambda: root.problems(orders), {})
    assert pid_of(root.pipe_on_host("a")) == pid


@pytest.mark.exhaustive
def test_a_claim_gets_its_daemon_or_its_interval_until_it_is_unprepared(node, site, mps):
    driver = site.start(mps.flag)
    names = [name_of(gpu) for gpu in node.gpus]
    limits = {
        "defaultActiveThreadPercentage": 30,
        "defaultPinnedDeviceMemoryLimit": "2Gi",
        "defaultPerDevicePinnedMemoryLimit": {"1": "500Mi"},
    }
    claim = site.api.allocate(*names, config=[opaque(sharing={"strategy": "MPS", "mpsConfig": limits})])
    assert "gpu-mps-supervisor is not running" in site.refusal(claim)
    assert site.leftovers() == list(mps.root.glob("orders/*")) == []

    mps.supervise()
    assert site.refusal(claim) == ""
    edits = site.spec(claim)["devices"][1]["containerEdits"]
    mounts = {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}
    assert (edits["env"], set(mounts)) == (
        ["CUDA_MPS_PIPE_DIRECTORY=/tmp/nvidia-mps"],
        {"/tmp/nvidia-mps", "/dev/shm"},
    )
    assert mps.limits(mounts["/tmp/nvidia-mps"], 2) == ["30.0", "2G", "500M"]
    assert mps.modes() == [EXCLUSIVE, EXCLUSIVE]

    os.kill(pid_of(mounts["/tmp/nvidia-mps"]), signal.SIGKILL)
    wait_for(lambda: site.api.events_of("MPSRecovered"))
    assert "has ended with signal 9" in site.api.events_of("MPSDown")[-1]["message"]

    spec, pid = site.spec(claim), pid_of(mounts["/tmp/nvidia-mps"])
    driver.process.kill()
    driver.process.wait()
    site.spec_path(claim).unlink()
    site.start(mps.flag)
    site.api.down = True
    assert site.refusal(claim) == ""
    assert (site.spec(claim), pid_of(mounts["/tmp/nvidia-mps"])) == (spec, pid)
    site.api.down = False
    assert site.unprepare(claim) == [""]
    assert (mps.modes(), mps.daemons()) == ([DEFAULT, DEFAULT], [])

    long = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
    claim = site.api.allocate(names[1], config=[opaque(sharing=long)])
    assert site.refusal(claim) == ""
    assert [gpu.time_slice for gpu in node.gpus] == [0, 3]
    assert site.unprepare(claim) == [""]
    assert [gpu.time_slice for gpu in node.gpus] == [0, 0]
