import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.base.flags import Flag, HelpWanted, parse

FLAGS = [
    Flag("output o"),
    Flag("set", "list"),
    Flag("quiet q", "switch", variable="QUIET_FOR_TEST"),
    Flag("user", "optional"),
    Flag("csv", refused="there is no Tegra"),
]
UNSET = {"output": None, "set": [], "quiet": False, "user": None, "csv": None}


@pytest.mark.parametrize(
    ("line", "values", "operands"),
    [
        ("--output a -output=b", {"output": "b"}, []),
        ("--set a x --set=b", {"set": ["a", "b"]}, ["x"]),
        ("-qofile", {"quiet": True, "output": "file"}, []),
        ("--quiet=F -", {}, ["-"]),
        ("--user x", {"user": ""}, ["x"]),
        ("x -- --quiet", {}, ["x", "--quiet"]),
    ],
)
def test_flags_are_read_as_go_and_glibc_read_them(line, values, operands):
    assert parse("tool", FLAGS, line.split()) == (UNSET | values, operands)


def test_a_verb_can_end_the_flags():
    assert parse("tool", FLAGS, ["verb", "-q"], stop=True) == (UNSET, ["verb", "-q"])


def test_a_variable_stands_in_for_a_flag(monkeypatch):
    monkeypatch.setenv("QUIET_FOR_TEST", "1")
    assert [parse("tool", FLAGS, line)[0]["quiet"] for line in ([], ["-q=0"])] == [True, False]


@pytest.mark.parametrize(
    ("argument", "code"),
    [
        ("--qo", "unknown-flag"),
        ("-o", "missing-value"),
        ("-q=x", "bad-value"),
        ("--csv=a", "unsupported-flag"),
    ],
)
def test_a_mistake_is_refused_with_a_code(argument, code):
    with pytest.raises(Refusal) as caught:
        parse("tool", FLAGS, [argument])
    assert caught.value.code == f"command.{code}"


def test_help_lists_the_flags_that_work():
    with pytest.raises(HelpWanted, match=r"--output, -o VALUE\n  --set VALUE\n  --quiet, -q\n  --user$"):
        parse("tool", FLAGS, ["-h"])
