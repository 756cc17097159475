"""The locks that keep services off each other's GPUs."""

import fcntl
import hashlib
import os
import struct

import pytest

from gpu_runtime.kubernetes.common.ownership import OWNERS, Overlap, Ownership
from gpu_runtime.node.model import Gpu

GPUS = [Gpu(index, index, f"GPU-{index}", f"0000:0{index}:00.0", "A100") for index in range(3)]


def owner(service, directory):
    return Ownership(service, str(directory), lambda gpus: {})


def test_a_third_service_shares_the_gpus_with_the_other_two(tmp_path, monkeypatch):
    monkeypatch.setitem(OWNERS, "third", "--gpus")
    owners = {service: owner(service, tmp_path) for service in OWNERS}
    for ownership, gpu in zip(owners.values(), GPUS, strict=True):
        assert ownership.acquire([gpu]) == {gpu.uuid}

    for ownership, gpu in zip(owners.values(), GPUS, strict=True):
        assert ownership.acquire(GPUS) == {gpu.uuid}
        assert ownership.problem.count("already offers") == 2
    with pytest.raises(Overlap, match=r"third already offers GPU 2 .* --gpus for third"):
        owner("gpu-dra-driver", tmp_path).acquire(GPUS[2:])


@pytest.mark.parametrize(("service", "last_bit"), [("gpu-device-plugin", 0), ("gpu-dra-driver", 1)])
def test_a_lock_is_where_the_first_release_looks_for_it(tmp_path, service, last_bit):
    owner(service, tmp_path).acquire(GPUS[:1])
    fd = os.open(tmp_path, os.O_RDONLY)
    lock = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    os.close(fd)
    offset = 2 * int(hashlib.sha256(b"gpu-0").hexdigest()[:14], 16) + last_bit
    assert struct.unpack("hhqqi4x", lock)[:4] == (fcntl.F_RDLCK, os.SEEK_SET, offset, 1)
