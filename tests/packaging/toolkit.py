"""An apt repository of stand-ins for NVIDIA's packages.

Their names, what each owns, and what their scripts and units do follow `packaging/debian` and
`deployments/systemd` in NVIDIA's nvidia-container-toolkit. The programs are `toolkit_program`.
"""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.harness.nvidia_spec import nvidia_spec
from tests.packaging import toolkit_program

# For each package, the one that it depends on, and its programs.
PACKAGES = {
    "libnvidia-container1": (None, ()),
    "libnvidia-container-tools": ("libnvidia-container1", ("nvidia-container-cli",)),
    "nvidia-container-toolkit-base": (None, ("nvidia-container-runtime", "nvidia-ctk", "nvidia-cdi-hook")),
    "nvidia-container-toolkit": (
        "nvidia-container-toolkit-base, libnvidia-container-tools",
        (toolkit_program.HOOK,),
    ),
}
CDI_SPEC = "/var/run/cdi/nvidia.yaml"

_CONFIG = """\
accept-nvidia-visible-devices-as-volume-mounts = true
disable-require = false
supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"

[nvidia-container-cli]
environment = []
ldconfig = "@/sbin/ldconfig"
load-kmods = true

[nvidia-container-runtime]
log-level = "info"
mode = "auto"
runtimes = ["runc", "crun"]
"""
_BASE_FILES = {
    # Each upgrade runs whatever is at /usr/bin/nvidia-ctk, and turns the units on again.
    "DEBIAN/postinst": """\
#!/bin/sh -e
/usr/bin/nvidia-ctk --quiet config --config-file=/etc/nvidia-container-runtime/config.toml --in-place
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl enable --now nvidia-cdi-refresh.path nvidia-cdi-refresh.service || echo "Warning: no refresh" >&2
fi
""",
    "usr/lib/systemd/system/nvidia-cdi-refresh.service": f"""\
[Unit]
ConditionPathExists=/usr/bin/nvidia-ctk
[Service]
Type=oneshot
Environment=NVIDIA_CTK_CDI_OUTPUT_FILE_PATH={CDI_SPEC}
ExecStart=/usr/bin/nvidia-ctk cdi generate
[Install]
WantedBy=multi-user.target
""",
    "usr/lib/systemd/system/nvidia-cdi-refresh.path": """\
[Path]
PathChanged=/usr/bin/nvidia-ctk
[Install]
WantedBy=multi-user.target
""",
}


def publish_toolkit(repository, version, node):
    """Make `repository` hold that version of each package, for the GPUs of `node`, and no other."""
    shutil.rmtree(repository, ignore_errors=True)
    index = []
    for name, (depends, programs) in PACKAGES.items():
        control = f"Package: {name}\nVersion: {version}-1\nArchitecture: all\nMaintainer: nobody\n"
        control += f"Depends: {depends}\n" if depends else ""
        control += "Description: a stand-in\n"
        files = {"DEBIAN/control": control}
        files |= {f"usr/bin/{program}": Path(toolkit_program.__file__).read_text() for program in programs}
        if name == "nvidia-container-toolkit-base":
            files |= _BASE_FILES | {str(toolkit_program.FACTS)[1:]: json.dumps(_facts(version, node))}
        content = _build(repository / name, files).read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        index.append(f"{control}Filename: ./{name}.deb\nSize: {len(content)}\nSHA256: {digest}\n")
    (repository / "Packages").write_text("\n".join(index))


def _facts(version, node):
    # Debian 12's Podman reads neither the spec's version nor its groups.
    cdi = yaml.safe_load(nvidia_spec(node, "/usr/bin"))
    cdi["cdiVersion"] = "0.5.0"
    del cdi["devices"][0]["containerEdits"]["additionalGids"]
    return {
        "version": version,
        "major": node.majors["nvidia"],
        "minors": [gpu.minor for gpu in node.gpus],
        "config": _CONFIG,
        "cdi": json.dumps(cdi),
    }


def _build(tree, files):
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)
        (tree / name).chmod(0o755 if text.startswith("#!") else 0o644)
    package = tree.with_name(f"{tree.name}.deb")
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, package], check=True, stdout=subprocess.DEVNULL)
    return package
