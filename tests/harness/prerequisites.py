"""What a test does when the machine lacks something: skip, or in CI fail, where a skip would go unseen."""

import os
from pathlib import Path

import pytest

from tests.harness import REPOSITORY

# Our own files in other programs' formats. Every check of a format runs on these.
FIXTURES = REPOSITORY / "tests/fixtures"
# Files from real machines, and the standards' own schemas. They are not ours to distribute.
SHARED = Path(os.environ.get("GPU_RUNTIME_TEST_SHARED", REPOSITORY.parent / "shared"))


def lacking(reason):
    """End the test for want of something that a developer's machine may lack, but CI must have."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must be able to run this test, but {reason}", pytrace=False)
    pytest.skip(reason)


def shared_path(relative):
    """A path in SHARED. Without it the test skips, even in CI, so it must have a twin that reads FIXTURES."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is absent")
    return path
