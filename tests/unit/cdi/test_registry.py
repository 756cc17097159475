import json

import pytest
import yaml

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi.registry import load_registry, resolve
from gpu_runtime.cdi.schema import VERSIONS, check_spec


def spec(version="1.0.0", name="a", kind="example.com/card", edits=None, **more):
    device = {"name": name, "containerEdits": {"env": ["A=1"]} if edits is None else edits}
    return {"cdiVersion": version, "kind": kind, "devices": [device], **more}


@pytest.mark.parametrize(
    ("since", "options"),
    [
        ("0.3.0", {}),
        ("0.4.0", {"edits": {"mounts": [{"hostPath": "/a", "containerPath": "/b", "type": "bind"}]}}),
        ("0.5.0", {"edits": {"deviceNodes": [{"path": "/dev/a", "hostPath": "/dev/b"}]}}),
        ("0.5.0", {"name": "0"}),
        ("0.6.0", {"annotations": {"a": "b"}}),
        ("0.6.0", {"kind": "example.com/big.card"}),
        ("0.7.0", {"edits": {"additionalGids": [5]}}),
        ("0.7.0", {"edits": {"intelRdt": {"closID": "x"}}}),
        ("1.1.0", {"edits": {"netDevices": [{"hostInterfaceName": "a", "name": "b"}]}}),
    ],
)
def test_each_field_needs_the_version_that_brought_it(since, options):
    for version in VERSIONS:
        if VERSIONS.index(version) >= VERSIONS.index(since):
            assert check_spec(spec(version, **options))["cdiVersion"] == version
        else:
            with pytest.raises(ValueError, match=f"needs cdiVersion {since}"):
                check_spec(spec(version, **options))


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "cdiVersion is missing"),
        (spec("2.0.0"), "must be one of"),
        (spec(surprise=1), "no key 'surprise'"),
        (spec(kind="card"), "vendor.com/class"),
        (spec(name="a/b"), "device name"),
        (spec(edits={}), "containerEdits is missing or empty"),
        (spec(edits={"env": []}), "containerEdits must be at least one edit"),
        (spec(edits={"intelRdt": {"closID": ".."}}), "plain file name"),
        (spec(edits={"env": ["A"]}), "NAME=value"),
        (spec(edits={"deviceNodes": [{"path": "/dev/a", "permissions": "rx"}]}), "letters of rwm"),
        (spec(edits={"deviceNodes": [{"path": "/dev/a", "major": -1}]}), "whole number"),
        (spec(edits={"hooks": [{"hookName": "early", "path": "/h"}]}), "one of prestart"),
        (spec("1.1.0", edits={"intelRdt": {"enableCMT": True}}), "was removed"),
        (spec() | {"devices": []}, "devices is missing or empty"),
        (spec() | {"devices": spec()["devices"] * 2}, "two devices named a"),
    ],
)
def test_a_spec_that_breaks_a_rule_is_rejected_by_that_rule(document, cause):
    with pytest.raises(ValueError, match=cause):
        check_spec(document)


@pytest.fixture
def dirs(tmp_path):
    for name in ("etc", "run"):
        (tmp_path / name).mkdir()
    return tmp_path / "etc", tmp_path / "run"


def load(dirs, state=""):
    return load_registry(tuple(map(str, dirs)), str(state))


def test_the_later_directory_wins_device_by_device(dirs):
    first = spec() | {"devices": spec()["devices"] + spec(name="b")["devices"]}
    (dirs[0] / "x.json").write_text(json.dumps(first))
    (dirs[1] / "x.yaml").write_text(yaml.safe_dump(spec()))

    paths = {name: device.path for name, device in load(dirs).devices.items()}

    assert paths == {
        "example.com/card=a": str(dirs[1] / "x.yaml"),
        "example.com/card=b": str(dirs[0] / "x.json"),
    }


def test_a_broken_file_or_one_of_another_name_affects_no_other(dirs):
    (dirs[0] / "good.yaml").write_bytes(
        b"\xef\xbb\xbf" + yaml.safe_dump(spec()).replace("\n", "\r\n").encode()
    )
    (dirs[0] / "broken.json").write_text("{")
    (dirs[0] / "good.yaml.bak").write_text(yaml.safe_dump(spec()))

    registry = load(dirs)

    assert list(registry.devices) == ["example.com/card=a"]
    assert "not valid JSON" in registry.broken[str(dirs[0] / "broken.json")]


def test_a_comment_in_a_json_spec_is_shown_as_the_cause(dirs):
    (dirs[0] / "x.json").write_text("// mine\n" + json.dumps(spec(), indent=2))
    assert "in '// mine'" in load(dirs).broken[str(dirs[0] / "x.json")]


def test_a_files_common_edits_come_once_and_first(dirs):
    both = spec(containerEdits={"env": ["COMMON=1"]})
    both["devices"] += spec(name="b", edits={"env": ["B=1"]})["devices"]
    (dirs[0] / "x.json").write_text(json.dumps(both))

    edits = resolve(load(dirs), ("example.com/card=b", "example.com/card=a"))

    assert [f"{name}={value}" for name, value, _ in edits.env] == ["COMMON=1", "B=1", "A=1"]


def test_a_mig_device_needs_no_quotes_around_its_name(dirs):
    (dirs[0] / "x.yaml").write_text(yaml.safe_dump(spec(name="NAME")).replace("NAME", "1:0"))
    assert list(load(dirs).devices) == ["example.com/card=1:0"]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("card", "plan.bad-cdi-name"),
        ("example.com/card=a", "plan.cdi-conflict"),
        ("example.com/card=b", "plan.unknown-cdi-device"),
    ],
)
def test_a_name_that_stands_for_nothing_is_refused_with_a_code(dirs, name, code):
    for file in ("x.json", "y.json"):
        (dirs[0] / file).write_text(json.dumps(spec()))
    with pytest.raises(Refusal) as caught:
        resolve(load(dirs), (name,))
    assert caught.value.code == code


def test_the_cache_follows_the_files(dirs, tmp_path):
    (dirs[0] / "x.json").write_text(json.dumps(spec()))
    assert list(load(dirs, tmp_path / "state").devices) == ["example.com/card=a"]

    (dirs[0] / "x.json").write_text(json.dumps(spec(name="other")))
    assert list(load(dirs, tmp_path / "state").devices) == ["example.com/card=other"]


@pytest.mark.parametrize(
    ("kind", "is_parsed"),
    [("example.com/card", True), ("\\u0065xample.com/card", True), ("other.org/card", False)],
)
def test_a_start_parses_a_large_spec_only_if_it_may_define_what_is_wanted(tmp_path, kind, is_parsed):
    (tmp_path / "large.json").write_text(json.dumps(spec(kind="KIND")).replace("KIND", kind).ljust(300_000))

    assert bool(load_registry((str(tmp_path),), wanted=("example.com/card=a",)).specs) == is_parsed
    assert load_registry((str(tmp_path),)).specs
