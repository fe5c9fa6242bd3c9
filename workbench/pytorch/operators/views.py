"""Operators that rearrange elements, and the gradients of those that leave some out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.elements import (
    axes_of,
    ceil_div,
    guarded,
    is_empty,
    is_surely,
    raveled,
    replaced,
    within,
)
from workbench.pytorch.operators.promotion import converted, dtype_of, operand, result_type
from workbench.pytorch.operators.table import aten, implements
from workbench.pytorch.operators.windows import SlidingWindows, joined, sliding, tap_axes

_END = 2**62  # PyTorch writes the open end of a slice as the largest int64


@implements(aten.view.default, aten._unsafe_view, aten._reshape_alias)
def view(x: Tensor, shape: Sequence[Any], strides: Any = None) -> Any:
    return x.reshape(tuple(shape))


@implements(aten.permute)
def permute(x: Tensor, dims: Sequence[int]) -> Any:
    return np.transpose(x, dims)


@implements(aten.transpose.int, aten.t)
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Any:
    return np.swapaxes(x, first, second) if x.ndim else x


@implements(aten.expand)
def expand(x: Tensor, shape: Sequence[Any], implicit: bool = False) -> Any:
    old = (1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(x, [kept if is_surely(new == -1) else new for kept, new in zip(old, shape)])


@implements(aten.unsqueeze)
def unsqueeze(x: Tensor, dim: int) -> Any:
    return np.expand_dims(x, dim)


@implements(aten.squeeze)
def squeeze(x: Tensor, dims: Any = None) -> Any:
    ones = [axis for axis in axes_of(x, dims) if is_surely(x.shape[axis] == 1)]
    return np.squeeze(x, tuple(ones)) if ones and dims != [] else x


def _along(x: Tensor, dim: int, key: Any) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), key, ...)]


@implements(aten.select.int)
def select(x: Tensor, dim: int, index: Any) -> Any:
    return _along(x, dim, index)


def _clamped(bound: Any, size: Any, default: Any) -> Any:
    """An end of a slice, as a position from 0 to `size`."""
    if bound is None:
        return default
    if isinstance(bound, int) and abs(bound) >= _END:
        return size if bound > 0 else 0
    position = bound + size if is_surely(bound < 0) else guarded([bound >= 0], bound, bound + size)
    if is_surely(position >= 0) and is_surely(position <= size):
        return position
    return wb.clip(position, 0, size)


@implements(aten.slice.Tensor)
def slice_along(x: Tensor, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    return _along(x, dim, slice(start, None if isinstance(stop, int) and stop >= _END else stop, step))


@implements(aten.slice_scatter)
def slice_scatter(
    x: Tensor, source: Any, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> Any:
    """`x` with a slice replaced. Each element knows which of the two it comes from, so this is a gather."""
    first = _clamped(start, x.shape[dim], 0)

    def element(*index: Any) -> Any:
        j, rest = divmod(index[dim] - first, step)
        new = operand(source[replaced(index, dim, j)], dtype_of(x))
        return guarded([rest == 0, *within(j, source.shape[dim])], new, x[index])

    return x if is_empty(source) else define(x.shape, element, "updated")


@implements(aten.select_scatter)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Any:
    return slice_scatter(x, np.expand_dims(source, dim), dim, index)


@implements(aten.split_with_sizes)
def split(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    pieces, start = [], 0
    for size in sizes:
        pieces.append(slice_along(x, dim, start, start + size))
        start += size
    return pieces


@implements(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dtype = result_type(tensors)
    parts = [x for x in tensors if x.ndim != 1 or not is_empty(x)]  # a tensor of shape (0,) goes with any
    return np.concatenate([converted(x, dtype) for x in parts], dim) if parts else tensors[0]


@implements(aten.flip)
def flip(x: Tensor, dims: Sequence[int]) -> Any:
    return np.flip(x, tuple(dims)) if x.ndim and dims else x


@implements(aten.roll)
def roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Any:
    if is_empty(x) or not x.ndim:
        return x
    return np.roll(x, tuple(shifts), tuple(dims)) if dims else np.roll(x, shifts[0])


@implements(aten.repeat)
def repeat(x: Tensor, times: Sequence[Any]) -> Any:
    return np.tile(x, tuple(times))


@implements(aten.tril)
def tril(x: Tensor, diagonal: int = 0) -> Any:
    return np.tril(x, diagonal)


@implements(aten.triu)
def triu(x: Tensor, diagonal: int = 0) -> Any:
    return np.triu(x, diagonal)


@implements(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    return np.diagonal(x, offset, first, second)


@implements(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    def element(*index: Any) -> Any:
        row, column = index[first], index[second]
        others = [i for dim, i in enumerate(index) if dim not in (first % x.ndim, second % x.ndim)]
        new = operand(source[*others, row if offset >= 0 else column], dtype_of(x))
        return wb.where(column - row == offset, new, x[index])

    return x if is_empty(source) else define(x.shape, element, "updated")


@implements(aten.unfold)
def unfold(x: Tensor, dim: int, length: int, step: int) -> Any:
    if not x.ndim:
        return x[None][:length]
    dim, shape = dim % x.ndim, (*replaced(x.shape, dim, (x.shape[dim] - length) // step + 1), length)
    return define(shape, lambda *i: x[replaced(i[:-1], dim, i[dim] * step + i[-1])], "windows", view=True)


@implements(aten.unfold_backward)
def unfold_backward(grad: Tensor, shape: Sequence[Any], dim: int, length: int, step: int) -> Any:
    if not shape:
        return grad.sum()
    dim %= len(shape)
    windows, j = (
        SlidingWindows(shape[dim], grad.shape[dim], length, step),
        wb.axis(ceil_div(length, step), "r"),
    )

    def element(*index: Any) -> Any:
        window, exists = windows.spanning(index[dim], j)
        return wb.sum(guarded(exists, grad[*replaced(index, dim, window), index[dim] - window * step], 0), j)

    return define(shape, element, "unfold_grad")


@implements(aten.col2im.default)
def fold(x: Tensor, sizes: Sequence[Any], lengths: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    """Each pixel gathers from the windows that cover it, where PyTorch's decomposition would scatter."""
    windows = sliding(sizes, lengths, stride, padding, dilation)
    offsets, lengths = tap_axes([along.length for along in windows]), [along.length for along in windows]
    channels = x.shape[-2] // math.prod(lengths)

    def element(*index: Any) -> Any:
        places, exists = joined([along.with_tap(*pair) for along, *pair in zip(windows, index[-2:], offsets)])
        row = raveled([index[-3], *offsets], [channels, *lengths])
        column = raveled(places, [along.count for along in windows])
        return wb.sum(guarded(exists, x[*index[:-3], row, column], 0), *offsets)

    return define((*x.shape[:-2], channels, *sizes), element, "folded")


@implements(aten.constant_pad_nd)
def constant_pad(x: Tensor, pads: Sequence[Any], value: Any = 0) -> Any:
    """Pads come in pairs, from the last dimension on. A negative one crops."""
    before, after = ([0] * (x.ndim - len(pads) // 2) + list(pads[side::2][::-1]) for side in (0, 1))

    def element(*index: Any) -> Any:
        source = [i - pad for i, pad in zip(index, before)]
        inside = [test for i, size in zip(source, x.shape) for test in within(i, size)]
        fill = operand(value, dtype_of(x)).astype(x.dtype)
        return fill if is_empty(x) else guarded(inside, x[*source], fill)

    return define(
        [low + size + high for low, size, high in zip(before, x.shape, after)], element, "padded", view=True
    )
