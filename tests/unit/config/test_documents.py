import runpy

import pytest
import yaml

from gpu_runtime.config import documents

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.fixture(params=["libyaml", "python"])
def load_yaml(request, monkeypatch):
    if request.param == "python":
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    return runpy.run_path(documents.__file__)["load_yaml"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", None),
        ("# only a comment\n", None),
        ("---\na: 1", {"a": 1}),
        ("\ufeffa: 1\r\nb: 2\r\n", {"a": 1, "b": 2}),
        ("[1:0, -1:30:00, 1:30.5, !!int 1:0]", ["1:0", "-1:30:00", "1:30.5", "1:0"]),
        ("[60, -1, 0x10, 2.5]", [60, -1, 16, 2.5]),
        pytest.param("1" + ":1" * 5000, "1" + ":1" * 5000, id="many-colons"),
        ("a: &x [1]\nb: *x", {"a": [1], "b": [1]}),
        ("a: {k: 1}\nb: {k: 2}\nk: k", {"a": {"k": 1}, "b": {"k": 2}, "k": "k"}),
    ],
)
def test_documents(load_yaml, text, value):
    assert load_yaml(text.encode()) == value


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a: 1\nb: 2\na: 3\n", "line 3: a is already set on line 1"),
        (b"a:\n\tb: 1\n", "line 2: it has a tab"),
        (b"a: b: c #\tcomment\n", "line 1: mapping values"),
        (b"a: 1\n---\nb: 2\n", "line 2: expected a single document"),
        (b"a: &x [*x]", "an alias refers to something that contains it"),
        (b"a: *x", "undefined alias"),
        (b"a: 1\n# caf\xe9\n", "line 2 is not UTF-8"),
        (b"\xef\xbb\xbfa: 1\n\xe9", "line 2 is not UTF-8"),
        ("a: 1".encode("utf-16-le"), "not UTF-8"),
        ("a: 1".encode("utf-16"), "not UTF-8 text; save the file as UTF-8"),
        ("a: 1".encode("utf-32"), "not UTF-8"),
        (b"a: \x07", "unacceptable character"),
        (b"a: !!python/name:os.getcwd", "could not determine a constructor"),
        (b"a: !!bool maybe", "does not fit the type"),
        (b"a: !!timestamp soon", "does not fit the type"),
        (b"a: !!int ''", "does not fit the type"),
        pytest.param(b"[" * 1000, "nested more than", id="deep"),
        pytest.param(ALIAS_BOMB.encode(), "with aliases expanded", id="alias-bomb"),
    ],
)
def test_errors_name_the_cause(load_yaml, data, cause):
    with pytest.raises(ValueError, match=cause):
        load_yaml(data)
