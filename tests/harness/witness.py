"""TRANSITIONAL: see the map in __init__.py."""

# ruff: noqa
from tests.harness.fake_runc import *
from tests.harness.fake_runc import build_fake_runc as build_witness
