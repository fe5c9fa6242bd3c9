"""Convolutions of any rank, plain or transposed, and the reductions that often follow them."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

import numpy as np

import workbench as wb


@dataclass(frozen=True)
class Layer:
    batch: int
    channels: int
    filters: int
    image: tuple
    window: tuple
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    extra: int = 0  # a transposed convolution's output padding
    then: str = ""  # a key of READERS
    dtype: str = "float32"
    channels_last: bool = False

    @property
    def output(self):
        spans = [self.dilation * (taps - 1) + 1 for taps in self.window]
        if self.transposed:
            return [
                (n - 1) * self.stride - 2 * self.pad + span + self.extra for n, span in zip(self.image, spans)
            ]
        return [(n + 2 * self.pad - span) // self.stride + 1 for n, span in zip(self.image, spans)]

    @property
    def products(self):
        pixels = math.prod(self.image if self.transposed else self.output)
        return self.batch * pixels * self.filters * self.channels // self.groups * math.prod(self.window)

    @property
    def specs(self):
        image = self.ordered(self.batch, self.channels, *self.image)
        weights = (self.filters, self.channels // self.groups, *self.window)
        return [wb.spec(shape, self.dtype) for shape in (image, weights, (self.filters,))]

    def ordered(self, n, c, *pixels):
        return (n, *pixels, c) if self.channels_last else (n, c, *pixels)

    def program(self):
        @wb.program
        def layer(X, W, bias):
            c = wb.axis(self.channels // self.groups, "c")
            taps = [wb.axis(n, name) for n, name in zip(self.window, "trs"[-len(self.window) :])]

            def result(n, *rest):
                f, *pixels = (rest[-1], *rest[:-1]) if self.channels_last else rest
                channel = f // (self.filters // self.groups) * (self.channels // self.groups) + c
                if self.transposed:
                    spread = [y + self.pad - r * self.dilation for y, r in zip(pixels, taps)]
                    cell = [u // self.stride for u in spread]
                else:
                    cell = [y * self.stride + r * self.dilation - self.pad for y, r in zip(pixels, taps)]
                inside = reduce(and_, [(u >= 0) & (u < size) for u, size in zip(cell, self.image)])
                term = wb.where(inside, X[self.ordered(n, channel, *cell)], 0) * W[(f, c, *taps)]
                if self.transposed and self.stride > 1:
                    term = wb.where(reduce(and_, [u % self.stride == 0 for u in spread]), term, 0)
                return wb.maximum(wb.sum(term, c, *taps) + bias[f], 0)

            Y = wb.compute(self.ordered(self.batch, self.filters, *self.output), result, name="Y")
            return READERS[self.then](Y) if self.then else Y

        return layer


def pooled(size):
    def pool(Y):
        taps = [wb.axis(size, f"p{n}") for n in range(Y.ndim - 2)]
        shape = (*Y.shape[:2], *(n // size for n in Y.shape[2:]))
        return wb.compute(
            shape, lambda n, f, *p: wb.max(Y[(n, f, *(size * y + r for y, r in zip(p, taps)))], *taps), "P"
        )

    return pool


def over_channels(Y):
    k = wb.axis(Y.shape[1], "k")
    return wb.compute((Y.shape[0], *Y.shape[2:]), lambda n, *p: wb.min(Y[(n, k, *p)], k), "M")


def over_pixels(Y):
    axes = [wb.axis(size, f"k{n}") for n, size in enumerate(Y.shape[2:])]
    return wb.compute(Y.shape[:2], lambda n, f: wb.sum(Y[(n, f, *axes)], *axes) / math.prod(Y.shape[2:]), "G")


def normalized(Y, axes):
    return (Y - Y.mean(axes, keepdims=True)) / np.sqrt(Y.var(axes, keepdims=True) + 0.01)


def batch_norm(Y):
    return normalized(Y, (0, *range(2, Y.ndim)))


def group_norm(Y):
    groups = Y.reshape(Y.shape[0], -1, math.gcd(Y.shape[1], 4), *Y.shape[2:])
    return normalized(groups, tuple(range(2, groups.ndim))).reshape(Y.shape)


def softmax(Y):
    powers = np.exp(Y - Y.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def logsumexp(Y):
    peak = Y.max(1, keepdims=True)
    return np.log(np.exp(Y - peak).sum(1, keepdims=True)) + peak


def chain(*readers):
    return lambda Y: reduce(lambda tensor, reader: reader(tensor), readers, Y)


READERS = {
    "pool 2": pooled(2),
    "pool 4": pooled(4),
    "channels": over_channels,
    "pixels": over_pixels,
    "batch norm": batch_norm,
    "group norm": group_norm,
    "softmax": softmax,
    "logsumexp": logsumexp,
    "pool, pool": chain(pooled(2), pooled(2)),
    "pool, pixels": chain(pooled(2), over_pixels),
    "pool, channels": chain(pooled(2), over_channels),
    "batch norm, pool, pool": chain(batch_norm, pooled(2), pooled(2)),
    "softmax, pool, pool": chain(softmax, pooled(2), pooled(2)),
    "group norm, logsumexp": chain(group_norm, logsumexp),
}


def random_layer(random):
    """A small layer whose output is at least 4 pixels along each axis."""
    while True:
        rank, groups, transposed = (
            random.choice([1, 2, 2, 3]),
            random.choice([1, 1, 1, 2]),
            random.random() < 0.4,
        )
        stride, longest = random.choice([1, 1, 2, 2, 3]), {1: 150, 2: 24, 3: 9}[rank]
        layer = Layer(
            random.choice([1, 2, 3]),
            groups * random.choice([1, 3, 4, 9]),
            groups * random.choice([2, 5, 8, 20]),
            tuple(random.randint(3, longest) for _ in range(rank)),
            tuple(random.choice([1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)),
            stride,
            random.choice([0, 0, 1, 2]),
            random.choice([1, 1, 2]),
            groups,
            transposed,
            random.randrange(stride),
            random.choice(["", "", *READERS]),
            random.choice(["float32"] * 4 + ["float16", "float64"]),
            random.random() < 0.15,
        )
        if transposed and rank == 3:  # its output is up to 27 times its image
            layer = replace(layer, image=tuple(n // 3 + 1 for n in layer.image))
        if min(layer.output) >= 4 and (layer.filters >= 4 or not layer.channels_last):
            return layer
