"""A driver that only a linker cache in an unusual place leads to, as on Talos."""

import os
import shutil

import pytest
import yaml

from tests.harness.caller import Caller
from tests.harness.compiler import compile_library
from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.inspection import assert_driver_works
from tests.harness.launchers import CTL
from tests.harness.runtimes import find_program
from tests.harness.specs import asking_for
from tests.harness.ways_in import take_nvidias_names

pytestmark = [pytest.mark.private, pytest.mark.node("rtx3050")]
LIBRARIES, CACHE = "/usr/local/glibc/usr/lib", "/usr/local/glibc/etc/ld.so.cache"
TOML = f"""
[nvidia-container-cli]
ldcache = "{CACHE}"
load-kmods = false
user = "0:0"
"""


@pytest.fixture(params=["lists the driver", "is older than the driver"])
def talos(request, node, in_sandbox):
    root = node.driver_root

    def make_cache():
        os.makedirs(os.path.dirname(f"{root}{CACHE}"))
        result = Caller().run(find_program("ldconfig"), "-X", "-r", root, "-C", CACHE, LIBRARIES)
        assert result.returncode == 0, result.stderr

    compile_library(root / LIBRARIES[1:] / "libother.so.1", "libother.so.1")
    if request.param == "is older than the driver":
        make_cache()
    shutil.copytree(f"{root}{LIBRARY_DIRECTORY}", f"{root}{LIBRARIES}", symlinks=True, dirs_exist_ok=True)
    shutil.rmtree(f"{root}{LIBRARY_DIRECTORY}")
    if request.param == "lists the driver":
        make_cache()


def test_config_toml_leads_to_the_driver_also_once_converted(talos, node, launcher, run_container, workdir):
    assert launcher.ctl("list").returncode != 0
    toml = workdir / "config.toml"
    toml.write_text(TOML)

    converted = yaml.safe_load(Caller().run(CTL, "config", "--convert", toml).stdout)
    launcher.configure({"driver-ldcache": converted["driver-ldcache"]})

    assert_driver_works(run_container(env=asking_for("0")), node)


def test_so_does_the_flag_of_nvidia_container_cli(talos, node, launcher):
    cli = take_nvidias_names(launcher) / "nvidia-container-cli"

    result = Caller().run(cli, f"--ldcache={CACHE}", "list", "--libraries")

    assert f"{LIBRARIES}/libcuda.so.{node.driver_version}" in result.stdout, result.stderr
