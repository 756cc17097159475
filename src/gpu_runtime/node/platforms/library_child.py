"""A child that asks one of the host's libraries a question, and prints the answer as JSON.

Like NVML, these can hang or crash, so no lasting process loads them. `ask.ask_library` starts it.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
from ctypes import POINTER, Structure, byref, c_int, c_uint32, c_uint64, c_void_p, c_wchar, sizeof
from typing import Any
from uuid import UUID

from gpu_runtime.linux import syscalls

# The structures and numbers are those of Microsoft's d3dkmthk.h and d3dukmdt.h.
_INCLUDE_COMPUTE_ONLY = 1
_DRIVER_VERSION, _QUERY_REGISTRY = 13, 48  # KMTQUERYADAPTERINFOTYPE
_DRIVER_STORE_PATH = 2  # D3DDDI_QUERYREGISTRY_TYPE
_FIRST_WDDM_WITH_WSL = 2700
_MAX_PATH = 260
# CUdevice_attribute, in cuda.h.
_COMPUTE_CAPABILITY = (75, 76)


class _Adapter(Structure):
    _fields_ = (("handle", c_uint32), ("luid", c_uint32 * 2), ("sources", c_uint32), ("precise", c_uint32))


class _EnumAdapters2(Structure):
    _fields_ = (("count", c_uint32), ("adapters", POINTER(_Adapter)))


class _EnumAdapters3(Structure):
    _fields_ = (("filter", c_uint64), ("count", c_uint32), ("adapters", POINTER(_Adapter)))


class _QueryAdapterInfo(Structure):
    _fields_ = (("handle", c_uint32), ("type", c_uint32), ("data", c_void_p), ("size", c_uint32))


class _RegistryInfo(Structure):
    _fields_ = (
        ("type", c_uint32),
        ("flags", c_uint32),
        ("value_name", c_wchar * _MAX_PATH),
        ("value_type", c_uint32),
        ("adapter_index", c_uint32),
        ("output_size", c_uint32),
        ("status", c_uint32),
        ("output", c_uint64),
    )


def driver_stores(dxcore: ctypes.CDLL) -> list[str]:
    """Gives the driver store of each adapter that Windows shares with WSL2, whoever made it."""
    stores = []
    for handle in _adapters(dxcore):
        version = c_uint32()
        if _query(dxcore, handle, _DRIVER_VERSION, version) and version.value >= _FIRST_WDDM_WITH_WSL:
            stores.append(_store_of(dxcore, handle))
    return list(filter(None, stores))


def _adapters(dxcore: ctypes.CDLL) -> list[int]:
    """Lists the adapters' handles. Only the newer call lists those with no display, and older Windows lacks it."""
    calls = {
        "D3DKMTEnumAdapters3": _EnumAdapters3(_INCLUDE_COMPUTE_ONLY),
        "D3DKMTEnumAdapters2": _EnumAdapters2(),
    }
    for name, request in calls.items():
        call = getattr(dxcore, name, None)
        if call and call(byref(request)) == 0:
            adapters = request.adapters = (_Adapter * request.count)()
            if call(byref(request)) == 0:
                return [adapter.handle for adapter in adapters[: request.count]]
    raise OSError("it cannot list the adapters")


def _store_of(dxcore: ctypes.CDLL, handle: int) -> str:
    """Asks once for the size of the path, and again for the path."""
    info = _RegistryInfo(_DRIVER_STORE_PATH)
    if not _query(dxcore, handle, _QUERY_REGISTRY, info) or info.output_size > _MAX_PATH * sizeof(c_wchar):
        return ""
    size = info.output_size
    buffer = ctypes.create_string_buffer(sizeof(info) + size)
    info = _RegistryInfo.from_buffer(buffer)
    info.type, info.output_size = _DRIVER_STORE_PATH, size
    if not _query(dxcore, handle, _QUERY_REGISTRY, buffer):
        return ""
    output = ctypes.addressof(buffer) + _RegistryInfo.output.offset
    return ctypes.wstring_at(output, size // sizeof(c_wchar)).partition("\0")[0]


def _query(dxcore: ctypes.CDLL, handle: int, kind: int, data: Any) -> bool:
    query = _QueryAdapterInfo(handle, kind, ctypes.addressof(data), sizeof(data))
    return bool(dxcore.D3DKMTQueryAdapterInfo(byref(query)) == 0)


def first_cuda_device(cuda: ctypes.CDLL) -> dict[str, str]:
    """Describes CUDA's first device, and gives CUDA's version, for a driver that has no NVML."""

    def call(name: str, *arguments: object) -> None:
        if error := getattr(cuda, name)(*arguments):
            raise OSError(f"{name} gives error {error}")

    version, device, major, minor = c_int(), c_int(), c_int(), c_int()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuDriverGetVersion", byref(version))
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetUuid", uuid, device)
    for value, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
        call("cuDeviceGetAttribute", byref(value), attribute, device)
    return {
        "cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
        "name": name.value.decode(errors="replace"),
        "uuid": str(UUID(bytes=uuid.raw)),
        "compute_capability": f"{major.value}.{minor.value}",
    }


def main() -> None:
    syscalls.die_with_parent()
    syscalls.lower_limit(syscalls.RLIMIT_CORE, 0)
    question, library = sys.argv[1:]
    # The library may print too.
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)
        ask = driver_stores if question == "stores" else first_cuda_device
        try:
            json.dump({"answer": ask(ctypes.CDLL(library))}, parent)
        except (OSError, AttributeError) as error:
            json.dump({"error": str(error)}, parent)
