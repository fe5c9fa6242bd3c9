"""Small programs and schedules that the tests of the primitives share."""

import numpy as np

import workbench as wb
from tuning.benchmarks.four_kernels import matmul, softmax, transpose  # noqa: F401


def whole_numbers(*shape, dtype="float32"):
    """Sums of these are exact, so one lost term shows."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(wb.spec((), dtype).dtype.numpy)


@wb.program
def add_one(A):
    return wb.compute(A.shape, lambda *i: A[i] + 1, name="B")


@wb.program
def row_sums(A):
    k = wb.axis(A.shape[1], "k")
    return wb.compute(A.shape[:1], lambda i: wb.sum(A[i, k], k), name="S")


@wb.program
def blur_of_squares(X, *, returns_both=False):
    P = wb.compute(X.shape, lambda p: X[p] * X[p], name="P")
    Y = wb.compute((X.shape[0] - 2,), lambda i: P[i] + P[i + 1] + P[i + 2], name="Y")
    return (P, Y) if returns_both else Y


def on_threads(s, threads=32, loop="i"):
    s = s.split(loop, threads, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")


def vectors_on_threads(s, threads=32):
    return on_threads(s.split("i", 4, into=("i", "lane")), threads).vectorize("lane")


def in_tiles(s, size):
    """A block for each tile of the loops i and j, and a thread for each of its elements."""
    s = s.split("i", size, into=("bi", "ti")).split("j", size, into=("bj", "tj"))
    s = s.reorder("bi", "bj", "ti", "tj").bind("bi", "blockIdx.y").bind("bj", "blockIdx.x")
    return s.bind("ti", "threadIdx.y").bind("tj", "threadIdx.x")


def checked(schedule, *arrays, target="sim"):
    """The kernel, once it has matched the reference with every check on."""
    kernel = schedule.build(target)
    kernel.check(*arrays)
    return kernel
