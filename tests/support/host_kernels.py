"""Short ways to build final IR by hand, and to read what it becomes."""

import re

from workbench import ir
from workbench.cuda import render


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
