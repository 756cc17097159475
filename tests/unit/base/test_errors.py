import ast
import re

from gpu_runtime.base.errors import STEPS
from gpu_runtime.base.failure import as_refusal
from tests.harness import REPOSITORY


def test_every_refusal_code_in_the_source_starts_with_a_step():
    codes = [
        node.value.value
        for path in (REPOSITORY / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.keyword) and node.arg == "code" and isinstance(node.value, ast.Constant)
    ]
    assert len(codes) > 100
    assert [code for code in codes if not re.fullmatch(rf"({'|'.join(STEPS)})\.[a-z0-9-]+", code)] == []


def test_an_unexpected_exception_is_reported_as_our_own_fault():
    refusal = as_refusal(KeyError("x"))
    assert refusal.code == "internal.bug"
    assert "KeyError" in refusal.cause
    assert "GPU_RUNTIME_DEBUG=1" in refusal.cure
