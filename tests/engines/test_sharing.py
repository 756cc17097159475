"""One server, shared by Docker and an ordinary user's Podman, as docs/guides/sharing.md sets it up.

For a long run: GPU_RUNTIME_TEST_STARTS=1000 pytest -s tests/engines/test_sharing.py -k killed
"""

import json
import os
import random
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from gpu_runtime.node.holds import ROOTS_DIR, USERS_DIR
from gpu_runtime.simulator import build_node
from tests.harness import PATIENCE_SECONDS, REPOSITORY
from tests.harness.archives import CUDA_IMAGE
from tests.harness.engine_requests import LAUNCHER
from tests.harness.engines import Docker, RootlessPodman
from tests.harness.guides import read_block
from tests.harness.inspection import listed_uuids
from tests.harness.machines import CONFIG, CTL, Daemon, Machine
from tests.harness.prerequisites import lacking
from tests.harness.runtimes import find_program
from tests.harness.waiting import wait_for

STARTS = int(os.environ.get("GPU_RUNTIME_TEST_STARTS", "12"))
AT_ONCE = 12
STRANGER = 4242
COMPOSE = REPOSITORY / ".tools/engines/compose/usr/bin/docker-compose"
UUID = r"GPU-[0-9a-f-]{36}"

# A runtime that is ours, but has its `create` killed KILL_AFTER seconds in, whether that is still us or runc by then.
# With KILL_IN=runc that counts from the grant, so that the later steps are reached on a busy machine too.
# After a failure conmon waits for a word on stderr, and without one Podman takes four minutes to give up.
DOOMED = "/usr/local/bin/doomed"
DOOMED_SCRIPT = f"""#!/bin/sh
for word; do
    [ "$last" != --bundle ] || spec=$word/config.json
    last=$word
done
[ -z "$spec" ] || (
    while grep -q KILL_IN=runc "$spec" && ! grep -q gpuRuntimeGrant "$spec" && kill -0 $$; do sleep 0.02; done
    sleep "$(sed -n 's/.*"KILL_AFTER=\\([0-9.]*\\)".*/\\1/p' "$spec")" && kill -KILL $$ && echo killed >&3
) </dev/null 3>&2 >/dev/null 2>&1 &
exec {LAUNCHER} "$@"
"""
# The kernel is the judge, not our store: the first process locks a file for each of its GPUs until it is dead.
LOCK_ITS_GPUS = """
fd=3; IFS=,
for gpu in $NVIDIA_VISIBLE_DEVICES; do
    eval "exec $fd</locks/$gpu"; /flock --nonblock $fd || { echo "shares $gpu"; exit; }; fd=$((fd + 1))
done
echo "has $NVIDIA_VISIBLE_DEVICES"; read -r _
"""


class Server(NamedTuple):
    machine: Machine
    docker: Docker
    podman: RootlessPodman

    def launch(self, engine, name, devices, *options, command="nvidia-smi -L; echo; read -r _"):
        """Starts a container without waiting for it. It ends when the client's stdin is closed."""
        asking = ["--gpus", f"device={devices}"] if engine is self.docker else []
        asking = asking or [f"--env=NVIDIA_VISIBLE_DEVICES={devices}"]
        common = ("run", "--rm", "--interactive", "--network=none", f"--name={name}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return engine.popen(*common, *asking, *options, CUDA_IMAGE, "sh", "-c", command, text=True, **pipes)

    def use_node(self, node):
        """Swaps the hardware, and sets the new node up for rootless users."""
        self.machine.use_node(node)
        self.machine.write(
            "/etc/fstab", read_block("sharing.md", "fstab").replace(" /run", f" {node.root}/run")
        )
        self.machine.output("mount", "-a")
        self.machine.copy_device_nodes()

    def all_are_free(self):
        env = "--env=NVIDIA_VISIBLE_DEVICES=any:8"
        return self.machine.run(CTL, "explain", env).returncode == 0


@pytest.fixture(scope="module")
def _server(in_sandbox, session_dir, archive):
    directory = session_dir / "shared-server"
    (directory / "machine").mkdir(parents=True)
    node = build_node(directory / "node", "dgx-a100")
    machine = Machine(directory / "machine", "v2")
    try:
        machine.use_node(node)
        machine.write(DOOMED, DOOMED_SCRIPT)
        machine.path(DOOMED).chmod(0o755)
        podman, docker = RootlessPodman(machine, "4.3"), Docker(machine, "26")
        settings = json.loads(machine.path(docker.config).read_text())
        machine.write(docker.config, json.dumps(settings | {"runtimes": {"doomed": {"path": DOOMED}}}))
        for engine in (docker, podman):
            engine.install("--set-as-default")
            engine.start()
            engine.load(archive)
        server = Server(machine, docker, podman)
        server.use_node(node)
        yield server
    finally:
        machine.close()


@pytest.fixture
def server(_server):
    settings = _server.machine.path(CONFIG).read_text()
    yield _server
    _server.machine.write(CONFIG, settings)
    for engine in (_server.docker, _server.podman):
        if containers := engine.output("ps", "--all", "--quiet").split():
            engine.call("kill", *containers)
            engine.call("rm", "--force", *containers)
        engine.remove_containers()
    wait_for(_server.all_are_free, interval=0.2)


def first_words(client):
    """What a container of `launch` prints up to its empty line, or all that its engine says in refusing it."""
    return "".join(iter(lambda: client.stdout.readline().strip(), ""))


def test_twelve_at_once_get_eight_gpus_and_four_refusals_and_a_kill_frees_one(server):
    engines = {f"job{number}": (server.docker, server.podman)[number % 2] for number in range(12)}
    clients = {name: server.launch(engine, name, "any") for name, engine in engines.items()}
    said = {name: first_words(client) for name, client in clients.items()}

    gpus = {name: found[0] for name, words in said.items() if (found := re.findall(f"UUID: ({UUID})", words))}
    assert len(gpus) == len(set(gpus.values())) == 8, said
    for name in said.keys() - gpus.keys():
        assert "asks for 1 free GPU, but 8 match, and none of them is free" in said[name]
        for holder in gpus:
            user = "root" if engines[holder] is server.docker else "nobody"
            assert f"is held by container '{holder}' of {user} since" in said[name]

    victim = next(iter(gpus))
    engines[victim].output("kill", victim)
    clients[victim].wait(PATIENCE_SECONDS)
    other = server.podman if engines[victim] is server.docker else server.docker
    assert listed_uuids(other.run("--env=NVIDIA_VISIBLE_DEVICES=any")) == {gpus[victim]}


def test_the_choice_goes_by_links_by_size_and_by_profile(server, session_dir):
    def given(engine, devices, match=""):
        variables = (f"--env=NVIDIA_VISIBLE_DEVICES={devices}", f"--env=GPU_RUNTIME_MATCH={match}")
        return listed_uuids(engine.run(*variables))

    docker, podman, dgx = server.docker, server.podman, server.machine.node
    given(docker, "1,3,4,7")
    # Of the free pairs, only this one has four NVLinks.
    assert given(podman, "any:2") == {dgx.gpus[5].uuid, dgx.gpus[6].uuid}

    mixed, split = (build_node(session_dir / f"shared-{name}", name) for name in ("mixed", "h100-mig"))
    try:
        server.use_node(mixed)
        assert given(podman, "any") | given(docker, "any") == {mixed.gpus[0].uuid, mixed.gpus[2].uuid}
        assert given(podman, "any", "memory>=40GiB") == {mixed.gpus[1].uuid}

        server.use_node(split)
        gpu = split.gpus[1]
        instances = [given(engine, "any", "profile=1g.10gb") - {gpu.uuid} for engine in (docker, podman)]
        assert sorted(map(list, instances)) == sorted([mig.uuid] for mig in gpu.mig_devices[2:])
    finally:
        server.use_node(dgx)


def test_every_user_sees_who_has_which_gpu_until_names_are_hidden(server):
    machine, docker, podman = server
    engines = {"by-docker": docker, "by-podman": podman}
    clients = [server.launch(engine, name, "any") for name, engine in engines.items()]
    assert all(re.search(UUID, first_words(client)) for client in clients)

    def seen_by(uid):
        report = json.loads(machine.output(CTL, "ps", "--json", uid=uid))
        containers = sorted((row["container"] for row in report["holders"]), key=lambda one: one["engine"])
        free = sum(device["state"] == "free" for device in report["devices"] or ())
        return [
            (one["name"], one["image"], one["owner"] and one["owner"]["name"]) for one in containers
        ], free

    dockers, podmans, hidden = (
        ("by-docker", CUDA_IMAGE, None),
        ("by-podman", CUDA_IMAGE, "nobody"),
        (None,) * 3,
    )
    record = machine.node.root / "run/gpu-runtime-node/record.json"
    service = Daemon(machine, [CTL, "serve"], ready=["test", "-e", record])
    try:
        assert seen_by(STRANGER) == ([dockers, podmans], 6)

        machine.write(CONFIG, machine.path(CONFIG).read_text() + "sharing: {hide-names: true}\n")
        wait_for(lambda: seen_by(STRANGER) == ([hidden, hidden], 6))
        assert seen_by(podman.uid) == ([hidden, podmans], 6)
        assert seen_by(None) == ([dockers, podmans], 6)
        assert "by-" not in first_words(server.launch(docker, "late", "any:8"))
        refusal = first_words(server.launch(podman, "late", "any:8"))
        assert "'by-podman' of nobody" in refusal and "by-docker" not in refusal

        docker.output("kill", "by-docker")
        assert seen_by(None) == ([podmans], 7)
    finally:
        service.stop()


def test_compose_with_three_replicas_gets_three_gpus(server):
    if not COMPOSE.exists():
        lacking("Compose is missing: run scripts/fetch-engines")
    text = read_block("sharing.md", "yaml").replace("ubuntu:24.04", f"{CUDA_IMAGE}\n    network_mode: none")
    server.machine.write("/run/lab/compose.yaml", text)

    server.machine.output(COMPOSE, "--project-directory", "/run/lab", "up", "--detach")

    names = [f"lab-train-{number}" for number in (1, 2, 3)]
    seen = [re.findall(UUID, server.docker.output("exec", name, "nvidia-smi", "-L")) for name in names]
    assert len({gpu for (gpu,) in seen}) == 3
    log = map(json.loads, server.machine.path("/var/log/gpu-runtime.log").read_text().splitlines())
    grants = {record["name"]: record["gpus"][0]["uuid"] for record in log if record["event"] == "grant"}
    assert [[grants[name]] for name in names] == seen


def test_counts_spread_out_past_a_lost_gpu_also_under_plain_runc(server):
    machine = server.machine
    machine.write(CONFIG, machine.path(CONFIG).read_text() + "sharing: {indices-as-counts: true}\n")
    machine.node.set_fault(0, "lost")
    try:
        machine.run(CTL, "list")  # the cache knows nothing of a fault until somebody asks NVML
        first = listed_uuids(server.docker.run("--gpus", "1"))
        second = listed_uuids(server.docker.run("--gpus", "2", "--runtime=runc"))
    finally:
        machine.node.set_fault(0, None)
        machine.ctl("undrain", "0")
    assert (len(first), len(second), len(first | second | {machine.node.gpus[0].uuid})) == (1, 2, 4)


def test_a_restart_keeps_its_gpu_and_a_crashed_engine_leaves_no_hold(server):
    docker = server.docker
    first, second = (docker.run_detached("--gpus", "device=any") for _ in range(2))
    before = listed_uuids(second)
    docker.output("kill", first.name)
    assert listed_uuids(docker.restart(second)) == before

    server.machine.output("sh", "-c", 'kill -KILL "$(cat /run/docker.pid)"')
    assert not server.all_are_free(), "its container outlives it"
    docker.start()
    wait_for(server.all_are_free, interval=0.2)


@pytest.mark.parametrize("with_service", [False, True], ids=["alone", "service"])
def test_starts_that_are_killed_never_share_a_gpu_and_leave_no_hold(server, with_service):
    machine, node = server.machine, server.machine.node
    for gpu in node.gpus:
        machine.write(f"/run/locks/{gpu.uuid}", "")
    flock = find_program("flock") or lacking("flock is not installed")

    def start(number):
        chance, name = random.Random(f"{with_service}{number}"), f"soak{number}"
        engine = chance.choice([server.docker, server.podman])
        options = ["--volume=/run/locks:/locks:ro", f"--volume={flock}:/flock:ro"]
        if doomed_in := chance.choice(["", "", "create", "runc"]):
            options += ["--runtime", "doomed" if engine is server.docker else DOOMED]
            options += [f"--env=KILL_IN={doomed_in}", f"--env=KILL_AFTER={0.02 * 100 ** chance.random():.3f}"]
        devices = f"any:{chance.choice([1, 1, 2, 3])}"
        client = server.launch(engine, name, devices, *options, command=LOCK_ITS_GPUS)
        said = client.stdout.readline()
        if said.startswith("has") and chance.random() < 0.5:
            engine.call("kill", name)
            said = "killed"
        said += client.communicate(timeout=PATIENCE_SECONDS)[0]
        if said.startswith(("has", "killed")):
            return "killed while running" if said.startswith("killed") else "exited"
        if " free: " in said:
            return "refused"
        assert doomed_in and "shares" not in said and "gpu-runtime: " not in said, said
        return f"killed in {doomed_in}"

    record = node.root / "run/gpu-runtime-node/record.json"
    service = with_service and Daemon(machine, [CTL, "serve"], ready=["test", "-e", record])
    try:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            outcomes = Counter(pool.map(start, range(STARTS)))
    finally:
        if service:
            service.stop()
    print(f"{STARTS} starts: {dict(outcomes)}")
    assert outcomes["exited"] or outcomes["killed while running"]

    wait_for(server.all_are_free, lambda: machine.output("ps", "-ef"), interval=0.2)
    last = server.docker.run("--gpus", "device=any:8")
    assert len(listed_uuids(last)) == 8
    left = [path for part in (ROOTS_DIR, USERS_DIR) for path in machine.path(f"{node.root}{part}").iterdir()]
    assert all(f" {last.name} " in path.read_text() for path in left)
