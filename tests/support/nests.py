"""Writing a loop nest by hand, and running it before and after passes."""

import inspect
import re

import numpy as np
import pytest

from workbench import cuda, ir, passes, sim

N = ir.size_variable("n")


def tensor(name, *shape, dtype="float32"):
    return ir.buffer(name, dtype, shape)


def shared(name, *shape):
    return ir.buffer(name, "float32", shape, "shared")


def local(name, *shape):
    return ir.buffer(name, "float32", shape, "local")


def counter(name, stop):
    return ir.variable(name, 0, stop)


def threads(var, *body):
    return ir.loop(var, *body, axis="threadIdx.x")


def blocks(var, *body):
    return ir.loop(var, *body, axis="blockIdx.x")


def ramp(*shape, dtype="float32"):
    """Distinct small whole numbers, on which float arithmetic is exact."""
    return (np.arange(np.prod(shape)) + 1).reshape(shape).astype(ir.as_dtype(dtype).numpy)


def through(function, last):
    """The function just before the pass `last` of the pipeline, and just after."""
    for each in passes.PIPELINE[: passes.PIPELINE.index(last)]:
        function = each(function)
    return function, last(function)


def lowered(function):
    return passes.lower(function)[-1].function


def finished(function, after):
    """The rest of the pipeline, for a function that `after` has just given."""
    return passes.lower(function, passes.PIPELINE[passes.PIPELINE.index(after) + 1 :])[-1].function


def reads(function, expected):
    assert ir.body_text(function.body) == inspect.cleandoc(expected)


def said(function):
    return " ".join(function.notes)


def gives(functions, expected, **inputs):
    """Each function, simulated with every check on, computes the arrays that NumPy did."""
    for function in functions:
        results = sim.simulate(function, **inputs)
        for name, array in expected.items():
            np.testing.assert_array_equal(results[name], array, f"{name} of\n{function}")


def ptx(function):
    pytest.importorskip("cuda.bindings.nvrtc")
    return cuda.compile_source(cuda.render(function).text, "sm_90").ptx


def global_accesses(function):
    """The kind and bytes of each global access that NVRTC emits, such as ("ld", 16)."""
    found = re.findall(r"\b(ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", ptx(function))
    return sorted((kind, int(lanes or 1) * int(bits) // 8) for kind, lanes, bits in found)
