"""When the installer's pod has its host installed. The host and the API server are stand-ins."""

from unittest.mock import Mock

from gpu_runtime.node_installer import agent
from gpu_runtime.node_installer.config import Config


def test_it_installs_again_only_when_a_program_has_gone(tmp_path, monkeypatch):
    launcher, cluster, requests_at_each_look = tmp_path / "gpu-runtime", Mock(), []
    cluster.node.return_value = {"metadata": {}}

    def on_host(*_):
        launcher.touch()
        return {"changed": False, "programs": ["/gpu-runtime"]}

    class Stop:
        def is_set(self):
            return len(requests_at_each_look) == 4

        def wait(self, _seconds):
            requests_at_each_look.append(cluster.node.call_count)
            if len(requests_at_each_look) == 2:
                launcher.unlink()
            return self.is_set()

    monkeypatch.setattr(agent.enter, "HOST_ROOT", str(tmp_path))
    monkeypatch.setattr(agent.Agent, "_on_host", on_host)

    agent.Agent(Config("node", "namespace"), cluster).keep_installed(Stop())

    assert (requests_at_each_look, launcher.exists()) == ([1, 1, 2, 2], True)
