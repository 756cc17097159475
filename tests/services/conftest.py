"""The Kubernetes services as processes, beside a stand-in kubelet and API server. They need the sandbox."""

import json

import pytest
import yaml

from tests.harness.waiting import wait_for
from tests.services.dra import Site
from tests.services.kubelet import Kubelet, Plugin


@pytest.fixture
def kubelet(workdir, in_sandbox):
    (workdir / "plugins").mkdir()
    kubelet = Kubelet(workdir / "plugins")
    kubelet.start()
    yield kubelet
    kubelet.stop()


@pytest.fixture
def site(node, workdir, in_sandbox):
    (workdir / "k").mkdir()
    site = Site(node, workdir / "k")
    yield site
    site.close()


@pytest.fixture
def configure(workdir):
    """Writes the plugin's configuration file."""
    return lambda **document: (workdir / "plugin.yaml").write_text(json.dumps({"version": "v1", **document}))


@pytest.fixture
def start(node, kubelet, workdir, configure):
    """`start(*flags, env=, settings=, wait=, **file)` gives a Plugin, once it has listed a resource."""
    started = []

    def start(*flags, env=None, settings=None, wait=True, **document):
        own = {
            "state-dir": str(workdir / "state"),
            "cdi-spec-dirs": [str(workdir / "etc"), str(workdir / "cdi")],
        }
        config = workdir / "runtime.yaml"
        config.write_text(yaml.safe_dump(yaml.safe_load(node.config.read_text()) | own | (settings or {})))
        configure(**document)
        kubelet.lists = {}
        arguments = [
            *("--plugin-dir", kubelet.directory, "--config-file", workdir / "plugin.yaml"),
            *("--listen", "127.0.0.1:0", "--health-poll-interval", "0.05", *flags),
        ]
        log = workdir / f"plugin-{len(started)}.log"
        started.append(Plugin(arguments, {"GPU_RUNTIME_CONFIG": str(config), **(env or {})}, log))
        if wait:
            wait_for(lambda: bool(kubelet.capacity()) or started[-1].process.poll())
        return started[-1]

    yield start
    for plugin in started:
        plugin.stop()
        print(plugin.log.read_text())
    assert not any(plugin.said("Traceback") or plugin.said("internal error") for plugin in started)
