"""TRANSITIONAL: see the map in __init__.py."""

# ruff: noqa
from tests.harness.ways_in import *
from tests.harness.ways_in import BY_OUR_WAYS as ENTRANCES
