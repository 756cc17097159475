"""What `gpu-runtime-ctl` imports before it runs any command."""

import subprocess
import sys

# Any other library belongs inside the function of the command that needs it.
LIGHT_LIBRARIES = {"tomlkit", "voluptuous", "yaml"}
LOAD_EVERY_COMMAND = """
import sys, typer
before = set(sys.modules)
from gpu_runtime.cli.ctl import make_app
make_app()
print(*(name for name in set(sys.modules) - before if getattr(sys.modules[name], "__file__", None)))
"""


def test_no_command_imports_a_heavy_library_by_its_mere_presence():
    modules = subprocess.check_output([sys.executable, "-c", LOAD_EVERY_COMMAND], text=True).split()
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    assert packages - {"gpu_runtime", "typer"} == LIGHT_LIBRARIES
