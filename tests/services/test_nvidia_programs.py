"""The programs that NVIDIA's chart starts, with the variables that it gives them."""

import json
import os
import subprocess

import pytest

from tests.harness.waiting import wait_for
from tests.services.dra import NODE
from tests.services.kubelet import COMMAND, GPU, Plugin


def called(name):
    return f"import sys; sys.argv[0] = {name!r}\n{COMMAND[-1]}"


@pytest.mark.exhaustive
def test_the_label_reaches_feature_discovery_through_the_config_manager(node, site, workdir):
    configs, link, output = workdir / "available", workdir / "config.yaml", workdir / "features.d/gfd"
    configs.mkdir()
    own = {"flags": {"useNodeFeatureAPI": False, "gfd": {"outputFile": str(output)}}}
    sharing = {"sharing": {"timeSlicing": {"resources": [{"name": GPU, "replicas": 2}]}}}
    (configs / "default").write_text(json.dumps(own))
    (configs / "sliced").write_text(json.dumps(own | sharing))
    manager = {
        **{"NODE_NAME": NODE, "KUBECONFIG": str(site.root / "kubeconfig"), "no_proxy": "*"},
        **{"CONFIG_FILE_SRCDIR": str(configs), "CONFIG_FILE_DST": str(link), "DEFAULT_CONFIG": ""},
        **{"FALLBACK_STRATEGIES": "named,single", "SEND_SIGNAL": "false", "SIGNAL": ""},
    }
    once = [*COMMAND[:-1], called("config-manager")]
    subprocess.run(once, env=os.environ | manager | {"ONESHOT": "true"}, check=True, timeout=60)
    discovery = {"CONFIG_FILE": str(link), "GPU_RUNTIME_CONFIG": str(site.root / "dra.yaml")}
    site.drivers += [
        Plugin([], manager, workdir / "manager.log", called("config-manager")),
        Plugin([], discovery, workdir / "discovery.log", called("gpu-feature-discovery")),
    ]
    wait_for(lambda: output.exists() and f"{GPU}.replicas=1\n" in output.read_text())
    assert "nvidia.com/gfd.timestamp=" in output.read_text()

    site.api.patch_node(labels={"nvidia.com/device-plugin.config": "sliced"})
    wait_for(lambda: f"{GPU}.replicas=2\n" in output.read_text())
    assert ([program.stop() for program in site.drivers], output.exists()) == ([0, 0], False)
