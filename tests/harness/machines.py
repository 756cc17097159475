"""A host of its own for engines: a sandbox inside the sandbox, which stays up while tests enter it.

Every program on it uses its default paths, such as /etc/docker/daemon.json, /etc/cdi and
/run/containerd/containerd.sock, so a test types what an operator would. Several machines run at once,
each with the cgroup version that it was asked for.
"""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.harness import PATIENCE_SECONDS, REPOSITORY, cgroups, kernel, sandbox
from tests.harness.caller import expose_tools
from tests.harness.launchers import CTL
from tests.harness.runtimes import SYSTEM_PATH, find_program
from tests.harness.waiting import wait_for

CONFIG = "/etc/gpu-runtime/config.yaml"
CDI_SPEC = "/etc/cdi/nvidia.yaml"

# The developer's own engines may keep things here. And an engine's layers cannot be on an overlay.
_EMPTIED = (
    *("/etc/cdi", "/etc/containerd", "/etc/containers", "/etc/docker", "/etc/gpu-runtime"),
    *("/var/lib/containerd", "/var/lib/containers", "/var/lib/docker"),
)


class Machine:
    """A running machine. `run` and `popen` enter it, and `path` reaches its files from outside."""

    def __init__(self, directory, cgroup):
        self.directory, self.cgroup = directory, cgroup
        self.node = None
        self.environment = {"PATH": SYSTEM_PATH, "HOME": str(directory)}
        self._has_cdi_spec = False
        self._entered = []
        # dockerd writes host-wide sysctls.
        boot = [sys.executable, "-m", sandbox.__name__, "--cgroup", cgroup, "--mask-sysctls", "--"]
        self._sandbox = subprocess.Popen(
            [*boot, sys.executable, "-m", __name__, directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=REPOSITORY,
            text=True,
        )
        assert self._sandbox.stdout.readline(), "the machine did not start"
        self.pid = _last_descendant(self._sandbox.pid)
        mounted = self.path(cgroups.ROOT)
        self._cgroups = [mounted / "init"] if cgroup == "v2" else list(mounted.iterdir())

    def close(self):
        """End everything that runs on the machine."""
        # An nsenter is in the machine's cgroups, but does not end with its pid namespace.
        for process in self._entered:
            process.kill()
            process.wait()
        self._sandbox.communicate(timeout=PATIENCE_SECONDS)

    def path(self, path):
        """Where the test finds a file of the machine's. The path must hold no absolute link."""
        return Path(f"/proc/{self.pid}/root{path}")

    def write(self, path, text):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)

    def log(self, program):
        """The end of a Daemon's log."""
        log = self.directory / f"{program}.log"
        return log.read_text()[-4000:] if log.exists() else ""

    def popen(self, *command, uid=None, env=None, **options):
        process = subprocess.Popen(
            self._entering(command, uid),
            env=self.environment | (env or {}),
            preexec_fn=self._join_cgroups,  # noqa: PLW1509 (the tests have no threads)
            **options,
        )
        self._entered.append(process)
        return process

    def run(self, *command, uid=None, env=None, input=""):
        """Like subprocess.run, with text output captured and a deadline."""
        return subprocess.run(
            self._entering(command, uid),
            env=self.environment | (env or {}),
            preexec_fn=self._join_cgroups,
            input=input,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )

    def output(self, *command, **options):
        """The stdout of a command that has to succeed."""
        result = self.run(*command, **options)
        assert result.returncode == 0, f"{' '.join(map(str, command))}:\n{result.stdout}{result.stderr}"
        return result.stdout

    def ctl(self, *arguments):
        return self.output(CTL, *arguments)

    def use_node(self, node):
        """Make `node` this machine's hardware and driver, as if it had rebooted with them."""
        if self.node is not None and self.node.root == node.root:
            return
        self.node = node
        settings = yaml.safe_load(node.config.read_text())
        del settings["state-dir"], settings["log-file"]  # the defaults differ for root and for a user
        self.write(CONFIG, yaml.safe_dump(settings))
        self._has_cdi_spec = False
        self.path(CDI_SPEC).unlink(missing_ok=True)

    def need_cdi_spec(self):
        """Generate the node's CDI spec, unless that has been done since `use_node`."""
        if not self._has_cdi_spec:
            self.ctl("cdi", "generate", "--output", CDI_SPEC)
            self._has_cdi_spec = True

    def copy_device_nodes(self):
        """In a user namespace, a CDI device is bound from the host's /dev, whatever its hostPath says."""
        self.output("cp", "--archive", "--remove-destination", self.node.driver_root / "dev", "/")

    def _entering(self, command, uid):
        namespaces = ("--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup")
        user = () if uid is None else (f"--setuid={uid}", f"--setgid={uid}")
        words = (find_program("nsenter"), f"--target={self.pid}", *namespaces, *user, "--", *command)
        return [str(word) for word in words]

    def _join_cgroups(self):
        # nsenter alone would stay in the test's cgroups, which the machine's cgroup namespace cannot name.
        for cgroup in self._cgroups:
            cgroups.join(cgroup)


def _last_descendant(pid):
    while children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        pid = children[0]
    return pid


class Daemon:
    """A service on a machine. It is up once the command `ready` succeeds."""

    def __init__(self, machine, command, ready):
        self.machine = machine
        self.log = machine.directory / f"{Path(command[0]).name}.log"
        self._pid_file = self.log.with_suffix(".pid")
        # nsenter passes no signal on, so `stop` needs the pid that the daemon has on the machine.
        recording_pid = ("sh", "-c", 'echo $$ >"$0" && exec "$@"', self._pid_file)
        with self.log.open("a") as log:
            self._process = machine.popen(
                *recording_pid, *command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def failure():
            return f"{command[0]} did not start:\n{self.log.read_text()[-4000:]}"

        def is_up():
            if machine.run(*ready).returncode == 0:
                return True
            assert self._process.poll() is None, failure()
            return False

        wait_for(is_up, failure, interval=0.1)

    def wait_until_ended(self):
        self._process.wait(PATIENCE_SECONDS)

    def stop(self):
        if self._process.poll() is None:
            self.machine.output("sh", "-c", 'kill "$(cat "$0")"', self._pid_file)
            self._process.wait(PATIENCE_SECONDS)


def _boot(directory):
    for path in _EMPTIED:
        backing = directory / path.strip("/").replace("/", "-")
        backing.mkdir()
        os.makedirs(path, exist_ok=True)
        kernel.bind(backing, path)
    kernel.mount_overlay("/usr/local", directory / "usr-local", "/usr/local")
    # A user namespace may mount procfs only where one is fully visible, and the masks hide part of /proc.
    os.mkdir("/run/whole-proc")
    kernel.mount("proc", "/run/whole-proc")
    expose_tools()
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _boot(Path(sys.argv[1]))
