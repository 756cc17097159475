"""mig-parted's file, and the stock layouts."""

import json

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.node.mig.layouts import choose_layout, parse_layouts, stock_layout
from tests.unit.mig.gpus import EMPTY

ON = {"devices": "all", "mig-enabled": True, "mig-devices": {}}


def entry_of(fields):
    document = {"version": "v1", "mig-configs": {"only": [fields]}}
    return choose_layout(parse_layouts(json.dumps(document).encode(), "f"), "", "f").entries[0]


def test_a_file_from_windows_with_comments_anchors_and_bare_numbers():
    text = """\ufeff# ours
version: v1
mig-configs:
  2024:
    - &small {devices: [0], device-filter: 0x20B010DE, mig-enabled: true, mig-devices: {1g.5gb: 7}}
  other: [*small]
"""
    layouts = parse_layouts(text.replace("\n", "\r\n").encode(), "f")
    (entry,) = choose_layout(layouts, "2024", "f").entries
    assert (entry.selects(0, EMPTY), entry.selects(1, EMPTY), entry.devices) == (True, False, {"1g.5gb": 7})
    for name, words in (("", "several layouts"), ("othre", "did you mean other")):
        with pytest.raises(Refusal, match=words):
            choose_layout(layouts, name, "f")


@pytest.mark.parametrize(
    ("ids", "selected"),
    [
        ("0x20b010de", True),
        (["0x233010DE", "0x20B010DE:0x134F10DE"], True),
        ("0x20B010DE:0x145010DE", False),
        ("0x233010DE", False),
        ("", True),
    ],
)
def test_a_filter_goes_by_pci_ids(ids, selected):
    assert entry_of(ON | {"device-filter": ids}).selects(0, EMPTY) == selected


def test_two_spellings_of_a_profile_add_up():
    devices = {"3c.3g.20gb": 1, "3g.20gb": 1, "1g.5gb+me": 0}
    assert entry_of(ON | {"mig-devices": devices}).devices == {"3g.20gb": 2}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mig-enabled": False}, r"only\[0\].devices is missing"),
        (ON | {"devices": "0,1"}, "devices must be all, or a list"),
        (ON | {"mig-enabled": "true"}, "must be true or false"),
        (ON | {"mig-devices": None}, "needs mig-devices"),
        (ON | {"mig-enabled": False, "mig-devices": {"1g.5gb": 1}}, "mig-enabled is false"),
        (ON | {"mig-devices": {"1g": 1}}, "'1g', which is not a profile"),
        (ON | {"mig-devices": {"1g.5gb": 10**9}}, "1g.5gb, whose count must be a whole number from 0 to 64"),
        (ON | {"device-filter": "A100"}, "must be PCI device and vendor ids"),
        (ON | {"mig_devices": {}}, "did you mean mig-devices"),
    ],
)
def test_a_bad_entry_is_refused_with_its_path(fields, words):
    with pytest.raises(Refusal, match=words):
        entry_of(fields)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "must be a section"),
        (b"version: v2\nmig-configs: {a: [1]}", "version must be one of v1"),
        (b"version: v1\nmig-configs: {a: []}", "one entry or more"),
        (b"version: v1\nmig-configs:\n\ta: []", "line 3: it has a tab"),
        (b"#" * (2**20 + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(text, words):
    with pytest.raises(Refusal, match=words):
        parse_layouts(text, "f")


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("all-disabled", "MIG off"),
        ("all-enabled", "MIG on, with no devices"),
        ("all-balanced", "2 x 1g.5gb, 1 x 2g.10gb, 1 x 3g.20gb"),
        ("all-1g.10gb", "4 x 1g.10gb"),
        ("all-1g.5gb.me", "1 x 1g.5gb+me"),
        ("all-1g.24gb.me.all", "1 x 1g.24gb+me.all"),
        ("all-1g.24gb-me", "1 x 1g.24gb-me"),
    ],
)
def test_a_stock_layout_follows_from_the_gpus_profiles(name, wanted):
    assert str(stock_layout(name).entries[0].wanted_of(EMPTY)) == wanted
