"""Past each limit there is a clear refusal, and up to it the work is linear. Work is counted, not timed."""

import json
import os
import re
import sys
import tracemalloc
from unittest import mock

import pytest

from gpu_runtime.base import fastjson, limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi.edits import from_cdi
from gpu_runtime.cdi.read import read_spec
from gpu_runtime.cdi.schema import check_spec
from gpu_runtime.config import documents
from gpu_runtime.config.load import read_config
from gpu_runtime.config.parse import parse_config
from gpu_runtime.config.settings import Settings
from gpu_runtime.container.inspect import inspect_image
from gpu_runtime.container.linker.library_dirs import library_volumes, make_soname_links
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.confined import Root
from gpu_runtime.oci import spec as specs
from gpu_runtime.oci.apply import apply_edits, sort_mounts
from gpu_runtime.oci.bundle import Bundle, load_bundle
from gpu_runtime.oci.cmdline import parse_call
from gpu_runtime.oci.container import Container
from gpu_runtime.oci.editor import RECORD, Editor, take_back
from gpu_runtime.oci.state import parse_state, state_bytes
from gpu_runtime.plan.image import Image, Volume
from gpu_runtime.request.ids import parse_ids, split_list
from gpu_runtime.request.model import Requirement
from gpu_runtime.request.requirements import Facts, read_requirements, satisfying_alternative
from tests.harness import REPOSITORY


def cdi_spec(edits):
    return {
        "cdiVersion": "1.1.0",
        "kind": "example.com/card",
        "devices": [{"name": "a", "containerEdits": edits}],
    }


def written(path, text):
    path.write_text(text)
    return str(path)


def nested(depth):
    return "[" * depth + "]" * depth


def bundle_of(directory, text):
    return load_bundle(os.path.dirname(written(directory / "config.json", text)))


def state_on_stdin(directory, size):
    path = written(directory / "state", '{"pid": 1, "bundle": "/"}'.ljust(size))
    with open(path) as stdin, mock.patch("sys.stdin", stdin), mock.patch("os.isatty", return_value=False):
        return parse_state(state_bytes())


def cdi_file(directory, text):
    return read_spec(written(directory / "spec.yaml", text))


def aliased_values(count):
    """The outer list, a list of 999 repeated by alias, and single values for the rest."""
    repeats, rest = divmod(count - 1, 1000)
    return f"[&a [{'x,' * 999}], {'*a,' * (repeats - 1)} {'x,' * rest}]"


def aliased_text(length):
    repeats, rest = divmod(length, 4096)
    return f"[&a {'x' * 4096}, {'*a,' * (repeats - 1)} '{'x' * rest}']"


def aliased_depth(depth):
    return f"[&a {nested(depth // 2)}, {'[' * (depth - depth // 2 - 1)}*a{']' * (depth - depth // 2 - 1)}]"


def through_links(directory, count):
    top = directory / str(count)
    top.mkdir()
    (top / "0").touch()
    for number in range(count):
        (top / str(number + 1)).symlink_to(str(number))
    with Root(str(top)) as root:
        return root.locate(f"/{count}")


def as_yaml(make):
    return lambda _, size: documents.load_yaml(make(size).encode())


# A limit, how to read an input of a given size, and what the refusal says after the limit's number.
READERS = {
    "config.json's size": (limits.SPEC_BYTES, lambda at, size: bundle_of(at, "{}".ljust(size)), "bytes"),
    "config.json's depth": (
        limits.NESTING,
        lambda at, size: bundle_of(at, f'{{"a":{nested(size - 1)}}}'),
        "levels",
    ),
    "config.json's values": (
        limits.JSON_VALUES,
        lambda at, size: bundle_of(at, f'{{"a":[{"0," * (size - 2)}0]}}'),
        "values",
    ),
    "config.json's size with a grant": (
        limits.SPEC_BYTES,
        lambda _, size: Bundle("/", "config.json", {"a": "x" * (size - len('{"a":""}\n'))}).encode(),
        "bytes",
    ),
    "a hook's state": (limits.SPEC_BYTES, state_on_stdin, "bytes"),
    "config.json's env": (
        limits.SPEC_LIST_ITEMS,
        lambda _, size: specs.read_request_input({"process": {"env": ["A=1"] * size}}),
        "items",
    ),
    "config.json's mounts": (
        limits.SPEC_LIST_ITEMS,
        lambda _, size: specs.read_request_input({"mounts": [{}] * size}),
        "items",
    ),
    "a CDI spec's size": (
        limits.CDI_SPEC_BYTES,
        lambda at, size: cdi_file(at, json.dumps(cdi_spec({"env": ["A=1"]})).ljust(size)),
        "bytes",
    ),
    "a CDI spec's list": (
        limits.SPEC_LIST_ITEMS,
        lambda _, size: check_spec(cdi_spec({"env": ["A=1"] * size})),
        "items",
    ),
    "the configuration's size": (
        limits.CONFIG_BYTES,
        lambda at, size: read_config(written(at / "config.yaml", "#" * size)),
        "bytes",
    ),
    "the configuration's list": (
        limits.REQUEST_ITEMS,
        lambda _, size: parse_config("config.yaml", f"library-dirs: [{'/a,' * size}]".encode()),
        "items",
    ),
    "YAML's depth": (limits.NESTING, as_yaml(nested), "levels"),
    "YAML's depth by alias": (limits.NESTING, as_yaml(aliased_depth), "levels"),
    "YAML's values by alias": (limits.YAML_VALUES, as_yaml(aliased_values), "values"),
    "YAML's text by alias": (limits.YAML_CHARACTERS, as_yaml(aliased_text), "characters"),
    "a request": (limits.REQUEST_ITEMS, lambda _, size: split_list(",".join("0" * size), "it"), "items"),
    "requirements": (
        limits.REQUIREMENT_BYTES,
        lambda _, size: read_requirements({"NVIDIA_REQUIRE_A": "x" * (size - 16)}, Settings(), []),
        "bytes",
    ),
}


@pytest.mark.parametrize(("limit", "read", "unit"), READERS.values(), ids=READERS)
def test_input_is_read_up_to_its_limit_and_refused_past_it(tmp_path, limit, read, unit):
    read(tmp_path, limit)
    with pytest.raises((Refusal, ValueError), match=f"{limit} {unit}") as refusal:
        read(tmp_path, limit + 1)
    assert len(str(refusal.value)) < 400


@pytest.mark.parametrize(
    "text", [nested(100_000), aliased_values(2 * limits.YAML_VALUES)], ids=["depth", "aliases"]
)
def test_the_yaml_limits_hold_for_the_configuration_and_for_cdi_specs(tmp_path, text):
    # Some builds of libyaml meet a depth limit of their own first, as they read ahead.
    cause = "more than|maximum nesting depth"
    with pytest.raises(Refusal, match=cause):
        parse_config("config.yaml", text.encode())
    with pytest.raises(ValueError, match=cause):
        cdi_file(tmp_path, text)


def test_a_path_in_an_image_may_have_only_so_many_links(tmp_path):
    assert through_links(tmp_path, limits.LINKS_IN_A_PATH)[0] == "/0"
    with pytest.raises(OSError, match="Too many levels"):
        through_links(tmp_path, limits.LINKS_IN_A_PATH + 1)


def test_an_images_text_file_past_the_limit_counts_as_unreadable(tmp_path):
    (tmp_path / "etc").mkdir()
    with Root(str(tmp_path)) as root:
        text = "#" * limits.IMAGE_TEXT_BYTES
        (tmp_path / "etc/ld.so.conf").write_text(text)
        assert inspect_image(root, [], {}).linker_conf == text
        (tmp_path / "etc/ld.so.conf").write_text(text + "#")
        assert inspect_image(root, [], {}).linker_conf is None


def test_an_images_directory_past_the_limit_is_not_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_DIRECTORY_ENTRIES", 2)
    with Root(str(tmp_path)) as root, root.directory("/") as directory:
        for name in "ab":
            (tmp_path / name).touch()
        assert root.names("/") == ["a", "b"]
        (tmp_path / "c").touch()
        with pytest.raises(OSError, match="more than 2 entries"):
            directory.names()


def test_a_record_cannot_bring_back_more_than_a_list_may_hold():
    editor = Editor({"mounts": [{}] * limits.SPEC_LIST_ITEMS})
    editor.finish()
    editor.spec[RECORD]["displaced"] = [["mounts", 0, {}]] * 2
    with pytest.raises(Refusal, match="cannot be taken back"):
        take_back(editor.spec)


def test_the_manual_states_every_limit():
    rows = re.findall(
        r"^\| .+ \| (.+) \| .+ \| `(\w+)` \|$", (REPOSITORY / "docs/reference/limits.md").read_text(), re.M
    )
    stated = {name: amount for amount, name in rows}
    for name, value in vars(limits).items():
        if name.isupper() and name not in ("KIB", "MIB"):
            assert stated[name] in (
                f"{value:,}",
                f"{value // limits.KIB} KiB",
                f"{value // limits.MIB:,} MiB",
            )


def steps(work):
    """How many calls it makes, to Python and to C."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def assert_linear(prepare):
    """`prepare(size)` gives the work. Four times the size would take sixteen times the steps if it were quadratic."""
    prepare(1)()  # imports are not work
    assert steps(prepare(800)) < 5 * steps(prepare(200))


class Item(dict):
    """Searching a list for one counts as a step for each comparison."""

    __hash__ = None

    def __eq__(self, other):
        return dict.__eq__(self, other)


def crowded_spec(size):
    numbers = range(size)
    return {
        "process": {"env": [f"V{n}=old" for n in numbers], "user": {"additionalGids": list(numbers)}},
        "mounts": [{"destination": f"/m/{n}"} for n in numbers],
        "hooks": {"poststop": [Item(path=f"/old/{n}") for n in numbers]},
        "linux": {
            "devices": [{"path": f"/dev/d{n}"} for n in numbers],
            "resources": {"devices": [Item(allow=False, minor=n) for n in numbers]},
        },
    }


CDI_ITEMS = {
    "env": lambda n: f"V{n}=new",
    "mounts": lambda n: {"hostPath": "none", "containerPath": f"/m/{n}", "type": "tmpfs"},
    "deviceNodes": lambda n: {"path": f"/dev/d{n}", "type": "c", "major": 400, "minor": n},
    "hooks": lambda n: {"hookName": "poststop", "path": f"/new/{n}"},
    "netDevices": lambda n: {"hostInterfaceName": f"eth{n}", "name": f"net{n}"},
    "additionalGids": lambda n: 100_000 + n,
}


def edit_and_take_back(spec, edits):
    editor = Editor(spec)
    entry = check_spec(cdi_spec(edits))["devices"][0]["containerEdits"]
    apply_edits(editor, from_cdi(entry, "spec"), Container("", started_by_real_root=True))
    sort_mounts(editor)
    editor.finish()
    assert take_back(spec)


@pytest.mark.parametrize("field", CDI_ITEMS)
def test_cdi_edits_take_linear_work(field):
    def prepare(size):
        spec = crowded_spec(size)
        return lambda: edit_and_take_back(spec, {field: [CDI_ITEMS[field](n) for n in range(size)]})

    assert_linear(prepare)


def test_tens_of_thousands_of_edits_are_made_and_taken_back():
    size = limits.SPEC_LIST_ITEMS // 2
    spec = crowded_spec(size)
    edit_and_take_back(spec, {field: list(map(CDI_ITEMS[field], range(size))) for field in ("env", "hooks")})
    assert spec == crowded_spec(size)


FACTS = Facts("12.4", "550.1", "8.0", "Tesla")
WORK = {
    "JSON": lambda size: fastjson.loads(json.dumps([{"a": [n]} for n in range(size)]).encode()),
    "YAML": lambda size: documents.load_yaml(
        "".join(f"k{n}: &a{n} [x]\nl{n}: *a{n}\n" for n in range(size)).encode()
    ),
    "ids": lambda size: parse_ids([str(n) for n in range(size)], "it"),
    "requirements": lambda size: satisfying_alternative(Requirement("R", "cuda>1,cuda<2 " * size), FACTS),
    "the command line": lambda size: parse_call(["create", *["--bundle", "b"] * size]),
}


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_parsing_takes_linear_work(work):
    assert_linear(lambda size: lambda: work(size))


def test_libraries_whose_files_are_named_unlike_their_sonames_take_linear_work(tmp_path):
    def prepare(size):
        (tmp_path / str(size)).mkdir()
        for number in range(size):
            (tmp_path / f"{size}/libfile{number}.so").touch()
        entries = [ldcache.Entry(f"libname{n}.so", f"/{size}/libname{n}.so", 3, 0) for n in range(size)]
        cache = ldcache.merge_entries(ldcache.EMPTY, entries)
        return lambda: make_soname_links(root, Image(), cache)

    with Root(str(tmp_path)) as root:
        assert_linear(prepare)


def test_a_long_line_in_an_images_linker_configuration_takes_linear_memory(tmp_path):
    line = "/a" * 5000
    image = Image(linker_conf=line, volumes={"/data": Volume("/data", "bind", True, "/srv")})
    tracemalloc.start()
    try:
        with Root(str(tmp_path)) as root:
            library_volumes(root, image)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * len(line)
