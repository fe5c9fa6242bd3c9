"""Programs whose default schedules rewrite their tensors, each under the name of such a step."""

from dataclasses import replace

import numpy as np

import workbench as wb

MATRIX, HALVES = wb.spec((256, 256)), wb.spec((256, 256), "float16")


@wb.program
def eighth(A, B):
    return (A[:, :, None] * B * 0.125).sum(axis=1)


@wb.program
def squared(X, W):
    return (X * X) @ W


@wb.program
def softmax(X):
    E = np.exp(X - X.max(axis=-1, keepdims=True))
    return E / E.sum(axis=-1, keepdims=True)


@wb.program
def extremes(X):
    return X.min(axis=0), X.max(axis=0)


@wb.program
def add(X, Y):
    return X + Y


CALLS = {
    "simplify": (eighth, HALVES, HALVES),
    "precompute": (squared, wb.spec((2048, 512), "float16"), wb.spec((512, 64), "float16")),
    "online": (softmax, wb.spec((3, 500_000))),
    "stack": (extremes, wb.spec((4096, 256))),
    "layout": (add, MATRIX, replace(MATRIX, order=(1, 0))),
}
