"""Which specs carry Docker's --gpus, and what that vouches for."""

import pytest

from gpu_runtime.config.settings import Settings
from gpu_runtime.oci.spec import read_request_input
from gpu_runtime.request.read import read_requested

HOOK = {
    "path": "/usr/bin/nvidia-container-runtime-hook",
    "args": ["nvidia-container-runtime-hook", "prestart"],
}
DOCKERS = f"/var/lib/docker/containers/{'a' * 64}/hostname"
PODMANS = f"/run/containers/storage/overlay-containers/{'a' * 64}/userdata/hostname"
SETTINGS = Settings(
    accept_env_when_unprivileged=False, accept_engine_requests=True, swarm_variables=("SWARM",)
)


@pytest.mark.parametrize(
    ("hooks", "hostname", "env", "ids"),
    [
        ([HOOK], DOCKERS, [], ["1"]),
        ([HOOK], DOCKERS, ["SWARM=all"], ["1"]),
        ([], DOCKERS, [], None),
        ([HOOK], PODMANS, [], None),
    ],
    ids=["gpus", "an-images-swarm-variable", "no-flag", "a-hook-for-every-container"],
)
def test_only_dockers_own_hook_vouches_for_a_request(hooks, hostname, env, ids):
    spec = {
        "process": {"env": ["NVIDIA_VISIBLE_DEVICES=all", *env, "NVIDIA_VISIBLE_DEVICES=1"]},
        "mounts": [{"destination": "/etc/hostname", "source": hostname}],
        "hooks": {"prestart": hooks},
    }
    request = read_requested(read_request_input(spec), SETTINGS, []).request
    assert (request and [device_id.text for device_id in request.ids]) == ids
