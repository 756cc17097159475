"""The table of settings agrees with every other place that names a setting."""

import re

from gpu_runtime.config import nvidia_toml
from gpu_runtime.config.keys import KEYS
from gpu_runtime.config.parse import parse_config
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.features import FEATURES
from tests.harness import REPOSITORY


def sample_values():
    """What the sample sets once its commented defaults are live."""
    sample = (REPOSITORY / "config/config.yaml").read_text()
    return parse_config("config.yaml", re.sub(r"(?m)^( *)#(?=[a-z])", r"\1", sample).encode()).values


def test_each_field_has_a_key_of_its_own_that_is_named_like_it():
    assert [key.field for key in KEYS.values()] == list(Settings._fields)
    for name, key in KEYS.items():
        assert key.field.endswith(name.rpartition(".")[2].replace("-", "_"))


def test_the_sample_shows_every_key_with_its_default():
    shown = sample_values()
    assert set(shown) == set(KEYS), "describe each setting in config/config.yaml"
    for name, key in KEYS.items():
        # An empty default is worked out on the host.
        assert getattr(Settings(), key.field) in (shown[name], ""), name


def test_each_feature_has_a_policy():
    policies = {name: key.field for name, key in KEYS.items() if name.startswith("features.")}
    assert policies == {f"features.{name}": name.replace("-", "_") for name in (*FEATURES, "imex")}


def test_nvidias_keys_stand_for_keys_of_ours():
    assert {key.ours for key in nvidia_toml.KEYS.values() if key.ours} <= set(KEYS)
