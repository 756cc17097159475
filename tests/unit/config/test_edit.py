import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.edit import with_values
from gpu_runtime.config.keys import KEYS
from gpu_runtime.config.settings import Settings
from tests.harness import REPOSITORY

RUNTIMES, IMEX = {"runtimes": ("crun",)}, {"features.imex": "ignore"}


@pytest.mark.parametrize(
    ("before", "values", "after"),
    [
        ("version: 1", RUNTIMES, "version: 1\nruntimes: [crun]\n"),
        ("# caf\u00e9\nruntimes: runc  # why\n", RUNTIMES, "# caf\u00e9\nruntimes: [crun]  # why\n"),
        ("runtimes:\n- a\n- b\n# next\nversion: 1\n", RUNTIMES, "runtimes: [crun]\n# next\nversion: 1\n"),
        ("# about\n#runtimes: [a]\nversion: 1\n", RUNTIMES, "# about\nruntimes: [crun]\nversion: 1\n"),
        ("log-file:\nversion: 1\n", {"log-file": "/a"}, "log-file: /a\nversion: 1\n"),
        ("version: 1\r\n", IMEX, "version: 1\nfeatures:\n  imex: ignore\n"),
        ("features:\n    gds: allow\n", IMEX, "features:\n    imex: ignore\n    gds: allow\n"),
        ("features:\n  #imex: allow\n", IMEX, "features:\n  imex: ignore\n"),
        ("features: {imex: allow}\n", IMEX, "features: {imex: ignore}\n"),
        ("features.imex: allow\n", IMEX, "features.imex: ignore\n"),
    ],
)
def test_only_the_value_changes(before, values, after):
    assert with_values("config.yaml", before.encode(), values).decode() == after


def test_the_samples_keys_are_set_where_they_are_explained():
    sample = (REPOSITORY / "config/config.yaml").read_bytes()
    values = {name: default for name, key in KEYS.items() if (default := getattr(Settings(), key.field))}
    assert with_values("config.yaml", sample, values).count(b"\n") == sample.count(b"\n")


@pytest.mark.parametrize("text", ["{version: 1}", "features: {gds: allow}", "version: 1\n...\n"])
def test_a_layout_that_has_no_place_for_a_line_is_refused(text):
    with pytest.raises(Refusal, match=r"by hand: features\.imex: ignore"):
        with_values("config.yaml", text.encode(), IMEX)
