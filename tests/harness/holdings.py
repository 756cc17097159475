"""TRANSITIONAL: see the map in __init__.py."""

# ruff: noqa
from tests.harness.inspection import *
