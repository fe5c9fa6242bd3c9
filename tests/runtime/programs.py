"""Programs and schedules that the runtime's tests share."""

import numpy as np
import sympy

import workbench as wb
from tuning.benchmarks.four_kernels import matmul, saxpy, softmax  # noqa: F401

n = sympy.Symbol("n")


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@wb.program
def add_one(X):
    return wb.compute(X.shape, lambda *i: X[i] + 1, name="B")


@wb.program
def reverse(X):
    return wb.compute(X.shape, lambda i: X[X.shape[0] - 1 - i], name="R")


@wb.program
def sum_and_difference(X, Y):
    return wb.compute(X.shape, lambda i: X[i] + Y[i], "S"), wb.compute(X.shape, lambda i: X[i] - Y[i], "D")


@wb.program
def gather(T, Index):
    return wb.compute(Index.shape, lambda i: T[Index[i]], name="G")


@wb.program
def total(X):
    k = wb.axis(X.shape[0], "k")
    return wb.compute((), lambda: wb.sum(X[k], k), name="S")


@wb.program
def add(A, B):
    return wb.compute(A.shape, lambda i, j: A[i, j] + B[i, j], name="C")


def numpy_softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def vectorized(s):
    s = s.split("i", 4, into=("i", "lane")).split("i", 32, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x").vectorize("lane")


def two_shared_tiles(s, pad=0):
    """Two float32 tiles of 128 x 64, which is 64 KiB."""
    s = s.split("i", 128, into=("block", "i")).bind("block", "blockIdx.x").bind("j", "threadIdx.x")
    return s.stage("A", "shared", at="block", pad=pad).stage("B", "shared", at="block", pad=pad)
