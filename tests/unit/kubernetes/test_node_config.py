"""Choosing a node's configuration, storing it, and telling what a change disturbs."""

import os
import pathlib

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.kubernetes.common.selection import Selection
from gpu_runtime.kubernetes.device_plugin import config_manager, last_config
from gpu_runtime.kubernetes.device_plugin.config import Config, Share, load_config, parse_config
from gpu_runtime.kubernetes.device_plugin.config_source import CONFIG_LABEL, Revision, choose_file
from gpu_runtime.kubernetes.device_plugin.live_config import changed_gpus
from gpu_runtime.node.model import Gpu, MigDevice, accelerators_of

GPU, SMALL = "nvidia.com/gpu", "nvidia.com/mig-1g.10gb"


def mount(directory, *keys):
    """Lays a ConfigMap out as the kubelet does (pkg/volume/util/atomic_writer.go)."""
    (directory / "..2026_01_01").mkdir(parents=True)
    (directory / "..data").symlink_to("..2026_01_01")
    for key in keys:
        (directory / "..data" / key).write_text("")
        (directory / key).symlink_to(f"..data/{key}")
    return str(directory)


@pytest.mark.parametrize(
    ("keys", "named", "chosen"),
    [
        (["a", "default"], "a", "a"),
        (["a", "default"], "", "default"),
        (["a"], "", "a"),
        (["a", "b"], "", ""),
        ([], "", ""),
    ],
)
def test_which_key_a_node_gets(tmp_path, keys, named, chosen):
    assert os.path.basename(choose_file(mount(tmp_path, *keys), named)) == chosen


@pytest.mark.parametrize("named", ["c", "..data", "../a"])
def test_a_name_that_is_no_key_is_refused(tmp_path, named):
    with pytest.raises(Refusal, match="has a, b"):
        choose_file(mount(tmp_path, "a", "b"), named)


def test_a_file_and_a_directory_exclude_each_other():
    with pytest.raises(Refusal, match="--config-dir"):
        load_config({"config_file": os.devnull, "config_dir": "/configs"}, [])


def test_the_config_manager_links_to_a_key_to_nothing_or_to_what_is_missing(tmp_path):
    link, directory = str(tmp_path / "config.yaml"), mount(tmp_path / "map", "a", "b")
    config = config_manager.Config("node", directory=directory, link=link, fallbacks=("named", "empty"))
    assert (config_manager.update_link(config, {CONFIG_LABEL: "b"}), os.readlink(link)) == (
        "",
        f"{directory}/b",
    )
    assert (config_manager.update_link(config, {}), os.readlink(link)) == ("", os.devnull)
    assert load_config({"config_file": link}, []) == Config(config_file=link)
    assert "has a, b" in config_manager.update_link(config, {CONFIG_LABEL: "c"})
    assert os.readlink(link) == f"{directory}/c"


MIGS = (MigDevice(0, "MIG-a", "1g.10gb", 1, 0, 1), MigDevice(1, "MIG-b", "3g.40gb", 2, 0, 1))
GPUS = (Gpu(0, 0, "GPU-0", "a", "H100"), Gpu(1, 1, "GPU-1", "b", "H100", mig_enabled=True, mig_devices=MIGS))
MIXED, SLICED = {"mig_strategy": "mixed"}, {"shares": (Share(GPU, GPU, 2, None),)}


@pytest.mark.parametrize(
    ("before", "after", "disturbed"),
    [
        ({}, {"replica_policy": "packed"}, []),
        ({"selection": Selection(exclude=("0",))}, {}, []),
        ({}, {"selection": Selection(exclude=("0",))}, ["0"]),
        ({}, SLICED, ["0", "1"]),
        (SLICED, {}, ["0", "1"]),
        (SLICED, {"shares": (Share(GPU, f"{GPU}.shared", 2, None),)}, ["0", "1"]),
        ({}, MIXED, ["1"]),
        (MIXED, {}, ["1", "1:0", "1:1"]),
        (MIXED, MIXED | {"shares": (Share(SMALL, SMALL, 2, None),)}, ["1", "1:0"]),
        ({"mig_strategy": "single"}, MIXED, []),
    ],
)
def test_what_a_change_disturbs(before, after, disturbed):
    changed = changed_gpus(GPUS, Config(**before), Config(**after))
    assert [accelerator.name for accelerator in accelerators_of(changed)] == disturbed


def test_the_stored_settings_keep_their_mig_strategy_and_take_other_flags_anew(tmp_path):
    text, flags = "devices: {exclude: [0]}", {"plugin_dir": str(tmp_path)}
    assert last_config.save(Revision(text, parse_config(text, flags | MIXED, []))) == ""
    config = last_config.load(str(tmp_path), flags | {"gds": True}, []).config
    assert (config.selection.exclude, config.mig_strategy, config.gds) == (("0",), "mixed", True)


@pytest.mark.parametrize(
    "stored",
    [
        "",
        "[]",
        '{"version": 2}',
        '{"version": 1}',
        '{"version": 1, "file": "", "text": 1, "mig_strategy": "none"}',
        '{"version": 1, "file": "", "text": "version: v9", "mig_strategy": "none"}',
    ],
)
def test_damaged_stored_settings_are_ignored_with_a_warning(tmp_path, stored):
    path, warnings = pathlib.Path(last_config.path_in(str(tmp_path))), []
    path.parent.mkdir()
    path.write_text(stored)
    assert last_config.load(str(tmp_path), {}, warnings) is None
    assert str(path) in warnings[0]
