"""TRANSITIONAL: see the map in __init__.py."""

# ruff: noqa
from tests.harness.forked_start import *
from tests.harness.ways_in import OUR_WAYS as WAYS
