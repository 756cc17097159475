"""NVIDIA's flags, variables and file."""

import dataclasses
import re
import subprocess

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.options import read_options
from gpu_runtime.kubernetes.device_plugin.config import OPTIONS, Config, load_config
from tests.services.kubelet import COMMAND

SLICING = "sharing: {timeSlicing: {resources: [%s]}}"


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, **environment):
        (tmp_path / "file").write_text(text)
        warnings = []
        overrides = read_options(
            "plugin", OPTIONS, flags or {}, {"CONFIG_FILE": str(tmp_path / "file"), **environment}
        )
        return dataclasses.replace(load_config(overrides, warnings), config_file=""), warnings

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    text = "flags: {migStrategy: single}"
    assert load(text, MIG_STRATEGY="")[0].mig_strategy == "single"
    assert load(text, MIG_STRATEGY="mixed")[0].mig_strategy == "mixed"
    assert load(text, {"--mig-strategy": ["single", "none"]}, MIG_STRATEGY="mixed")[0].mig_strategy == "none"
    assert load("", KUBELET_SOCKET="")[0].kubelet_socket == ""


def test_a_mig_index_needs_no_quotes(load):
    config, _ = load("devices: {exclude: [1:0]}\n" + SLICING % "{name: gpu, replicas: 2, devices: [1:1]}")
    assert (config.selection.exclude, config.shares[0].devices) == (("1:0",), ("1:1",))


def test_a_file_from_windows_is_read(load):
    assert load("\ufeffflags:\r\n  migStrategy: mixed  # comment\r\n") == (Config(mig_strategy="mixed"), [])


def test_keys_for_other_programs_pass_in_silence(load):
    text = (
        "version: v1\nflags: {failOnInitError: true, useNodeFeatureAPI: true, gfd: {oneshot: no}, plugin: }"
    )
    assert load(text) == (Config(), [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("flags: {renameByDefault: true}", "timeSlicing.renameByDefault or sharing.mps.renameByDefault?"),
        ("flags: {migstrategy: mixed}", "flags.migStrategy?"),
        ("timeSlicing: {}", "sharing.timeSlicing?"),
        ("resources: {gpus: [{pattern: '*', name: x}]}", "is ignored"),
        (SLICING % "{name: gpu, replicas: 2, renam: x}", "resources[].rename?"),
    ],
)
def test_a_key_without_effect_draws_a_warning(load, text, words):
    [warning] = load(text)[1]
    assert words in warning


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version: v2", "reads v1"),
        ("- a", "key: value"),
        ("flags: [", "line "),
        ("flags: {migStrategy: all}", "flags.migStrategy must be one of none, single, mixed"),
        ("flags: {plugin: {deviceListStrategy: []}}", "deviceListStrategy must be"),
        ("flags: {deviceDiscoveryStrategy: vfio}", "one of auto, nvml"),
        ("imex: {channelIDs: [1]}", "empty or 0"),
        ("devices: {exclude: [first]}", "devices.exclude must be a list"),
        (SLICING % "{name: gpu, replicas: 2, devices: 1:0}", "such as [0, 1:0], but it is the text '1:0'"),
        ("sharing: {mps: {resources: []}}", "sharing.mps.resources must be a list"),
        ("sharing: {timeSlicing: {}}", "resources must be a list"),
        (SLICING % "{name: gpu, replicas: 1}", "resources[0].replicas must be a whole number, 2 or more"),
        (SLICING % "{replicas: 2}", "resources[0].name is missing"),
        (SLICING % "{name: gpu, replicas: 2, rename: a/b}", "rename must be a name"),
        (SLICING % "{name: gpu, replicas: 2, devices: 0}", "a count above 0"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, text, words):
    with pytest.raises(Refusal, match=re.escape(words)):
        load(text)


@pytest.mark.parametrize(
    ("text", "flag", "status", "words"),
    [
        ("version: v1", "--fail-on-init-error=false", 0, "is valid"),
        ("flags: {renameByDefault: true}", "--gds-enabled", 1, "sharing.timeSlicing.renameByDefault"),
        ("", "--listen=9400", 1, "--listen must be HOST:PORT"),
    ],
)
def test_check_config(tmp_path, text, flag, status, words):
    (tmp_path / "file").write_text(text)
    command = [*COMMAND, "--check-config", "--config-file", tmp_path / "file", flag]
    done = subprocess.run(command, capture_output=True, text=True)
    [line] = (done.stdout + done.stderr).splitlines()
    assert done.returncode == status
    assert words in line
