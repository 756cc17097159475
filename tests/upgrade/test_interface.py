"""Nothing that a release offered has gone.

Each test puts the same questions to the release and to the working tree, and turns the answers into a set of
facts, such as "gpu-runtime-ctl install: --dry-run". The working tree may add facts, but must lose none.
"""

import json
import re
import shlex

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.upgrade.borrowed import eventually
from tests.upgrade.host import FIRST_GPU, SECOND_GPU, asking_for, with_prestart_hook

pytestmark = pytest.mark.xdist_group("upgrade")


def assert_nothing_goes(host, gather_facts, *, among_them):
    """Calls `gather_facts` before and after the upgrade.

    `among_them` are a few facts that the release is known to have, lest a reader that finds nothing pass.
    """
    before = set(gather_facts())
    assert before >= set(among_them), "\n".join(["the release gave only:", *sorted(before)])
    host.upgrade()
    gone = before - set(gather_facts())
    assert not gone, "\n".join(["gone since the release:", *sorted(gone)])


def fields_of(value, path):
    """The path of every field in a JSON value, and again with its type unless it is null."""
    yield path
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields_of(member, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields_of(item, f"{path}[]")
    elif value is not None:
        yield f"{path} is {'number' if type(value) in (int, float) else type(value).__name__}"


def subcommands_in(help_text):
    """Reads Typer's table of commands, and the two ways in which NVIDIA's commands list theirs."""
    if table := re.search(r"^Commands:\n((?:  .*\n)+)", help_text, re.MULTILINE):
        return re.findall(r"^  (\S+)", table[1], re.MULTILINE)
    if listed := re.search(r"(?:Commands|Hooks): (.+)|\[flags\] (\w+(?:\|\w+)+)", help_text):
        return re.findall(r"[\w-]+", listed[1] or listed[2])
    return []


def flags_in(help_text):
    """The flags and variables that a help text defines. One that only an example or a sentence names is not."""
    definitions = re.findall(r"^ {1,4}(-\S+(?: \S+)*)", help_text, re.MULTILINE)
    definitions += re.findall(r"^usage: .*", help_text, re.MULTILINE)
    flags = re.findall(r"(?<![\w-])--?\w[\w.-]*", " ".join(definitions))
    return flags + re.findall(r"\[(\$\w+)\]", help_text)


def test_commands_and_flags(host):
    programs = [*host.bin_dir.glob("[!.]*"), *host.installation.venv.glob("bin/gpu-*")]
    # `--help` lists neither the hooks of nvidia-cdi-hook nor `nvidia-ctk config default`.
    hooks = subcommands_in(host.output("nvidia-cdi-hook", "help"))
    commands = {program.name for program in programs}
    commands |= {"nvidia-ctk config default", *(f"nvidia-cdi-hook {hook}" for hook in hooks)}

    def facts_of(command):
        result = host.run(*command.split(), "--help")
        if result.returncode != 0:
            return
        yield command
        help_text = result.stdout + result.stderr
        yield from (f"{command}: {flag}" for flag in flags_in(help_text))
        for subcommand in subcommands_in(help_text):
            yield from facts_of(f"{command} {subcommand}")

    def facts():
        yield from (f"pip installs {path.name}" for path in host.installation.venv.glob("bin/gpu-*"))
        for command in commands:
            yield from facts_of(command)

    known = (
        "gpu-runtime: --dry-run",
        "gpu-runtime-hook: --config",
        "gpu-runtime-ctl explain: -e",
        "gpu-runtime-ctl cdi generate: --hook-path",
        "gpu-device-plugin: --nvidia-driver-root",
        "gpu-dra-driver: $NODE_NAME",
        "nvidia-ctk runtime configure: --cdi.enabled",
        "nvidia-container-cli configure: --no-cgroups",
        "nvidia-cdi-hook create-symlinks: --link",
    )
    assert_nothing_goes(host, facts, among_them=known)


def test_the_names_that_install_writes(host):
    def facts():
        bin_dir = host.directory / ("upgraded" if host.installation.is_upgraded else "released")
        host.ctl("install", "--bin-dir", bin_dir, "--replace-nvidia")
        return (path.name for path in bin_dir.glob("[!.]*"))

    assert_nothing_goes(host, facts, among_them=["gpu-runtime-hook", "nvidia-container-runtime.legacy"])


def test_configuration_keys_with_their_defaults_and_meanings(host):
    sample = (host.installation.release_source / "config/config.yaml").read_text()
    files = {
        "empty.yaml": "version: 1\n",
        "every-key.yaml": re.sub(r"(?m)^( *)#(?=[\w-]+:)", r"\1", sample),
        "toolkit.toml": host.output("nvidia-ctk", "config", "default"),
    }
    for name, text in files.items():
        (host.directory / name).write_text(text)

    def facts():
        for name in (*files, host.config.name):
            for key, setting in json.loads(host.ctl("config", name, "--json"))["settings"].items():
                value = setting["value"]
                # The one default that has changed: `auto` finds every library that `ldconfig` does.
                if (key, value) == ("linker-cache", "auto") and name != "every-key.yaml":
                    value = "ldconfig"
                yield f"{name}: {key} = {json.dumps(value)}"

    known = ["empty.yaml: keep-driver = false", 'every-key.yaml: ldconfig = "/sbin/ldconfig"']
    assert_nothing_goes(host, facts, among_them=known)


def test_the_device_plugins_configuration_keys(host):
    """No command lists these keys, so a file sets them. `--check-config` fails on one that it does not know."""
    document = {
        "version": "v1",
        "flags": {
            "migStrategy": "mixed",
            "nvidiaDriverRoot": "/",
            "nvidiaDevRoot": "/",
            "gdrcopyEnabled": True,
            "gdsEnabled": True,
            "mofedEnabled": True,
            "deviceDiscoveryStrategy": "nvml",
            "plugin": {
                "passDeviceSpecs": True,
                "deviceListStrategy": ["envvar", "cdi-annotations"],
                "deviceIDStrategy": "index",
                "cdiAnnotationPrefix": "cdi.k8s.io/",
                "nvidiaCTKPath": str(host.hook),
                "containerDriverRoot": "/",
                "sharedDevicesAllocationPolicy": "packed",
            },
        },
        "imex": {"channelIDs": [0], "required": False},
        "devices": {"include": ["0", "2"], "exclude": ["2"]},
        "sharing": {
            "timeSlicing": {
                "renameByDefault": True,
                "failRequestsGreaterThanOne": True,
                "resources": [{"name": "nvidia.com/gpu", "replicas": 2}],
            }
        },
    }
    (host.directory / "plugin.yaml").write_text(json.dumps(document))
    check = ("gpu-device-plugin", "--check-config", "--config-file", "plugin.yaml")

    host.output(*check)
    host.upgrade()
    host.output(*check)


def test_json_fields_and_exit_codes(host, make_bundle, run_container):
    host.generate_cdi_spec()
    (host.directory / "broken.yaml").write_text("keep-driver: [")
    (host.directory / "daemon.json").write_text("{}")
    for devices in (FIRST_GPU, "1:0"):
        run_container(program=host.wrapper, env=asking_for(devices))
    (host.directory / "bundle").symlink_to(make_bundle(env=asking_for("all")).path)
    docker = "--engine docker --engine-config daemon.json --bin-dir other-bin"
    printing_json = (
        "list --json",
        "ps --json",
        "doctor --json",
        "config --json",
        "explain --json bundle",
        "explain --json -e NVIDIA_VISIBLE_DEVICES=0,1:0 -e NVIDIA_REQUIRE_CUDA=cuda>=11.0",
        "explain --json -e NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=0",
        "explain --json -e NVIDIA_VISIBLE_DEVICES=9",
        "cdi list --json",
        "cdi validate --json",
        "cdi generate --format json",
        "simulate other-node --json",
        f"install {docker} --dry-run --json",
        f"install {docker} --json",
        "uninstall --bin-dir other-bin --json",
    )
    others = (
        "gpu-runtime-ctl --version",
        "gpu-runtime-ctl no-such-command",
        "gpu-runtime-ctl list --no-such-flag",
        "gpu-runtime-ctl config broken.yaml",
        "gpu-runtime-ctl cdi validate broken.yaml",
        "gpu-runtime-ctl install --engine no-such-engine --dry-run",
        "gpu-runtime --version",
        "gpu-runtime --dry-run --bundle bundle",
        "gpu-runtime create --bundle no-such-bundle name",
        "gpu-runtime-hook prestart",
        "gpu-runtime-hook no-such-stage",
        "gpu-device-plugin --version",
        "gpu-device-plugin --no-such-flag",
        "gpu-device-plugin --check-config --config-file broken.yaml",
        "gpu-dra-driver --version",
        "gpu-dra-driver --no-such-flag",
        "nvidia-ctk --version",
        "nvidia-ctk no-such-command",
        "nvidia-container-cli list",
        "nvidia-container-cli --no-such-flag",
    )

    def facts():
        for arguments in printing_json:
            result = host.run("gpu-runtime-ctl", *shlex.split(arguments))
            assert result.stdout, f"{arguments}:\n{result.stderr}"
            report = json.loads(result.stdout)
            yield f"{arguments} exits with {result.returncode}"
            yield from fields_of(report, f"{arguments}: ")
            yield from (f"doctor finds {finding['id']}" for finding in report.get("findings", ()))
        for command in others:
            yield f"{command} exits with {host.run(*shlex.split(command)).returncode}"

    known = (
        "list --json: .gpus[].uuid is str",
        "ps --json: .holders[].device.index is str",
        "doctor finds cdi.ok",
        "explain --json -e NVIDIA_VISIBLE_DEVICES=9 exits with 1",
        "uninstall --bin-dir other-bin --json: .changes[].path is str",
        "gpu-runtime --dry-run --bundle bundle exits with 0",
    )
    assert_nothing_goes(host, facts, among_them=known)


def test_log_fields(host, runtime, make_container, run_container):
    host.generate_cdi_spec()
    host.configure({"features": {"gds": "ignore"}})

    def facts():
        run_container(program=host.wrapper, env=asking_for(FIRST_GPU) | {"NVIDIA_GDS": "enabled"})
        run_container(program=host.wrapper, env=asking_for(f"nvidia.com/gpu={FIRST_GPU}"))
        run_container(program=runtime.path, env=asking_for(FIRST_GPU), edit=with_prestart_hook(host.hook))
        make_container(program=host.wrapper, env=asking_for(9)).refusal()
        for record in host.take_log():
            yield from fields_of(record, f"{record['level']} {record['event']} via {record['via']}: ")

    known = (
        "info grant via wrapper: .gpus[].uuid",
        "warning warning via wrapper: .message",
        "error refusal via wrapper: .request.env",
    )
    assert_nothing_goes(host, facts, among_them=known)


def metrics_of(service):
    for family in text_string_to_metric_families(service.metrics()):
        yield f"{family.name} is a {family.type}"
        for sample in family.samples:
            yield from (f"{sample.name} has the label {label}" for label in sample.labels)


def log_fields_of(service, events):
    """Only of the named events, since which others occur depends on timing."""
    for event in events:
        service.wait_until(lambda event=event: service.records(event))
        yield from fields_of(service.records(event)[0], f"{event}: ")


def test_the_device_plugins_metrics_and_log_fields(host):
    def facts():
        with host.device_plugin() as (plugin, kubelet):
            plugin.wait_until_health_is_watched()
            kubelet.allocate([host.node.gpus[FIRST_GPU].uuid])
            host.node.simulate(f"node.inject_xid({SECOND_GPU}, 79)")
            eventually(lambda: bool(kubelet.unhealthy()))
            yield from metrics_of(plugin)
            yield from log_fields_of(plugin, ("listening", "registered", "allocated", "unhealthy"))
        (host.state_dir / "gpu-faults.json").unlink(missing_ok=True)

    known = ("gpu_device_plugin_xids_total has the label xid", "unhealthy: .device")
    assert_nothing_goes(host, facts, among_them=known)


def test_the_dra_drivers_metrics_log_fields_and_device_attributes(host, site):
    def facts():
        site.api.wipe(silently=True)
        with host.dra_driver(site) as driver:
            claim = site.api.allocate(f"gpu-{host.node.gpus[FIRST_GPU].minor}")
            assert (site.refusal(claim), site.unprepare(claim)) == ("", [""])
            yield from metrics_of(driver)
            yield from log_fields_of(driver, ("listening", "prepared", "unprepared"))
            for name, device in site.api.devices().items():
                yield from fields_of(device, f"{name}: ")

    known = ("gpu_dra_driver_claims_total has the label result", "prepared: .event")
    assert_nothing_goes(host, facts, among_them=known)


def test_systemd_units(host):
    def facts():
        for unit in host.installation.source.glob("packaging/systemd/*"):
            yield unit.name
            for environment_file in re.findall(r"(?m)^EnvironmentFile=-?(.*)", unit.read_text()):
                yield f"{unit.name} reads {environment_file}"

    assert_nothing_goes(host, facts, among_them=["gpu-runtime-cdi.service"])


# Prints the simulator's exports, and the members and parameters of those that the release documents.
DESCRIBE_SIMULATOR = """
import inspect, re, sys
from gpu_runtime import simulator

documented = set(re.findall(r"\\w+", open(sys.argv[1]).read()))
for name in (*simulator.__all__, *simulator.PROFILES, *simulator.LAYOUTS):
    print(name)
members = {"build_node": simulator.build_node} | dict(inspect.getmembers(simulator.SimulatedNode))
for name in documented & members.keys():
    print(name)
    parameters = inspect.signature(members[name]).parameters if callable(members[name]) else {}
    for position, parameter in enumerate(parameters.values()):
        print(f"{name} takes {parameter.name}")
        if parameter.kind != parameter.KEYWORD_ONLY:
            print(f"{name} takes {parameter.name} at position {position}")
        if parameter.default is not parameter.empty:
            print(f"{name} has the default {parameter.name}={parameter.default!r}")
"""


def test_the_documented_simulator_api(host):
    documentation = host.installation.release_source / "docs/simulator.md"

    def facts():
        return host.output("python", "-I", "-c", DESCRIBE_SIMULATOR, documentation).splitlines()

    known = (
        "dgx-a100",
        "nixos",
        "build_node takes compat32",
        "install_driver has the default keep_old=False",
    )
    assert_nothing_goes(host, facts, among_them=known)
