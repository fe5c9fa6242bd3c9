"""Short ways to build final IR by hand, and to read what it becomes."""

import re

import numpy as np
import pytest

from tests.support.host import run_functions
from workbench import ir
from workbench.cuda import compile_source, render


def kernel(params, *body, threads=1, blocks=1, bits=32):
    grid, block = ((ir.const(n), ir.ONE, ir.ONE) for n in (blocks, threads))
    return ir.Function("test", tuple(params), body, grid=grid, block=block, index_bits=bits)


def thread(extent):
    return ir.gpu_variable("threadIdx.x", extent)


def local(name, dtype, *shape):
    return ir.buffer(name, dtype, shape, "local")


def shared(name, dtype, *shape):
    return ir.buffer(name, dtype, shape, "shared")


def body_of(function):
    """The lines between a kernel's braces."""
    text = render(function).text.split('extern "C"')[1]
    return [line.strip() for line in text.split(") {\n", 1)[1].splitlines()[:-1]]


def widths_in(ptx, instruction):
    """The bytes that each instruction moves whose name starts with the pattern `instruction`."""
    pattern = rf"\b{instruction}(\.nc)?(\.v(?P<lanes>\d))?\.[a-z](?P<bits>\d+)"
    return [int(match["lanes"] or 1) * int(match["bits"]) // 8 for match in re.finditer(pattern, ptx)]


def run_on_gpu(function, /, **arrays):
    """The GPU's `run_functions`, for a function of constant sizes whose parameters are all buffers."""
    import cupy

    source, module, capability = render(function), cupy.cuda.Module(), cupy.cuda.Device().compute_capability
    if int(capability) < 80 and re.search("cp.async|mma.sync", source.text):
        pytest.skip("needs sm_80 or later")
    module.load(compile_source(source.text, f"sm_{capability}").cubin)
    on_host = {p.name: np.zeros(p.static_shape, p.dtype.numpy) for p in function.params}
    for name, array in arrays.items():
        on_host[name][...] = array
    on_device = [cupy.asarray(array.reshape(-1).view(np.uint8)) for array in on_host.values()]
    grid, block = (tuple(extent.value for extent in extents) for extents in (function.grid, function.block))
    module.get_function(source.entries[0])(grid, block, tuple(on_device))
    for array, result in zip(on_host.values(), on_device):
        array.reshape(-1).view(np.uint8)[...] = result.get()
    return on_host


# For a test that takes `run`: the CPU always, and the GPU where there is one.
on_host_and_gpu = pytest.mark.parametrize(
    "run", [pytest.param(run_functions, id="host"), pytest.param(run_on_gpu, id="gpu", marks=pytest.mark.gpu)]
)
