"""Kernels that fail on a GPU, and the fake GPU for the tuner's worker process."""

import operator
import sys
import threading
import types

import numpy as np
import pytest

from tests.support import fake_cupy
from workbench import runtime
from workbench.cuda import compiler
from workbench.runtime import ScheduledKernel, load_cupy

SABOTAGE = r"""
extern "C" __global__ void stray(int* nowhere) { *nowhere = 1; }

// It ends by itself after about ten seconds, in case nothing kills it.
extern "C" __global__ void spin(int* unused) {
    const long long start = clock64();
    while (clock64() - start < 20000000000LL) {}
}
"""


class Sabotaged(ScheduledKernel):
    """A kernel with one fault: "compile", "stray", "spin", or a function of its arguments and outputs."""

    def __init__(self, schedule, fault=None):
        super().__init__(schedule, "cuda")
        self.fault = fault

    def compile(self):
        if self.fault == "compile":
            return compiler.compile_source(self.source + "this is not C++", self.target.arch)
        return super().compile()

    def prepare(self, *args, out=None, allocate=None):
        launch = super().prepare(*args, out=out, allocate=allocate)

        def sabotaged():
            launch()
            if callable(self.fault):
                self.fault(args, out)
            elif self.fault:
                self._launch_sabotage()

        return sabotaged

    def _launch_sabotage(self):
        cupy = load_cupy()
        if cupy.ndarray is not fake_cupy.ndarray:
            self._module = cupy.cuda.Module()
            self._module.load(compiler.compile_source(SABOTAGE, self.target.arch).cubin)
            self._module.get_function(self.fault)((1, 1, 1), (1, 1, 1), (np.uint64(16),))
        elif self.fault == "spin":
            fake_cupy.card.hangs = True
        else:
            fake_cupy.Function.__call__ = _spoilt  # as on a real card, the context is lost for good
            _spoilt()


def _spoilt(*args, **options):
    raise fake_cupy.CUDADriverError("CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered")


def nudge_one_element(args, out):
    flat = out[0].reshape(-1)
    flat[12345:12346] = flat[12346:12347]


def poison_one_element(args, out):
    out[0].reshape(-1).view(np.uint8)[4 * 12345 : 4 * 12346].fill(0xFF)


def scribble_on_an_input(args, out):
    args[0].reshape(-1).view(np.uint8)[:4].fill(7)


def write_past_the_end(args, out):
    cupy, end = load_cupy(), out[0].data.ptr + out[0].nbytes
    if cupy.ndarray is fake_cupy.ndarray:
        fake_cupy._at(end, (4,), np.uint8)[:] = 0
    else:
        cupy.cuda.runtime.memset(end, 0, 4)


def hang_in_the_final(args, out):
    """The final rebuilds kernels from their steps, so the fault is planted in this worker's timing."""
    runtime.time_interleaved = lambda *args, **options: threading.Event().wait()


def take_longer(args, out):
    fake_cupy.card.clock_ms += 1


def take_longer_and_fail_on_large_inputs(args, out):
    take_longer(args, out)
    if np.abs(load_cupy().asnumpy(args[0])).max() > 10:
        out[0].reshape(-1).view(np.uint8)[:4].fill(0xFF)


def install_fake_gpu():
    """For a worker process: the fake CuPy, with the array operations that the tuner's checks use."""
    install_fake_gpu.context = fake_cupy.installed(pytest.MonkeyPatch())
    install_fake_gpu.context.__enter__()

    def lifted(function):
        def on_values(*args, **options):
            result = function(*(getattr(arg, "_values", arg) for arg in args), **options)
            return None if result is None else fake_cupy.ndarray(np.asarray(result))

        return on_values

    array, cupy = fake_cupy.ndarray, sys.modules["cupy"]
    for name in ("view", "fill", "max", "argmax"):
        setattr(array, name, lifted(getattr(np.ndarray, name)))
    for name in ("eq", "ne", "sub", "abs", "lshift", "invert"):
        setattr(array, f"__{name}__", lifted(getattr(operator, name)))
    for kind in (bool, int, float):
        setattr(array, f"__{kind.__name__}__", lambda self, kind=kind: kind(self.item()))
    cupy.where = lifted(np.where)
    cupy.get_default_memory_pool = lambda: types.SimpleNamespace(free_all_blocks=lambda: None)
    fake_cupy.Device.use = lambda self: setattr(fake_cupy.card, "device", self.id)
