import json

import pytest

from tests.harness.caller import Caller
from tests.harness.launchers import CTL


class Ctl:
    """The installed `gpu-runtime-ctl`, run as a user would run it."""

    def __init__(self, directory):
        self.directory = directory
        self.config = directory / "in-force.yaml"
        self.config.write_text(f"state-dir: {directory / 'state'}\n")

    def run(self, *arguments, **variables):
        env = Caller().environment() | {"GPU_RUNTIME_CONFIG": str(self.config)} | variables
        return Caller().run(CTL, *arguments, env=env, cwd=self.directory)

    def output(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"))

    def refusal(self, *arguments):
        result = self.run(*arguments)
        assert (result.returncode, result.stdout) == (1, "")
        [line] = result.stderr.splitlines()
        assert line.startswith("gpu-runtime-ctl: ") and "internal error" not in line
        return line


@pytest.fixture
def ctl(tmp_path):
    return Ctl(tmp_path)
