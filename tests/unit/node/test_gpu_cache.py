"""When the GPUs come from the cache, and when NVML is asked."""

import os

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.node.cache import GpuCache, without_caches
from gpu_runtime.node.model import Gpu


def uuids(settings, driver, name="all"):
    return [gpu.uuid for gpu in GpuCache(settings, driver, frozenset([name])).get(mig=False).gpus]


def test_the_cache_answers_until_it_is_refreshed(nvml, settings, driver):
    nvml("a")
    assert uuids(settings, driver) == ["a"]
    nvml("b")
    assert uuids(settings, driver) == ["a"]
    GpuCache(settings, driver, frozenset()).refresh()
    assert uuids(settings, driver) == ["b"]


def test_rows_of_another_shape_are_a_miss(nvml, settings, driver, monkeypatch):
    nvml("a")
    with monkeypatch.context() as patch:
        patch.setattr(Gpu, "_fields", tuple(map(str.upper, Gpu._fields)))
        other_version = GpuCache(settings, driver, frozenset())
    other_version.refresh()
    nvml("b")
    assert uuids(settings, driver) == ["b"]


def test_without_caches_nothing_is_read_or_written(nvml, settings, driver):
    nvml("a")
    uuids(settings, driver)
    nvml("b")
    assert uuids(without_caches(settings), driver) == ["b"]
    assert uuids(settings, driver) == ["a"]


def test_an_old_answer_covers_for_nvml_but_not_for_our_bug(nvml, settings, driver):
    def expire():
        os.utime(f"{settings.state_dir}/gpus", (0, 0))

    nvml("a", "error15")
    assert uuids(settings, driver) == ["a", ""]
    expire()
    nvml("a", "b", at_start="error9")
    assert uuids(settings, driver) == ["a", ""]
    expire()
    nvml("a", "b", at_start="bug")
    assert uuids(settings, driver, "0") == ["a", ""]
    with pytest.raises(Refusal, match="KeyError"):
        uuids(settings, driver, "1")
