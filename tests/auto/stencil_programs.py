"""Stencils and pooling in their usual spellings, and random chains of them."""

import math
import operator
from functools import reduce

import numpy as np

import workbench as wb

BINOMIAL = (1, 4, 6, 4, 1)


def continued(tensor, index, dimensions, edge):
    """An element at an index that may be out of range along some dimensions. A number as `edge` pads."""
    index, tests = list(index), []
    for dimension in dimensions:
        i, size = index[dimension], tensor.shape[dimension]
        tests.append((i >= 0) & (i < size))
        low = wb.maximum(i, -1 - i)
        index[dimension] = {
            "clamp": wb.clip(i, 0, size - 1),
            "wrap": i % size,
            "reflect": size - 1 - abs(size - 1 - abs(i)),
            "symmetric": wb.minimum(low, 2 * size - 1 - low),
        }.get(edge, i)
    value = tensor[tuple(index)]
    return value if isinstance(edge, str) else wb.where(reduce(operator.and_, tests), value, edge)


def filtered(X, dimension, edge, weights, finish=lambda value: value):
    """One pass of a centred filter. Weights in a tensor are summed over an axis, and numbers written out."""
    taps = len(weights)
    reach = 0 if edge == "valid" else taps // 2
    shape = [n - (taps - 1) * (edge == "valid" and d == dimension) for d, n in enumerate(X.shape)]

    def element(*index):
        def tap(k):
            moved = [i + k - reach if d == dimension else i for d, i in enumerate(index)]
            value = continued(X, moved, [dimension], edge)
            wide = "int32" if weights is BINOMIAL else "float32"
            return value.astype(wide) if value.dtype.name == "uint8" else value

        if isinstance(weights, tuple):
            return finish(reduce(operator.add, [tap(k) * weight for k, weight in enumerate(weights)]))
        k = wb.axis(taps, "k")
        return finish(wb.sum(tap(k) * weights[k], k))

    return wb.compute(tuple(shape), element)


def blur(edge, spelling, order=(1, 0)):
    """A separable blur of a uint8 image, with weights `W`, or with float or integer taps written out."""

    def program(X, W):
        weights = {"axis": W, "float": tuple(w / 16 for w in BINOMIAL), "integer": BINOMIAL}[spelling]

        def rounded(value):
            return ((value + 128) >> 8 if spelling == "integer" else value + 0.5).astype("uint8")

        return filtered(filtered(X, order[0], edge, weights), order[1], edge, weights, rounded)

    return wb.program(program)


def windowed(X, kind, size, stride=1, padding=0, dilation=1, first=2, edge=None):
    """Max or mean pooling over the dimensions from `first` on. Weights as `kind` give a depthwise filter."""
    dimensions = range(first, first + len(size))
    shape = list(X.shape)
    for d, taps in zip(dimensions, size):
        shape[d] = (shape[d] + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
    axes = [wb.axis(taps, f"k{d}") for d, taps in zip(dimensions, size)]
    is_max = isinstance(kind, str) and kind == "max"

    def element(*index):
        moved = list(index)
        for d, k in zip(dimensions, axes):
            moved[d] = stride * index[d] + dilation * k - padding
        beyond = "valid" if not padding else edge if edge is not None else -np.inf if is_max else 0
        value = continued(X, moved, dimensions, beyond)
        if isinstance(kind, str):
            return wb.max(value, *axes) if is_max else wb.sum(value, *axes) / math.prod(size)
        return wb.sum(value * kind[(index[1 if first == 2 else -1], *axes)], *axes)

    return wb.compute(tuple(shape), element)


def random_chain(rng):
    """A program of one to three stencils, pools and maps on a small image, and the specs of its arguments."""
    channels = rng.choice([(), (), (2,), (3,), (4,), (6,)])
    shape = (rng.choice([1, 2]), rng.randint(26, 33), rng.choice([28, 29, 32, 36, 48, 134]), *channels)
    edges = ["clamp", "clamp", "wrap", "reflect", "symmetric", "valid", 0, 0, 1.5]
    ways = ["taps", "axis", "axis", "pool", "map", "residual"]
    options = ways, [1, 2], edges, ["max", "mean"], [2, 3], [1, 1, 2], [0, 1], [1, 1, 2]
    stages = [[rng.choice(choices) for choices in options] for _ in range(rng.randint(1, 3))]

    def program(X, W):
        Y = X
        for how, dimension, edge, kind, size, *geometry in stages:
            if how == "pool":
                Y = windowed(
                    Y, kind, (size, size), *geometry, first=1, edge=None if edge == "valid" else edge
                )
            elif how == "map":
                Y = mapped(wb.tanh, Y)
            elif how == "residual":
                Y = mapped(operator.sub, Y, filtered(Y, dimension, 0 if edge == "valid" else edge, W))
            else:
                Y = filtered(
                    Y, dimension, edge, W if how == "axis" else (0.25, 0.5, 0.125, 1.0, 2.0)[: size + 1]
                )
        return Y

    return wb.program(program), (wb.spec(shape, rng.choice(["float32", "float16"])), wb.spec((3,)))


def mapped(function, *tensors):
    return wb.compute(tensors[0].shape, lambda *i: function(*(tensor[i] for tensor in tensors)))
