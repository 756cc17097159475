import shutil

import pytest

from tests.harness.compiler import compile_library
from tests.harness.prerequisites import lacking


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Has the SONAME libanswer.so.1, and needs libc."""
    if not shutil.which("cc"):
        lacking("cc is not installed")
    path = tmp_path_factory.mktemp("lib") / "libanswer.so.1.2"
    return compile_library(path, "libanswer.so.1", "int getpid(void); int answer(void) { return getpid(); }")
