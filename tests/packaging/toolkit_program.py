#!/usr/bin/python3 -I
"""Every program of the stand-in for NVIDIA's toolkit. The name that it is installed under says which.

It gives a container the nodes of its GPUs but no driver, and leaves its version in `SIGNATURE` there.
"""

import json
import os
import stat
import sys
from pathlib import Path

FACTS = Path("/usr/share/nvidia-container-toolkit/facts.json")
SIGNATURE = "/dev/granted-by-toolkit"
HOOK = "nvidia-container-runtime-hook"

# As the real programs begin their answer to `--version`.
_BANNERS = {
    "nvidia-container-runtime": "NVIDIA Container Runtime version {0}\ncommit: {1}\nspec: 1.2.1",
    HOOK: "NVIDIA Container Runtime Hook version {0}\ncommit: {1}",
    "nvidia-ctk": "NVIDIA Container Toolkit CLI version {0}\ncommit: {1}",
    "nvidia-cdi-hook": "NVIDIA CDI Hook version {0}\ncommit: {1}",
    "nvidia-container-cli": "cli-version: {0}\nlib-version: {0}\nbuild revision: {1}",
}


def requested_nodes(spec, facts):
    """The path, major and minor of each GPU that the spec asks for, by index or as `all`."""
    variables = dict(variable.split("=", 1) for variable in spec["process"]["env"])
    asked = variables.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    minors = [minor for index, minor in enumerate(facts["minors"]) if {str(index), "all"} & set(asked)]
    return [(f"/dev/nvidia{minor}", facts["major"], minor) for minor in minors]


def make_node(path, major, minor):
    if not os.path.exists(path):
        os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(major, minor))


def runtime(arguments, facts):
    """Put the GPUs in the spec in place of Docker's hook, as the toolkit does since 1.18, and run runc."""
    if "create" in arguments:
        path = Path(arguments[arguments.index("--bundle") + 1], "config.json")
        spec = json.loads(path.read_text())
        if nodes := requested_nodes(spec, facts):
            spec["mounts"].append({"destination": SIGNATURE, "source": str(FACTS), "options": ["bind", "ro"]})
            hooks = spec.setdefault("hooks", {})
            hooks["prestart"] = [hook for hook in hooks.get("prestart", []) if HOOK not in hook["path"]]
        for node, major, minor in nodes:
            device = {"type": "c", "major": major, "minor": minor}
            spec["linux"].setdefault("devices", []).append({"path": node, **device})
            spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **device})
            # runc 1.1 names a device to systemd by this path.
            os.makedirs("/dev/char", exist_ok=True)
            make_node(node, major, minor)
            if not os.path.lexists(link := f"/dev/char/{major}:{minor}"):
                os.symlink(node, link)
        path.write_text(json.dumps(spec))
    os.execvp("runc", ["runc", *arguments])


def prestart_hook(_, facts):
    """Make the nodes in a container that runc has created. Its device cgroup stays closed."""
    state = json.load(sys.stdin)
    spec = json.loads(Path(state["bundle"], "config.json").read_text())
    root = f"/proc/{state['pid']}/root{spec['root']['path']}"
    for node, major, minor in requested_nodes(spec, facts):
        make_node(root + node, major, minor)
    Path(root + SIGNATURE).write_text(FACTS.read_text())


def ctk(arguments, facts):
    """The two commands that the toolkit's own package and service run."""
    if "config" in arguments:
        path, text = Path("/etc/nvidia-container-runtime/config.toml"), facts["config"]
        if path.exists():
            return
    else:
        path, text = Path(os.environ["NVIDIA_CTK_CDI_OUTPUT_FILE_PATH"]), facts["cdi"]
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def main():
    # dpkg's diversions add a suffix to the name.
    name, arguments = Path(sys.argv[0]).name.partition(".")[0], sys.argv[1:]
    facts = json.loads(FACTS.read_text())
    if arguments == ["--version"]:
        print(_BANNERS[name].format(facts["version"], "0" * 40))
    elif name != "nvidia-cdi-hook":  # its links and linker cache are left out
        {"nvidia-container-runtime": runtime, HOOK: prestart_hook, "nvidia-ctk": ctk}[name](arguments, facts)


if __name__ == "__main__":
    main()
