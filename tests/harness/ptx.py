"""Runs selftest's kernel on the CPU, by interpreting its PTX, so that the tests can reach the path of success.

It lends the simulated libcuda the four functions that compile and run a kernel. They are C callbacks with cuda.h's
prototypes, so the arguments cross the real calling convention. This proves our own logic, and nothing about a GPU:
neither the product nor the simulator can reach it. The instructions' meanings are from NVIDIA's PTX ISA.
"""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p

_HANDLE = POINTER(c_void_p)
_INVALID_PTX, _NOT_FOUND = 218, 500
_ARITHMETIC = {
    "mov.u32": lambda a: a,
    "cvta.to.global.u64": lambda a: a,
    "mad.lo.u32": lambda a, b, c: (a * b + c) % 2**32,
    "mul.wide.u32": lambda a, b: a * b,
    "add.u64": lambda a, b: (a + b) % 2**64,
    "ld.param.u32": lambda address: c_uint32.from_address(address).value,
    "ld.param.u64": lambda address: c_uint64.from_address(address).value,
    "ld.global.u32": lambda address: c_uint32.from_address(address).value,
}


class InterpretingCuda:
    """`library`, with kernels. The `fault` "idle" runs no thread, "short" all but a block, and "jit" rejects PTX."""

    def __init__(self, library, fault=""):
        self._library, self._fault = library, fault
        load = CFUNCTYPE(c_int, _HANDLE, c_char_p, c_uint, POINTER(c_int), _HANDLE)
        self.cuModuleLoadDataEx = load(self._load)
        self.cuModuleGetFunction = CFUNCTYPE(c_int, _HANDLE, c_void_p, c_char_p)(self._find)
        self.cuLaunchKernel = CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE)(
            self._launch
        )
        self.cuCtxSynchronize = CFUNCTYPE(c_int)(lambda: 0)

    def __getattr__(self, name):
        return getattr(self._library, name)

    def _load(self, _module, image, count, options, values):
        if self._fault == "jit":
            given = dict(zip(options[:count], values[:count], strict=True))
            ctypes.memmove(given[5], b"line 1;\nbad\0", min(12, given[6]))  # the error log, and its size
            return _INVALID_PTX
        self._name, parameters, body = re.search(
            r"(?s)\.entry (\w+)\((.*?)\)\s*{(.*)}", image.decode()
        ).groups()
        self._parameters = [parameter.split()[-1] for parameter in parameters.split(",")]
        statements = (re.findall(r"[\w.%]+", statement) for statement in body.split(";"))
        self._code = [words for words in statements if words and words[0] not in (".reg", "ret")]
        return 0

    def _find(self, _function, _module, name):
        return 0 if name.decode() == self._name else _NOT_FOUND

    def _launch(self, _function, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, parameters, _extra):
        addresses = {name: parameters[index] for index, name in enumerate(self._parameters)}
        for block in range({"idle": 0, "short": blocks - 1}.get(self._fault, blocks)):
            for thread in range(threads):
                self._run_thread(addresses | {"%ctaid.x": block, "%ntid.x": threads, "%tid.x": thread})
        return 0

    def _run_thread(self, registers):
        for operation, target, *sources in self._code:
            values = [int(source) if source.isdigit() else registers[source] for source in sources]
            if operation == "st.global.u32":
                c_uint32.from_address(registers[target]).value = values[0]
            else:
                registers[target] = _ARITHMETIC[operation](*values)
