"""Setting and deleting keys in JSON and TOML text."""

import json

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_runtime.base.errors import Refusal
from gpu_runtime.install.engines import keypath
from gpu_runtime.install.engines.document import parse_document
from gpu_runtime.install.engines.syntax import JSON, TOML

KEY = ("a", "b.c", "new")
VALUE = {"x": "y", "options": {"z": True}}


def document(syntax, text):
    return parse_document("file", syntax, text.encode())


@pytest.mark.parametrize(
    "text",
    [
        '[a."b.c".old]\nk = 1\n\n# about z\n[z]\nk = 2\n',
        "[a]\r\n  [a.'b.c']\r\n    k = 1 # why\r\n",
        '[a."b.c".old]\nk = 1\n[z]\n[a.other]\nk = 2\n',
        '[a]\n"b.c".old.k = 1\n',
        "[a]\nno_final_newline = 1",
        'a . "b.c" . old = 1\n',
        'a = {"b.c" = {old = 1}} # inline\n',
        's = """\n[a."b.c".new]\n""""\nt = \'\'\'#[\'\'\'\nl = [\n  [1], # ]\n]\n',
        '[[list]]\nk = 1\n[[list]]\nk = 2\n[a."b.c"]\nwhen = 1979-05-27T07:32:00Z\n',
    ],
)
def test_a_toml_table_comes_and_goes_without_a_trace(text):
    before = document(TOML, text)
    after = before.with_value(KEY, VALUE)
    assert tomlkit.parse(after.text).unwrap() == keypath.with_value(before.data, KEY, VALUE)
    assert after.with_value(KEY, None).text == text


@pytest.mark.parametrize(
    "text",
    [
        '{"a": {"b.c": {"old": [1, 2]}}}',
        '{\r\n\t"a": {\r\n\t\t"b.c": {}\r\n\t},\r\n\t"n": 1.5\r\n}\r\n',
        '{\n  "s": "}\\"é",\n  "a": {\n    "b.c": {\n      "old": null\n    }\n  }\n}',
    ],
)
def test_a_json_member_comes_and_goes_without_a_trace(text):
    after = document(JSON, text).with_value(KEY, VALUE)
    assert json.loads(after.text) == keypath.with_value(json.loads(text), KEY, VALUE)
    assert after.with_value(KEY, None).text == text


def test_new_json_is_indented_like_the_rest():
    after = document(JSON, '{\n\t"a": 1\n}\n').with_value(("b", "c"), 1)
    assert after.text == '{\n\t"a": 1,\n\t"b": {\n\t\t"c": 1\n\t}\n}\n'


def test_a_changed_toml_value_keeps_its_comment():
    after = document(TOML, "[t]\nk   = 'old'  # why").with_value(("t",), {"k": "new", "n": 1})
    assert after.text == "[t]\nk   = 'new'  # why\nn = 1"


def test_a_new_table_does_not_capture_keys_that_are_commented_out():
    after = document(TOML, "[t]\na = 1\n#b = 2\n\n# About u.\n[u]\n").with_value(("t", "new"), {"k": 1})
    assert after.text == "[t]\na = 1\n#b = 2\n\n# About u.\n[u]\n\n[t.new]\nk = 1\n"


def test_a_new_toml_value_is_indented_like_its_neighbours_and_parts_no_comment_from_its_table():
    after = document(TOML, "[t]\r\n\ta = 1\r\n\r\n# About u.\r\n[u]\r\n").with_value(("t", "b"), 2)
    assert after.text == "[t]\r\n\ta = 1\r\n\tb = 2\r\n\r\n# About u.\r\n[u]\r\n"


def test_deleting_a_toml_table_keeps_the_comments_in_and_below_it():
    text = "[t.old]\n\n  [t.new]\n  # mine\n  k = 1\n  [t.new.options]\n  z = 1\n\n# About u.\n[u]\n"
    assert (
        document(TOML, text).with_value(("t", "new"), None).text == "[t.old]\n  # mine\n\n# About u.\n[u]\n"
    )


@pytest.mark.parametrize(
    "text", ["[t.sub]\nk = 1\n", "t.other = 1\n[u]\n", "[t] # why\n[t.sub]\n", "[t]\n[t.sub]\n", "[t]\n"]
)
def test_a_toml_value_comes_and_goes_without_a_trace(text):
    assert document(TOML, text).with_value(("t", "k"), 1).with_value(("t", "k"), None).text == text


def test_a_header_that_an_earlier_release_put_above_a_subtable_goes_with_its_value():
    text = "[a]\n  x = 1\n\n[a.b]\n  y = 2\n\n[a.b.theirs]\n  k = 1\n"
    after = document(TOML, text).with_value(("a", "b", "y"), None).with_value(("a", "x"), None)
    assert tomlkit.parse(after.text).unwrap() == {"a": {"b": {"theirs": {"k": 1}}}}
    assert after.text.strip() == "[a.b.theirs]\n  k = 1"


NAMES = st.sampled_from(["a", "b", "c.d", "é f"])
TABLES = st.dictionaries(
    NAMES,
    st.recursive(
        st.booleans() | st.text('a"\\#[]{}\n', max_size=4),
        lambda inner: st.dictionaries(NAMES, inner, max_size=3),
        max_leaves=8,
    ),
)


@settings(max_examples=150, deadline=None, database=None, derandomize=True)
@given(TABLES, st.lists(NAMES, max_size=3), st.sampled_from([1, VALUE]), st.booleans())
def test_any_new_key_can_be_set_and_deleted(data, parents, value, as_json):
    while not isinstance(keypath.get(data, tuple(parents)), dict | None) or any(
        not isinstance(keypath.get(data, tuple(parents[:length])), dict | None)
        for length in range(len(parents))
    ):
        parents.pop()
    key = (*parents, "new")
    before = document(JSON, json.dumps(data, indent=1)) if as_json else document(TOML, tomlkit.dumps(data))
    after = before.with_value(key, value)
    assert after.data == keypath.with_value(data, key, value)
    assert dict(keypath.leaves(after.with_value(key, None).data)) == dict(keypath.leaves(data))


@pytest.mark.parametrize(
    ("syntax", "text", "words"),
    [
        (JSON, '{\n"a": 1,\n}', "line 2: a comma follows the last item"),
        (JSON, '{\n// note\n"a": 1}', "line 2: it has a comment"),
        (JSON, "{\n'a': 1}", "line 2: strings need plain double quotes"),
        (JSON, '{\n\u00a0"a": 1}', "line 2: .*U\\+00A0 in place of a plain space"),
        (JSON, '{"a": 1,\n"a": 2}', '"a" is set twice'),
        (JSON, '{"a": 1', "line 1: the file ends"),
        (JSON, "\n[]", "the file must hold one object"),
        (JSON, "[" * 100_000, "nested too deeply"),
        (TOML, "[t]\nk = 1\nk = 2\nn = 3\n", "line 3: .*already exists"),
        (TOML, "[t]\r\nk = 1\r\n[u]\r\n[t]\r\nn = 3\r\n", "line 4: .*already exists"),
        (TOML, "```toml\na = 1\n```\n", "line 1: "),
        (TOML, "a = 1\nb = yes\n", "line 2: "),
        (TOML, 'a = 1\n\n[t\nb = "x"\n', "line 3: "),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_invalid_file_is_refused_with_its_line_and_cause(syntax, text, words):
    with pytest.raises(Refusal, match=words):
        document(syntax, text)
