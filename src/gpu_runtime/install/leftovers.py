"""What `uninstall` clears once its transaction has succeeded: our services, their CDI spec and the kept driver.

None of these could be put back, so a failed transaction must not have touched them. The services go first,
since they would write the rest again.
"""

from __future__ import annotations

import errno
import os
from functools import partial

from gpu_runtime.cdi.publish import DEFAULT_OUTPUT
from gpu_runtime.cdi.registry import load_registry
from gpu_runtime.config.settings import Settings
from gpu_runtime.install.changeset import Changeset, Cleanup
from gpu_runtime.install.packages import run_tool
from gpu_runtime.install.transaction import File, Step, content_of
from gpu_runtime.linux.processes import list_processes
from gpu_runtime.node.driver import snapshot

CDI_UNIT = "gpu-runtime-cdi.service"
UNITS = (CDI_UNIT, "gpu-device-plugin.service")
# The package's scripts read this, so that an upgrade does not undo `uninstall`.
_UNINSTALLED = "/var/lib/gpu-runtime/uninstalled"


def stop_services(changeset: Changeset, units: tuple[str, ...], *, for_good: bool) -> None:
    """Plans to stop the units that run, and `for_good`, to disable those that are enabled."""
    for unit in units:
        if for_good and _systemctl_says("is-enabled", unit) == "enabled":
            changeset.cleanups.append(
                Cleanup("disable", unit, "service", partial(_systemctl, "disable", unit))
            )
        if _systemctl_says("show", "--value", "--property=ActiveState", unit).startswith(("activ", "reload")):
            changeset.cleanups.append(Cleanup("stop", unit, "service", partial(_systemctl, "stop", unit)))
    by_unit = _systemctl_says("show", "--value", "--property=MainPID", CDI_UNIT)
    changeset.warnings += [
        f"process {process.pid} runs `cdi watch`, and will write its spec again. Stop it."
        for process in list_processes()
        if "gpu-runtime-ctl cdi watch" in " ".join(process.arguments()[:6]) and str(process.pid) != by_unit
    ]


def _systemctl(*arguments: str) -> str:
    return run_tool("systemctl", *arguments).strip()


def _systemctl_says(*arguments: str) -> str:
    try:
        return _systemctl(*arguments)
    except OSError:
        return ""


def note_uninstalled(changeset: Changeset) -> None:
    if not content_of(_UNINSTALLED):
        changeset.steps.append(Step(_UNINSTALLED, None, File(b""), "record"))


def hooks_by_spec(directories: tuple[str, ...]) -> dict[str, set[str]]:
    """Gives the programs that each CDI spec calls as hooks."""
    return {
        path: {hook["path"] for hook in spec.get("containerEdits", {}).get("hooks", ())}
        for path, spec in load_registry(directories).specs.items()
    }


def remove_spec(changeset: Changeset) -> None:
    """Plans to remove the service's spec, if the file of that name does call our hook."""
    spec = load_registry((os.path.dirname(DEFAULT_OUTPUT),)).specs.get(DEFAULT_OUTPUT, {})
    if any("cdi-1" in hook.get("args", ()) for hook in spec.get("containerEdits", {}).get("hooks", ())):
        changeset.cleanups.append(Cleanup("remove", DEFAULT_OUTPUT, "spec", partial(_unlink, DEFAULT_OUTPUT)))
        changeset.warnings.append(
            f"a container that names a {spec['kind']} device starts again only once another CDI spec defines it."
        )


def _unlink(path: str) -> None:
    if os.path.lexists(path):  # the service may have withdrawn it meanwhile
        os.unlink(path)


def free_driver(changeset: Changeset, settings: Settings) -> None:
    """Plans to remove each kept driver that no running container has mounted."""
    for directory in snapshot.own_snapshots(settings):
        if snapshot.is_mounted(directory):
            changeset.warnings.append(
                f"the kept driver {directory} stays, since a running container uses it. "
                "`uninstall` removes it once none does."
            )
        else:
            changeset.cleanups.append(Cleanup("remove", directory, "driver", partial(_free, directory)))


def _free(directory: str) -> None:
    if not snapshot.free_snapshot(directory):
        raise OSError(errno.EBUSY, "a container has just begun to use it, and must end first", directory)
    if not os.listdir(parent := os.path.dirname(directory)) and not os.path.ismount(parent):
        os.rmdir(parent)
