"""Runs a kernel's CUDA text on the CPU, built by g++ under AddressSanitizer and UBSan.

With `fused`, g++ optimises, and fuses multiply-adds.
A build takes a few tenths of a second, so the plural functions put many kernels into one.
"""

import platform
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from workbench import ir
from workbench.cuda import render
from workbench.cuda.syntax import C_TYPES

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-fno-strict-aliasing", "-w", f"-I{HERE}"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
UNFUSED = ["-O0", "-ffp-contract=off", *SANITIZERS]
# As NVIDIA's compiler does. g++ fuses only when it optimises, and UBSan would make that slow.
FUSED = ["-O2", "-ffp-contract=fast", "-fsanitize=address", *["-mfma"] * (platform.machine() == "x86_64")]
LINKER = ["-fuse-ld=gold"] if shutil.which("ld.gold") else []  # twice as fast on the sanitizers' libraries
ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0"}
UNWRITTEN = 0xFB  # fills new buffers, so that a cell left out does not pass for a zero


with_and_without_fusion = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])


class HostFailure(AssertionError):
    """g++ refused the text, a sanitizer stopped it, or its threads did not meet where they should."""


class BadIndex(Exception):
    """The kernel set its fault flag. The argument is the indexed tensor's name."""


def runs_on_host(kernel):
    """host.h has no bulk copies and no wgmma. The PTX simulator judges the text of kernels that use those."""
    return not any(ir.async_tiles(function.body) for function in kernel.functions)


def run_on_host(kernel, *args, fused=False):
    """What `kernel(*args)` returns, for NumPy arrays, from the variant that those arrays would get."""
    return run_all_on_host([(kernel, args)], fused)[0]


def run_all_on_host(calls, fused=False):
    """`run_on_host` for each (kernel, args)."""
    from workbench.runtime.binding import bind, misaligned_in
    from workbench.runtime.launcher.launches import in_running_order

    cases, bound = [], [bind(kernel.signature, args) for kernel, args in calls]
    for (kernel, _), call in zip(calls, bound):
        variant = kernel.variants.select(call.sizes, misaligned_in(call))
        cases.append((in_running_order(variant.functions, ()), call.values | call.sizes))
    return [call.deliver(values) for call, values in zip(bound, run_all_functions(cases, fused))]


def run_functions(functions, /, **values):
    """Run final IR, one function or several in order, and return every global buffer by name.

    `values` has arrays, scalars and symbolic sizes by name. Buffers that it leaves out are allocated.
    """
    return run_all_functions([(functions, values)])[0]


def run_all_functions(cases, fused=False):
    """`run_functions` for each (functions, values)."""
    with HostBuild([functions for functions, _ in cases], fused) as build:
        return [build.run(number, values) for number, (_, values) in enumerate(cases)]


@dataclass
class _Unit:
    functions: tuple
    source: object
    first_kernel: int


class HostBuild:
    """One executable for several programs, each a function or a sequence of them, to run many times."""

    def __init__(self, programs, fused=False):
        self._units, parts, kernels = [], ['#include "host.h"'], 0
        for functions in programs:
            functions = (functions,) if isinstance(functions, ir.Function) else tuple(functions)
            self._units.append(_Unit(functions, render(functions), kernels))
            parts.append(_wrapped(self._units[-1]))
            kernels += len(functions)
        table = ", ".join(f"host_launch_{number}" for number in range(kernels))
        parts.append(f"extern void (*const host_kernels[])(void**) = {{{table or 'nullptr'}}};")
        self._folder = tempfile.TemporaryDirectory()
        self._executable = Path(self._folder.name, "kernels")
        flags = FUSED if fused else UNFUSED
        command = [*COMPILER, *flags, *LINKER, _runtime()[1], "-x", "c++", "-", "-o", self._executable]
        _call(command, "\n".join(parts).encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._folder.cleanup()

    def run(self, number, values):
        """Run program `number`, and return every global buffer by name."""
        unit = self._units[number]
        params = {param.name: param for function in unit.functions for param in function.params}
        sizes = _sizes(params.values(), values)
        memory = {name: _initial(param, values | sizes, sizes) for name, param in params.items()}
        memory[None] = np.zeros(1, np.int32)  # the fault flag
        misaligned = {name for function in unit.functions for name in function.misaligned}

        request = [_numbers(len(memory))]
        for name, array in memory.items():
            request += [_numbers(array.nbytes, array.itemsize * (name in misaligned)), array.tobytes()]
        request.append(_numbers(len(unit.functions)))
        for position, function in enumerate(unit.functions):
            launch = [max(ir.evaluate_size(extent, sizes), 0) for extent in function.grid + function.block]
            slots = [list(memory).index(name) for name in (*(param.name for param in function.params), None)]
            request.append(_numbers(unit.first_kernel + position, *launch, len(slots), *slots))

        reply, start = bytearray(_call([self._executable], b"".join(request), ENVIRONMENT)), 0
        for name, array in memory.items():
            memory[name] = np.frombuffer(reply[start : start + array.nbytes], array.dtype).reshape(
                array.shape
            )
            start += array.nbytes
        if fault := memory[None].item():
            raise BadIndex(unit.source.checked_tensors[fault - 1])
        return {name: memory[name] for name, param in params.items() if isinstance(param, ir.Buffer)}


def _wrapped(unit):
    """The text as it is, in a namespace, with macros that keep it apart from others, and its launchers."""
    source, prefix = unit.source, f"host_unit_{unit.first_kernel}"
    helpers, *kernels = re.split(r'^(?=extern "C" )', source.text, flags=re.MULTILINE)
    lines = [f"namespace {prefix} {{", helpers]
    for position, text in enumerate(kernels):
        number, entry = unit.first_kernel + position, source.entries[position]
        macros = {entry: f"host_kernel_{number}", "__shared__": "static"}
        if size := source.dynamic_shared_bytes[position]:
            pool = re.search(r"extern __shared__ .* (\w+)\[\]", text)[1]
            macros |= {"__shared__": "", pool: f"host_shared_{number}"}
            lines.append(f'extern "C" {{ __align__(16) unsigned char host_shared_{number}[{size}]; }}')
        lines += [f"#define {name} {value}" for name, value in macros.items()]
        lines += [text, *(f"#undef {name}" for name in macros)]
    lines.append("}")
    for position, function in enumerate(unit.functions):
        number = unit.first_kernel + position
        arguments = [_argument(param, slot) for slot, param in enumerate(function.params)]
        arguments += [f"(int*)slots[{len(arguments)}]"] * source.takes_fault_flag[position]
        call = f"{prefix}::host_kernel_{number}({', '.join(arguments)})"
        lines.append(f"static void host_launch_{number}(void** slots) {{ {call}; }}")
    return "\n".join(lines)


def _argument(param, slot):
    c_type = C_TYPES[ir.INT64 if param.dtype is ir.INDEX else param.dtype]
    return f"{'*' * isinstance(param, ir.Var)}({c_type}*)slots[{slot}]"


def _sizes(params, values):
    sizes = {
        p.name: int(values[p.name]) for p in params if p.dtype is ir.INDEX and np.isscalar(values.get(p.name))
    }
    for param in params:
        if isinstance(param, ir.Buffer) and np.ndim(values.get(param.name)) == len(param.shape):
            for extent, length in zip(param.shape, np.shape(values.get(param.name))):
                if isinstance(extent, ir.Var):
                    sizes.setdefault(extent.name, length)
    return {name: value for name, value in values.items() if isinstance(value, int)} | sizes


def _initial(param, values, sizes):
    if param.name in values or isinstance(param, ir.Var):
        return np.asarray(values[param.name], param.dtype.numpy)
    array = np.empty([max(ir.evaluate_size(extent, sizes), 0) for extent in param.shape], param.dtype.numpy)
    array.reshape(-1).view(np.uint8).fill(1 if param.dtype is ir.BOOL else UNWRITTEN)
    return array


def _numbers(*numbers):
    return np.array(numbers, np.int64).tobytes()


@cache
def _runtime():
    """host.cpp, compiled once for the process, and the folder that has to outlive it."""
    if not shutil.which("g++"):
        pytest.skip("running CUDA text on the CPU needs g++")
    folder = tempfile.TemporaryDirectory()
    compiled = Path(folder.name, "host.o")
    _call(
        [*COMPILER, "-O1", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-c", HERE / "host.cpp", "-o", compiled]
    )
    return folder, compiled


def _call(command, given=b"", environment=None):
    done = subprocess.run(command, input=given, capture_output=True, env=environment, timeout=300)
    if done.returncode:
        raise HostFailure(done.stderr.decode(errors="replace")[:3000])
    return done.stdout
