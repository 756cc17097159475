"""A service goes on through a log that cannot be written, and through clients that hold its threads."""

import os
import subprocess

import grpc
import pytest

from gpu_runtime.base import limits
from tests.harness.waiting import wait_for_value
from tests.services.kubelet import COMMAND, GPU


@pytest.fixture(params=["a full disk", "a pipe with no reader"])
def broken_log(request):
    if request.param == "a full disk":
        fd = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, fd = os.pipe()
        os.close(reader)
    yield fd
    os.close(fd)


def test_a_service_outlives_a_log_that_cannot_be_written(node, kubelet, broken_log):
    environment = os.environ | {"GPU_RUNTIME_CONFIG": str(node.config)}
    plugin = subprocess.Popen(
        [*COMMAND, "--plugin-dir", kubelet.directory], env=environment, stderr=broken_log
    )
    try:
        wait_for_value(lambda: plugin.poll() or kubelet.capacity(), {GPU: 8})
        assert kubelet.allocate([node.gpus[0].uuid]).envs["NVIDIA_VISIBLE_DEVICES"] == node.gpus[0].uuid
    finally:
        plugin.terminate()
    assert plugin.wait(30) == 0


def test_open_streams_cannot_starve_allocate(node, kubelet, start):
    start()
    watch = kubelet.channels[GPU].unary_stream("/v1beta1.DevicePlugin/ListAndWatch")
    # The kubelet has one open already.
    streams = [watch(b"") for _ in range(limits.DEVICE_LIST_STREAMS - 1)]
    assert all(map(next, streams))

    with pytest.raises(grpc.RpcError) as refusal:
        next(watch(b""))

    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert kubelet.allocate([node.gpus[0].uuid]).envs
