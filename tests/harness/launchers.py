"""The product, installed for one simulated node the way that an operator would install it."""

import json
import sysconfig
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.harness.caller import Caller

CTL = Path(sysconfig.get_path("scripts"), "gpu-runtime-ctl")


class Launcher(NamedTuple):
    """An installation with its own configuration, state directory and log."""

    directory: Path

    @property
    def path(self):
        return self.directory / "bin/gpu-runtime"

    @property
    def hook(self):
        return self.directory / "bin/gpu-runtime-hook"

    @property
    def config(self):
        return self.directory / "config.yaml"

    @property
    def state_dir(self):
        return self.directory / "state"

    @property
    def log_file(self):
        return self.directory / "gpu-runtime.log"

    def run(self, *arguments, **options):
        return Caller().run(self.path, *arguments, **options)

    def ctl(self, *arguments):
        caller = Caller()
        return caller.run(
            CTL, *arguments, env=caller.environment() | {"GPU_RUNTIME_CONFIG": str(self.config)}
        )

    def configure(self, settings):
        """Change keys of the configuration, without installing again."""
        self.config.write_text(yaml.safe_dump(yaml.safe_load(self.config.read_text()) | settings))

    def records(self, container=None):
        """The log's records, or those about one container id."""
        # A read can see the first part of a line that another start is appending.
        lines = self.log_file.read_text().split("\n")[:-1] if self.log_file.exists() else []
        return [record for record in map(json.loads, lines) if container in (None, record.get("container"))]


def install_launcher(directory, node, runtime_path, settings=None):
    launcher = Launcher(directory)
    directory.mkdir(parents=True, exist_ok=True)
    launcher.config.write_text(node.config.read_text())
    own = {
        "runtimes": [str(runtime_path)],
        "state-dir": str(launcher.state_dir),
        "log-file": str(launcher.log_file),
    }
    launcher.configure(own | (settings or {}))
    result = launcher.ctl("install", "--bin-dir", launcher.path.parent)
    assert result.returncode == 0, result.stdout + result.stderr
    return launcher
