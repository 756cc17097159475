"""The half of `gpu-node-installer` that runs on the host. Both halves are of one image, so their JSON is private."""

from __future__ import annotations

import json
import signal
import sys
from typing import Any

from gpu_runtime.base.failure import as_refusal
from gpu_runtime.cli.ctl.install import prepare_for_starts
from gpu_runtime.kubernetes.common import command
from gpu_runtime.node_installer.config import Config


def _do(request: dict[str, Any]) -> dict[str, Any]:
    """Does the job. Tells whether that changed anything, and which programs the host now has."""
    command.set_up_process()
    from gpu_runtime.node_installer.engine import find_engine
    from gpu_runtime.node_installer.on_host import Installation, Order

    config = Config(**request["config"])
    engine = find_engine(request["engine"], config.engine_config, config.engine_socket)
    installation = Installation(Order(config, request["runtime_config"], request["copy"]), engine)
    if request["job"] == "install":
        prepare_for_starts(installation.install())
    else:
        installation.uninstall()
    return {"changed": installation.has_changed, "programs": installation.programs()}


def main() -> None:
    # A change must not be left half tried. A handler, unlike SIG_IGN, is not passed on to children.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        print(json.dumps(_do(json.load(sys.stdin))))
    except Exception as error:
        print(json.dumps({"refusal": as_refusal(error).fields()}))
