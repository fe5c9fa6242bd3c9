"""Kernels whose IR is written by hand, with the same jobs in NumPy."""

import numpy as np

import workbench as wb
from workbench import ir

X, Y, T = (ir.buffer(name, "float32", (256,)) for name in "XYT")
a = ir.Var("a", ir.FLOAT32, role=ir.Role.SCALAR)


def elementwise(store, threads=64, size=256, name="by_hand"):
    """A function in which one thread runs `store(i)` for each i below `size`."""
    block, thread = (
        ir.variable("block", 0, (size + threads - 1) // threads),
        ir.variable("thread", 0, threads),
    )
    i = block * threads + thread
    inner = ir.loop(thread, ir.when(i < size, store(i)), axis="threadIdx.x")
    return ir.function_of(ir.loop(block, inner, axis="blockIdx.x"), name=name)


def doubling(threads=64, factor=2.0):
    return elementwise(lambda i: ir.Store(Y[i], factor * X[i]), threads, name="double")


def accumulating(threads=64, sign=1.0):
    return elementwise(lambda i: ir.Store(Y[i], Y[i] + sign * a * X[i]), threads, name="axpy")


def numpy_axpy(a, X, Y):
    Y += a * X


double = wb.from_ir(doubling, outputs="Y")
axpy = wb.from_ir(accumulating, inputs=["a", "X", "Y"])


def floats(seed=0, size=256):
    return np.random.default_rng(seed).random(size, np.float32)
