"""What Jetson's CSV files give to containers, and what they cannot."""

import os

import pytest

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal
from gpu_runtime.linux.confined import Root
from gpu_runtime.node.driver.search import Search
from gpu_runtime.node.platforms import tegra
from gpu_runtime.node.platforms.tegra_csv import find_listed, parse_csv

LIST = "etc/nvidia-container-runtime/host-files-for-container.d/drivers.csv"


@pytest.fixture
def find(settings, tmp_path, write):
    """Gives the paths that a list puts in a container, and its problems."""
    for path in ("opt/sdk/a.bin", "opt/sdk/b.bin", "opt/sdk/c.txt", "run/secret", "usr/lib/x", "opt/open/x"):
        write(path, "")
    (tmp_path / "opt/open").chmod(0o777)
    os.mkfifo(tmp_path / "opt/fifo")
    for name, target in {
        "chain": "link",
        "link": "/opt/sdk/a.bin",
        "alias": "sdk",
        "out": "../../../../etc/passwd",
        "sly": "/run/secret",
        "top": "/",
    }.items():
        (tmp_path / "opt" / name).symlink_to(target)

    def find(text, **changes):
        write(LIST, text)
        (tmp_path / LIST).chmod(changes.pop("mode", 0o644))
        with Root(str(tmp_path)) as root:
            driver, (_, problems) = find_listed(Search(root), settings._replace(**changes), every_file=False)
        paths = {file.path for file in driver.files} | {path for path, _ in driver.links}
        return " ".join(sorted(path.removeprefix("/opt/") for path in paths - {f"/{LIST}"})), " ".join(
            problems
        )

    return find


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("lib, /a\nsym,/b", ["lib /a", "sym /b"]),
        ("lib,\t/a \r\n\r\n# a comment, with a comma\r\n  dir , /b/ # why\r\n", ["lib /a", "dir /b"]),
        ("lib, //lib/a,b c", ["lib /lib/a,b c"]),
        (
            "dev, nvmap\ndev, /dri/card*\ndev, /dev/fb0",
            ["dev /dev/nvmap", "dev /dev/dri/card*", "dev /dev/fb0"],
        ),
    ],
)
def test_lines_are_read_as_people_write_them(text, lines):
    problems = []
    assert [
        f"{line.kind} {line.path}" for line in parse_csv(text, "x.csv", problems)
    ] == lines and not problems


@pytest.mark.parametrize(
    "line", ["lib /a", "file, /a", "lib,", "lib, a", "dev, ../etc/a", "lib, /a\x1b[2J", "lib, /a\0"]
)
def test_a_bad_line_is_named_and_skipped(line):
    problems = []
    assert len(parse_csv(f"lib, /good\n{line}", "x.csv", problems)) == 1
    assert problems[0].startswith("line 2 of x.csv is skipped") and problems[0].isprintable()


@pytest.mark.parametrize(
    ("text", "paths", "problem"),
    [
        ("lib, /opt/absent\ndir, /opt/absent\nsym, /opt/absent*", "", ""),
        ("lib, /opt/s?k/*.bin", "sdk/a.bin sdk/b.bin", ""),
        ("\ufefflib, /opt/sdk/a.bin\r\n", "sdk/a.bin", ""),
        ("sym, /opt/chain", "chain sdk/a.bin", ""),
        ("sym, /opt/alias\nlib, /opt/sdk/a.bin", "alias/a.bin sdk/a.bin", ""),
        ("dir, /opt/sdk\nlib, /opt/sdk/a.bin", "sdk", ""),
        ("lib, /opt/sdk/a.bin,", "", "only one comma"),
        ("sym, /opt/out", "", ""),
        ("lib, /run/secret", "", "is in /run"),
        ("sym, /opt/sly", "", "is in /run"),
        ("lib, /opt/fifo", "", "not a regular file"),
        ("dir, /", "", "main directories"),
        ("dir, /opt/top", "", "main directories"),
        ("dir, /usr/lib", "", "main directories"),
        ("dir, /opt/open", "", "other than root"),
    ],
)
def test_what_a_line_gives(find, text, paths, problem):
    found, problems = find(text)
    assert found == paths and problem in problems and bool(problem) == bool(problems)


@pytest.mark.parametrize(
    ("pattern", "is_ignored"), [("**/ch*", True), ("/opt/chai?", True), ("/*", False), ("chain", False)]
)
def test_links_can_be_ignored(find, pattern, is_ignored):
    assert ("chain" not in find("sym, /opt/chain", csv_ignore_patterns=(pattern,))[0]) == is_ignored


@pytest.mark.parametrize(
    ("text", "changes", "words"),
    [
        ("", {"mode": 0o666}, "every user may write"),
        ("", {"csv_files": ("/absent.csv",)}, "No such file"),
        ("l\0i\0b\0", {}, "save the file as UTF-8"),
        ("#" * (limits.CSV_BYTES + 1), {}, "256 KiB"),
        ("lib, /a\n" * (limits.CSV_PATHS + 1), {}, "4096 paths"),
    ],
    ids=["writable", "absent", "utf-16", "large", "long"],
)
def test_a_list_that_cannot_be_trusted_is_refused(find, text, changes, words):
    with pytest.raises(Refusal) as raised:
        find(text, **changes)
    assert raised.value.code == "node.bad-csv" and words in str(raised.value)


def test_a_file_that_comes_to_match_a_glob_is_found_despite_the_cache(find, settings, write, tmp_path):
    find("lib, /opt/sdk/*.new")
    os.utime(tmp_path / "opt/sdk", (0, 0))
    before = tegra.PLATFORM.find_driver(settings)
    assert tegra.PLATFORM.find_driver(settings) == before
    write("opt/sdk/d.new", "")
    assert [file.path for file in tegra.PLATFORM.find_driver(settings).files if file not in before.files] == [
        "/opt/sdk/d.new"
    ]
