"""Upsampling, and padding by reflection or replication.

Along each dimension an output is a weighted sum of a few inputs, its taps. A gradient goes the other way: it
looks through the few outputs that may have read an input, and takes the taps that did.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.elements import ceil_div, guarded, is_surely, replaced, within
from workbench.pytorch.operators.promotion import dtype_of
from workbench.pytorch.operators.table import aten, implements, refuse
from workbench.pytorch.operators.windows import Place

Taps = list[tuple[Any, Any]]  # inputs, each with its weight, or with None if it is the only one
_LONGEST_SIDE = 1 << 20  # how far a formula is tried, for a symbolic size
_CUBIC = -0.75  # PyTorch's parameter of the cubic convolution kernel


def _clamped(index: Any, size: Any) -> Any:
    index = index if is_surely(index >= 0) else wb.maximum(index, 0)
    return index if is_surely(index < size) else wb.minimum(index, size - 1)


@dataclass(frozen=True, eq=False)
class Interpolation:
    """Output `o` lies at `(step * o + start) / unit` among the inputs. Integers keep that exact."""

    size: Any
    count: Any
    width: int  # 1 for the nearest input, 2 for linear, and 4 for cubic
    step: Any
    start: Any
    unit: Any

    def taps(self, o: Any, dtype: Any) -> Taps:
        below, rest = divmod(self.step * o + self.start, self.unit)
        if self.width == 1:
            return [(_clamped(below, self.size), None)]
        t = rest.astype(dtype) / self.unit
        weights = [1 - t, t] if self.width == 2 else cubic_weights(t)
        first = below + 1 - self.width // 2
        return [(_clamped(first + j, self.size), weight) for j, weight in enumerate(weights)]

    @property
    def readers(self) -> Any:
        """The most outputs that read one input."""
        return ceil_div(self.width * self.unit, self.step) if is_surely(self.step > 0) else self.count

    def reader(self, i: Any, j: Any) -> Place:
        """The j-th of the outputs that may read an input."""
        if not is_surely(self.step > 0):
            return j, []
        o = ceil_div((i - self.width // 2) * self.unit - self.start, self.step) + j
        return o, within(o, self.count)


def cubic_weights(t: Any) -> list[Any]:
    """The weights of four neighbours, for a point that lies `t` of the way from the second to the third."""
    near = [((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1 for x in (t, 1 - t)]
    far = [(((x - 5) * x + 8) * x - 4) * _CUBIC for x in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def cubic_slopes(t: Any) -> list[Any]:
    """The derivatives of those by `t`."""
    near = [(3 * (_CUBIC + 2) * x - 2 * (_CUBIC + 3)) * x for x in (t, 1 - t)]
    far = [((3 * x - 10) * x + 8) * _CUBIC for x in (t + 1, 2 - t)]
    return [far[0], near[0], -near[1], -far[1]]


@dataclass(frozen=True, eq=False)
class RoundedNearest:
    """The nearest input as PyTorch finds it, in float32. At some scales that is one off the exact answer."""

    exact: Interpolation
    scale: Any  # a float32

    @property
    def count(self) -> Any:
        return self.exact.count

    def source(self, o: Any) -> Any:
        position = (o.astype("float32") + (0.0 if is_surely(self.exact.start == 0) else 0.5)) * self.scale
        return position.astype("int64")

    def taps(self, o: Any, dtype: Any) -> Taps:
        return [(wb.minimum(self.source(o), self.exact.size - 1), None)]

    @property
    def readers(self) -> Any:
        return self.exact.readers + 2

    def reader(self, i: Any, j: Any) -> Place:
        o, _ = self.exact.reader(i, j - 1)
        return o, within(o, self.count)


@dataclass(frozen=True, eq=False)
class EdgePadding:
    """Padding that repeats the inputs at the edges, or reflects the inputs around them."""

    size: Any
    before: Any
    after: Any
    reflects: bool

    @property
    def count(self) -> Any:
        return self.before + self.size + self.after

    def taps(self, o: Any, dtype: Any) -> Taps:
        i, last = o - self.before, self.size - 1
        return [(_clamped(last - abs(last - abs(i)) if self.reflects else i, self.size), None)]

    @property
    def readers(self) -> Any:
        return 3 if self.reflects else wb.maximum(self.before, 0) + wb.maximum(self.after, 0) + 1

    def reader(self, i: Any, j: Any) -> Place:
        last = self.size - 1
        if not self.reflects:
            o = wb.where(i == 0, 0, wb.maximum(i + self.before, 0)) + j
            return o, within(o, self.count)
        o = wb.where(j == 0, i, wb.where(j == 1, -i, 2 * last - i)) + self.before
        return o, [(j != 1) | (i != 0), (j != 2) | (i != last), *within(o, self.count)]


Resampling = Interpolation | RoundedNearest | EdgePadding


def _resample(x: Tensor, dims: Sequence[Resampling], name: str) -> Tensor:
    lead, dtype = x.ndim - len(dims), dtype_of(x).computed_as

    def term(plane: Sequence[Any], corner: Sequence[tuple[Any, Any]]) -> Any:
        weights = [weight for _, weight in corner if weight is not None]
        return reduce(operator.mul, weights, x[*plane, *(i for i, _ in corner)])

    def element(*index: Any) -> Any:
        corners = itertools.product(*(along.taps(o, dtype) for along, o in zip(dims, index[lead:])))
        return reduce(operator.add, (term(index[:lead], corner) for corner in corners))

    return define((*x.shape[:lead], *(along.count for along in dims)), element, name)


def _gradient(grad: Tensor, shape: Sequence[Any], dims: Sequence[Resampling]) -> Tensor:
    """Undo one dimension at a time."""

    def undone(later: Tensor, dim: int, along: Resampling) -> Tensor:
        j = wb.axis(along.readers, "r")

        def element(*index: Any) -> Any:
            o, exists = along.reader(index[dim], j)
            value = later[replaced(index, dim, o)]
            shares = [
                guarded([i == index[dim]], value if weight is None else value * weight, 0)
                for i, weight in along.taps(o, dtype_of(grad).computed_as)
            ]
            return wb.sum(guarded(exists, reduce(operator.add, shares), 0), j)

        return define(replaced(later.shape, dim, shape[dim]), element, "resampling_grad")

    for dim, along in enumerate(dims, -len(dims)):
        grad = undone(grad, dim, along)
    return grad


def _interpolation(mode: str, size: Any, count: Any, aligns_corners: bool, scale: Any) -> Resampling:
    width = 4 if "cubic" in mode else 2 if "linear" in mode else 1
    if aligns_corners:
        unit = max(count - 1, 1) if isinstance(count, int) else wb.maximum(count - 1, 1)
        return Interpolation(size, count, width, size - 1, 0, unit)
    inputs, outputs = size if isinstance(size, int) else wb.maximum(size, 1), count
    if isinstance(scale, float) and scale > 0 and not (width == 2 and is_surely(size == count)):
        outputs, inputs = Fraction(scale).limit_denominator(1 << 20).as_integer_ratio()
        if is_surely((count - 1) * inputs >= size * outputs):
            refuse("this upsampling", f"a scale of {scale} does not give {count} of {size}", "pass only one")
    elif isinstance(size, int) and isinstance(count, int):
        inputs, outputs = Fraction(size, count).as_integer_ratio()
    # Elements stand at the centres of their cells, but for the plain "nearest", which uses the corners.
    start = inputs - outputs if width > 1 else inputs if "exact" in mode else 0
    exact = Interpolation(size, count, width, 2 * inputs, start, 2 * outputs)
    return exact if width > 1 else _nearest(exact, scale)


def _nearest(exact: Interpolation, scale: Any) -> Resampling:
    """The exact formula if float32 gives the same, since that needs no check of bounds."""
    size, count = (
        n.astype("float32") if isinstance(n, Value) else np.float32(n) for n in (exact.size, exact.count)
    )
    rounded = RoundedNearest(
        exact, np.float32(1 / scale) if isinstance(scale, float) and scale > 0 else size / count
    )
    if isinstance(exact.step, Value) or isinstance(exact.unit, Value):
        return rounded
    every = np.arange(exact.count if isinstance(exact.count, int) else _LONGEST_SIDE)
    is_same = np.array_equal(rounded.source(every), (exact.step * every + exact.start) // exact.unit)
    return exact if is_same else rounded


def _interpolations(
    mode: str, shape: Sequence[Any], counts: Sequence[Any], *options: Any
) -> list[Resampling]:
    aligns_corners, *scales = (False, *options) if "nearest" in mode else options
    along = itertools.zip_longest(shape[2:], counts, scales)
    return [_interpolation(mode, size, count, aligns_corners, scale) for size, count, scale in along]


def upsample(mode: str, x: Tensor, counts: Sequence[Any], *options: Any) -> Tensor:
    if "nearest" not in mode and not dtype_of(x).is_float:
        refuse(f"{mode} of integers", "PyTorch rounds its steps to fixed point", "convert to float first")
    return _resample(x, _interpolations(mode, x.shape, counts, *options), "upsampled")


def upsample_backward(mode: str, grad: Tensor, counts: Any, shape: Sequence[Any], *options: Any) -> Tensor:
    return _gradient(grad, shape, _interpolations(mode, shape, counts, *options))


def _paddings(x: Tensor, pads: Sequence[Any], reflects: bool) -> list[EdgePadding]:
    pairs = zip(reversed(x.shape), pads[::2], pads[1::2])  # from the last dimension on
    return [EdgePadding(size, before, after, reflects) for size, before, after in pairs][::-1]


def pad(reflects: bool, x: Tensor, pads: Sequence[Any]) -> Tensor:
    return _resample(x, _paddings(x, pads, reflects), "padded")


def pad_backward(reflects: bool, grad: Tensor, x: Tensor, pads: Sequence[Any]) -> Tensor:
    return _gradient(grad, x.shape, _paddings(x, pads, reflects))


UPSAMPLINGS = [
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
]
for _name in UPSAMPLINGS:
    implements(getattr(aten, _name).default)(partial(upsample, _name))
    implements(getattr(aten, f"{_name}_backward"))(partial(upsample_backward, _name))
for _kind, _rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
    implements(getattr(aten, f"{_kind}_pad{_rank}d"))(partial(pad, _kind == "reflection"))
    implements(getattr(aten, f"{_kind}_pad{_rank}d_backward"))(partial(pad_backward, _kind == "reflection"))
