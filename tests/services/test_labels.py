"""The services keep their Node's labels true, and write only when those change."""

import subprocess

import pytest

from tests.harness.waiting import wait_for
from tests.services.dra import NODE
from tests.services.kubelet import COMMAND

pytestmark = [pytest.mark.node("h100-mig"), pytest.mark.private]


def label(site, name):
    return site.api.labels().get(f"nvidia.com/{name}")


def test_the_plugins_labels_follow_mig_the_driver_and_the_file(node, site, start, configure, workdir):
    site.api.patch_node(labels={"nvidia.com/gpu.present": "true"})
    nfd = workdir / "features.d/gpu"
    flags = ["--node-name", NODE, "--kubeconfig", str(site.root / "kubeconfig"), "--labels-file", str(nfd)]
    plugin = start(*flags, "--mig-strategy", "mixed", env={"no_proxy": "*"})
    wait_for(lambda: label(site, "mig-3g.40gb.count") == "2")
    assert label(site, "mig-3g.40gb.slices.gi") == "3"
    assert "nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3" in nfd.read_text().splitlines()
    assert site.api.node_requests.count("patch") == 1

    node.set_mig(3, None)
    wait_for(lambda: (label(site, "mig-3g.40gb.count"), label(site, "mig-1g.20gb.gfx.count")) == ("1", None))
    configure(sharing={"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 2}]}})
    wait_for(lambda: label(site, "gpu.product") == "NVIDIA-H100-80GB-HBM3-SHARED")

    node.load_driver(None)
    wait_for(lambda: label(site, "cuda.driver-version.full") is None)
    assert label(site, "gpu.count") == "4"
    node.install_driver("560.35.03")
    node.load_driver("560.35.03")
    wait_for(lambda: label(site, "cuda.driver-version.full") == "560.35.03")

    plugin.stop()
    assert label(site, "gpu.count") == "4"
    subprocess.run([*COMMAND, *flags, "--remove-labels"], env={"no_proxy": "*"}, check=True)
    assert (site.api.labels(), nfd.exists()) == ({"nvidia.com/gpu.present": "true"}, False)


@pytest.mark.exhaustive
def test_the_driver_labels_its_node_until_a_plugin_runs_beside_it(site, start):
    site.plugin_dir.symlink_to(site.root.parent / "plugins")
    driver = site.start("--exclude", "0")
    wait_for(lambda: (label(site, "gpu.count"), label(site, "mig-3g.40gb.count")) == ("3", "2"))

    flags = ["--node-name", NODE, "--kubeconfig", site.root / "kubeconfig"]
    start(*flags, env={"no_proxy": "*"}, devices={"include": [0]})
    wait_for(lambda: driver.said("labels are left to gpu-device-plugin"))
    wait_for(lambda: (label(site, "gpu.count"), label(site, "mig-3g.40gb.count")) == ("1", None))
