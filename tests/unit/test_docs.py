"""Every page, anchor and test that the repository's text names is there."""

import re
import subprocess

import pytest

from tests.harness import REPOSITORY

FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
# A path that follows a slash is in some other tree.
MANUAL_PATH = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")


@pytest.fixture(scope="module")
def texts():
    """The text of each tracked file, by its path."""
    # The checkout may belong to a user other than the root who runs the tests.
    command = ["git", "-c", f"safe.directory={REPOSITORY}", "ls-files", "-z"]
    listing = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    if listing.returncode != 0:
        pytest.skip("this is not a git checkout")
    paths = [REPOSITORY / name for name in listing.stdout.split("\0")]
    return {path: path.read_text(errors="replace") for path in paths if path.is_file()}


def links_in(markdown):
    return RELATIVE_LINK.findall(FENCED_CODE.sub("", markdown))


def anchors_in(markdown):
    """The anchor of each heading, as GitHub spells it."""
    headings = re.findall(r"^#+ (.+)$", FENCED_CODE.sub("", markdown), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(target, anchor):
    return target.exists() and (not anchor or anchor in anchors_in(target.read_text()))


def test_every_relative_link_resolves(texts):
    broken = []
    for page in (path for path in texts if path.suffix == ".md"):
        for link in links_in(texts[page]):
            name, _, anchor = link.partition("#")
            if not resolves(page.parent / name if name else page, anchor):
                broken.append(f"{page.relative_to(REPOSITORY)}: {link}")
    assert broken == []


def test_every_page_that_a_file_names_exists(texts):
    broken = []
    for path, text in texts.items():
        if path.is_relative_to(REPOSITORY / "tests/upgrade"):
            continue  # these name the pages of earlier releases
        for mention in MANUAL_PATH.findall(text):
            name, _, anchor = mention.partition("#")
            if not resolves(REPOSITORY / name, anchor):
                broken.append(f"{path.relative_to(REPOSITORY)}: {mention}")
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in links_in((REPOSITORY / "README.md").read_text())}
    pages = {str(page.relative_to(REPOSITORY)) for page in (REPOSITORY / "docs").rglob("*.md")}
    assert pages - linked == set()


def test_the_tests_behind_the_security_guarantees_exist():
    named = set(re.findall(r"`(test_\w+\.py)`", (REPOSITORY / "SECURITY.md").read_text()))
    assert named
    assert named - {path.name for path in (REPOSITORY / "tests/containers").iterdir()} == set()
