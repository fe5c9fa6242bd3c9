"""`grid_sample` in two and three dimensions: interpolation at positions that are data."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.creation import full_like
from workbench.pytorch.operators.elements import guarded, unraveled, within
from workbench.pytorch.operators.indexing import clamped
from workbench.pytorch.operators.promotion import dtype_of
from workbench.pytorch.operators.resampling import cubic_slopes, cubic_weights
from workbench.pytorch.operators.scatters import Scattering, reduced
from workbench.pytorch.operators.table import aten, implements

_LINEAR, _NEAREST, _CUBIC = 0, 1, 2  # PyTorch's codes for `mode`
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2  # and for `padding_mode`
_WIDTHS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}


class Tap(NamedTuple):
    """One of the inputs that a sample reads along one dimension."""

    place: Any  # a whole number as a float, which may lie outside
    weight: Any
    slope: Any  # of the weight, by the grid's coordinate


class Sampler(NamedTuple):
    """A call's arguments. A sample is an index of the grid, without that of the coordinate."""

    x: Tensor
    grid: Tensor
    mode: int
    padding: int
    aligns_corners: bool

    def taps(self, sample: Sequence[Any]) -> list[list[Tap]]:
        """The taps along each dimension. The grid lists its coordinates from the last dimension on."""
        wide, sizes = dtype_of(self.x).computed_as, self.x.shape[2:]
        return [
            self._along(self.grid[*sample, len(sizes) - 1 - dim].astype(wide), size)
            for dim, size in enumerate(sizes)
        ]

    def _along(self, coordinate: Any, size: Any) -> list[Tap]:
        scale = (size - self.aligns_corners) / 2
        position = coordinate * scale + (size - 1) / 2
        if self.mode == _CUBIC:  # its taps are padded one by one
            t, first = position - wb.floor(position), wb.floor(position) - 1
            pairs = enumerate(zip(cubic_weights(t), cubic_slopes(t)))
            return [
                Tap(self._padded(first + j, size)[0], weight, slope * scale) for j, (weight, slope) in pairs
            ]
        position, slope = self._padded(position, size)
        if self.mode == _NEAREST:
            return [Tap(wb.rint(position), 1, 0)]
        below, slope = wb.floor(position), slope * scale
        return [Tap(below, 1 - (position - below), -slope), Tap(below + 1, position - below, slope)]

    def _padded(self, position: Any, size: Any) -> tuple[Any, Any]:
        """Where a position outside reads, and the derivative of that."""
        if self.padding == _ZEROS:
            return position, 1
        slope: Any = 1
        if self.padding == _REFLECTION:
            edge, span = 0 if self.aligns_corners else -0.5, wb.maximum(size - self.aligns_corners, 1)
            phase = (position - edge) % (2 * span)
            position = edge + wb.minimum(phase, 2 * span - phase)
            slope = wb.where(phase < span, 1, -1)
        return wb.clip(position, 0, size - 1), wb.where((position > 0) & (position < size - 1), slope, 0)

    def is_inside(self, corner: Sequence[Tap]) -> list[Any]:
        return [test for tap, size in zip(corner, self.x.shape[2:]) for test in within(tap.place, size)]

    def cell(self, n: Any, c: Any, corner: Sequence[Tap]) -> tuple[Any, ...]:
        return n, c, *(clamped(tap.place, self.x, dim) for dim, tap in enumerate(corner, 2))

    def value(self, n: Any, c: Any, taps: Sequence[Sequence[Tap]]) -> Any:
        def term(corner: Sequence[Tap]) -> Any:
            return guarded(self.is_inside(corner), _weighted(self.x[self.cell(n, c, corner)], corner), 0)

        return reduce(operator.add, map(term, itertools.product(*taps)))


def _weighted(value: Any, corner: Sequence[Tap]) -> Any:
    return value * reduce(operator.mul, (tap.weight for tap in corner))


def _chosen(j: Any, choices: Sequence[Any]) -> Any:
    """`choices[j]` for a traced `j`."""
    return choices[0] if len(choices) == 1 else wb.where(j == 0, choices[0], _chosen(j - 1, choices[1:]))


@implements(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    sampler = Sampler(x, grid, *options)
    shape = (*x.shape[:2], *grid.shape[1:-1])
    return define(shape, lambda n, c, *at: sampler.value(n, c, sampler.taps((n, *at))), "sampled")


@implements(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> tuple[Any, Any]:
    sampler = Sampler(x, grid, *options[:3])
    return _input_gradient(grad, sampler), _grid_gradient(grad, sampler)


def _input_gradient(grad: Tensor, sampler: Sampler) -> Any:
    """One scatter, with an update for each corner of each sample."""
    widths = [_WIDTHS[sampler.mode]] * (grad.ndim - 2)

    def corner(n: Any, number: Any, at: Sequence[Any]) -> list[Tap]:
        pairs = zip(unraveled(number, widths), sampler.taps((n, *at)))
        return [Tap(*(_chosen(j, field) for field in zip(*taps))) for j, taps in pairs]

    def value(n: Any, c: Any, number: Any, *at: Any) -> Any:
        taps = corner(n, number, at)
        return guarded(sampler.is_inside(taps), _weighted(grad[n, c, *at], taps), 0)

    shape = (*grad.shape[:2], math.prod(widths), *grad.shape[2:])
    writes = Scattering(shape, lambda n, c, number, *at: sampler.cell(n, c, corner(n, number, at)), value)
    return reduced(full_like(sampler.x, 0), writes)


def _grid_gradient(grad: Tensor, sampler: Sampler) -> Any:
    """Along a dimension it is the same interpolation, with slopes in place of that dimension's weights."""
    if sampler.mode == _NEAREST:
        return full_like(sampler.grid, 0)
    c = wb.axis(grad.shape[1], "c")

    def along(dim: int) -> Tensor:
        def element(n: Any, *at: Any) -> Any:
            taps = sampler.taps((n, *at))
            taps[dim] = [tap._replace(weight=tap.slope) for tap in taps[dim]]
            return wb.sum(grad[n, c, *at] * sampler.value(n, c, taps), c)

        return define(sampler.grid.shape[:-1], element, "grid_grad")

    return np.stack([along(dim) for dim in reversed(range(grad.ndim - 2))], -1)
