"""TRANSITIONAL: see the map in __init__.py."""

# ruff: noqa
from tests.harness.engine_requests import *
from tests.harness.inspection import *
