"""A program that has libcuda compile and run a small kernel, checks the result, and prints what happened as JSON.

    cuda_probe.py init                  only starts CUDA, and lists its devices
    cuda_probe.py kernel [UUID...]      uses the device that has one of the UUIDs, or else the first

It is copied into the probe container, so it imports only the standard library. `cuda_result.py` reads its output.
The names, the prototypes and the numbers are those of cuda.h in CUDA 12.9.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import time
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

# words[i] = words[i] * factor + i, with one thread for each word. A driver compiles PTX of any earlier version,
# for any later GPU, so the version and the target are old ones.
PTX = """\
.version 6.0
.target sm_35
.address_size 64

.visible .entry scale(.param .u64 words, .param .u32 factor)
{
    .reg .b32 %r<7>;
    .reg .b64 %rd<4>;

    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r1, %r2;
    ld.param.u64 %rd0, [words];
    cvta.to.global.u64 %rd1, %rd0;
    mul.wide.u32 %rd2, %r3, 4;
    add.u64 %rd3, %rd1, %rd2;
    ld.param.u32 %r4, [factor];
    ld.global.u32 %r5, [%rd3];
    mad.lo.u32 %r6, %r5, %r4, %r3;
    st.global.u32 [%rd3], %r6;
    ret;
}
"""
BLOCKS, THREADS = 8, 128
WORDS = BLOCKS * THREADS
_FACTOR = 2654435761

# cuda.h renames some functions to NAME_v2 with a macro. The library's plain NAME is an older one, with 32-bit
# addresses. CUdevice is an int, CUdeviceptr has 64 bits, and the other handles are pointers.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuModuleLoadDataEx": (POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuCtxSynchronize": (),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
}
_CU_JIT_ERROR_LOG_BUFFER, _CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 5, 6


class CudaError(Exception):
    """What went wrong, as a clause, with the CUresult if there is one."""

    def __init__(self, text: str, number: int = 0) -> None:
        super().__init__(text)
        self.number = number


class Cuda:
    """libcuda, with each call checked and timed."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self.seconds: dict[str, float] = {}

    def call(self, name: str, *arguments: object) -> None:
        started = time.monotonic()
        number = self._function(name)(*arguments)
        self.seconds[name] = round(self.seconds.get(name, 0) + time.monotonic() - started, 4)
        if number:
            text = c_char_p()
            self._function("cuGetErrorName")(number, byref(text))
            raise CudaError(
                f"{name} returned {(text.value or b'an unknown error').decode()} ({number})", number
            )

    def _function(self, name: str) -> Any:
        try:
            function = getattr(self._library, name)
        except AttributeError as error:
            raise CudaError(f"libcuda has no {name}") from error
        function.argtypes, function.restype = PROTOTYPES[name], c_int
        return function


def list_devices(cuda: Cuda) -> list[tuple[int, str]]:
    """Starts CUDA, and gives each device's handle and its UUID in hex. A MIG device may have its GPU's UUID."""
    cuda.call("cuInit", 0)
    count, device, uuid = c_int(), c_int(), ctypes.create_string_buffer(16)
    cuda.call("cuDeviceGetCount", byref(count))
    devices = []
    for ordinal in range(count.value):
        cuda.call("cuDeviceGet", byref(device), ordinal)
        cuda.call("cuDeviceGetUuid", uuid, device)
        devices.append((device.value, uuid.raw.hex()))
    return devices


def run_kernel(cuda: Cuda, device: int) -> None:
    """Runs the kernel on random words, and raises CudaError unless every result is right.

    It frees nothing: the driver does so when the process ends.
    """
    context, address = c_void_p(), c_uint64()
    words = (c_uint32 * WORDS).from_buffer_copy(os.urandom(4 * WORDS))
    expected = [(word * _FACTOR + index) % 2**32 for index, word in enumerate(words)]
    cuda.call("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda.call("cuCtxSetCurrent", context)
    cuda.call("cuMemAlloc_v2", byref(address), ctypes.sizeof(words))
    cuda.call("cuMemcpyHtoD_v2", address, words, ctypes.sizeof(words))

    function, factor = _compile(cuda), c_uint32(_FACTOR)
    parameters = (c_void_p * 2)(ctypes.addressof(address), ctypes.addressof(factor))
    cuda.call("cuLaunchKernel", function, BLOCKS, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
    cuda.call("cuCtxSynchronize")

    cuda.call("cuMemcpyDtoH_v2", words, address, ctypes.sizeof(words))
    if wrong := sum(word != right for word, right in zip(words, expected, strict=True)):
        raise CudaError(f"every call succeeded, but {wrong} of the kernel's {WORDS} results are wrong")


def _compile(cuda: Cuda) -> c_void_p:
    """Has the driver compile the PTX, for which it loads more of its libraries, and gives the kernel's handle."""
    module, function, log = c_void_p(), c_void_p(), ctypes.create_string_buffer(4096)
    options = (c_int * 2)(_CU_JIT_ERROR_LOG_BUFFER, _CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
    values = (c_void_p * 2)(ctypes.addressof(log), len(log))  # a number stands in the pointer's place
    try:
        cuda.call("cuModuleLoadDataEx", byref(module), PTX.encode(), len(options), options, values)
    except CudaError as error:
        said = " ".join(log.value.decode(errors="replace").split())
        raise CudaError(f"{error}: {said}" if said else str(error), error.number) from error
    cuda.call("cuModuleGetFunction", byref(function), module, b"scale")
    return function


def probe(library: Any, job: str, uuids: list[str]) -> dict[str, Any]:
    """Does the job, and gives the fields of a `CudaResult`."""
    cuda = Cuda(library)
    result: dict[str, Any] = {"seconds": cuda.seconds}
    try:
        devices = list_devices(cuda)
        result["devices"] = [uuid for _, uuid in devices]
        if job == "kernel":
            wanted = [device for device, uuid in devices if uuid in uuids or not uuids]
            if not wanted:
                raise CudaError(f"the GPU to test is not among the {len(devices)} that CUDA finds")
            run_kernel(cuda, wanted[0])
            result["kernel_ran"] = True
    except CudaError as error:
        result |= {"error": str(error), "number": error.number}
    return result


def main() -> None:
    try:
        result = probe(ctypes.CDLL("libcuda.so.1"), sys.argv[1], sys.argv[2:])
    except OSError as error:
        result = {"error": f"cannot load libcuda: {error}"}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
