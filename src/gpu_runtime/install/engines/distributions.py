"""Kubernetes distributions that bring their own containerd, and write its file anew each time that they start.

An edit of such a file is lost, so each has another that lasts. k3s and RKE2 are in `rancher`.
"""

from __future__ import annotations

import glob
import os
import re

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.install.engines import rancher
from gpu_runtime.linux import files

_K0S_CONFIG = "/etc/k0s/containerd.toml"
_MICROK8S_CONFIG = "/var/snap/microk8s/current/args/containerd.toml"
_MICROK8S_TEMPLATE = "containerd-template.toml"
_TEMPLATE_SUFFIXES = (".tmpl", ".template", ".j2")


def find_config() -> str:
    """Finds the containerd file of a distribution in its usual place, or gives ""."""
    return rancher.find_config() or next(filter(os.path.exists, (_K0S_CONFIG, _MICROK8S_CONFIG)), "")


def restart_command(path: str) -> str:
    """Gives the command that restarts the distribution's containerd, or "" if `path` is no distribution's."""
    if microk8s_template(path):
        return "snap restart microk8s.daemon-containerd"
    if k0s_drop_in(path) or files.is_within(path, os.path.dirname(_K0S_CONFIG)):
        is_controller = os.path.exists("/etc/systemd/system/k0scontroller.service")
        return f"systemctl restart {'k0scontroller' if is_controller else 'k0sworker'}"
    return rancher.restart_command(path)


def owns(path: str) -> bool:
    """Whether the file is for a distribution's containerd, and so not for the one on the PATH."""
    return bool(restart_command(path))


def microk8s_template(path: str) -> str:
    """Gives the template from which MicroK8s writes `path`, or "". Its variables are in strings, so it is TOML."""
    template = os.path.join(os.path.dirname(path), _MICROK8S_TEMPLATE)
    is_pair = os.path.basename(path) in (os.path.basename(_MICROK8S_CONFIG), _MICROK8S_TEMPLATE)
    return template if is_pair and os.path.exists(template) else ""


def k0s_drop_in(path: str) -> str:
    """Gives our drop-in for a file that k0s manages, or "". Without the marker, k0s leaves the file alone."""
    is_managed = "# k0s_managed=true" in (files.read_text(path) or "").splitlines()
    return os.path.join(os.path.dirname(path), "containerd.d/gpu-runtime.toml") if is_managed else ""


def k0s_drop_ins(path: str) -> list[str]:
    """Lists the drop-ins in the order in which k0s merges them. Ours is there even if it does not exist yet."""
    ours = k0s_drop_in(path)
    return sorted({ours, *glob.glob(os.path.join(glob.escape(os.path.dirname(ours)), "*.toml"))})


def refuse_if_generated(path: str) -> None:
    """Refuses to edit a file that something unknown to us would write again."""
    heading = re.match(r"(?:[ \t]*(?:#.*)?\n)*", files.read_text(path) or "")
    marker = re.search(r"(?i)#.*(do not (edit|modify)|auto-?generated).*", heading[0] if heading else "")
    template = next(filter(os.path.exists, (path + suffix for suffix in _TEMPLATE_SUFFIXES)), "")
    if template:
        sign, cure = (
            f"{template} is beside it",
            "Add the runtime to that template, or move it if it is unused",
        )
    elif marker:
        sign = f"it says {quoted(marker[0].strip())}"
        cure = "Add the runtime to what it is made from, or delete that line if it no longer holds"
    elif files.is_within(os.path.realpath(path), "/run"):
        sign, cure = "it is below /run", "Add the runtime to what it is made from"
    else:
        return
    raise Refusal(
        f"{path} seems to be generated, so an edit would not last: {sign}",
        cure=f"{cure}. There are examples in gpu-runtime's config/ directory.",
        code="install.generated-file",
    )
