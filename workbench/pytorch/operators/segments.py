"""Reductions over runs whose ends are data: `segment_reduce` and `embedding_bag`. Each is a ragged axis."""

import math
from typing import Any

import numpy as np

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.creation import arange, full
from workbench.pytorch.operators.elements import guarded, is_empty, replaced, within
from workbench.pytorch.operators.indexing import checked, clamped, embedding, searchsorted
from workbench.pytorch.operators.promotion import converted, dtype_of, operand, widened
from workbench.pytorch.operators.scatters import embedding_backward, scatter_reduce
from workbench.pytorch.operators.table import aten, implements, refuse

_SUM, _MEAN, _MAX = 0, 1, 2  # PyTorch's codes for a bag's `mode`
_REDUCERS = {
    "sum": (wb.sum, np.add),
    "mean": (wb.sum, np.add),
    "prod": (wb.prod, np.multiply),
    "max": (wb.max, np.maximum),
    "min": (wb.min, np.minimum),
}
_REDUCERS |= {"amax": _REDUCERS["max"], "amin": _REDUCERS["min"]}


def _offsets(lengths: Any, offsets: Any) -> Any:
    """Where each segment starts, and then where the last one ends."""
    if offsets is not None:
        return offsets
    return np.cumsum(np.pad(lengths, [(0, 0)] * (lengths.ndim - 1) + [(1, 0)]), -1)


@implements(aten.segment_reduce.default)
def segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Any = None,
    offsets: Any = None,
    initial: Any = None,
    **options: Any,
) -> Tensor:
    if reduce not in _REDUCERS:
        refuse(f"a reduction by {reduce!r}", "PyTorch has no such one", f"use one of {', '.join(_REDUCERS)}")
    offsets, (over, combine) = _offsets(lengths, offsets), _REDUCERS[reduce]
    dim = offsets.ndim - 1

    def element(*index: Any) -> Any:
        start, stop = (offsets[*index[:dim], index[dim] + side] for side in (0, 1))
        k = wb.axis(stop, "r", start)
        total = over(data[replaced(index, dim, k)], k)
        total = total if initial is None else combine(total, operand(initial, dtype_of(data)))
        if reduce != "mean":
            return total
        count = stop - start if initial is None else wb.maximum(stop - start, 1)
        return total / count.astype(dtype_of(data).computed_as)

    return define(replaced(data.shape, dim, offsets.shape[-1] - 1), element, "segments")


def _segment_of(offsets: Tensor, length: Any) -> Any:
    """For each position below `length`, the last of the offsets that is not beyond it, or else -1."""
    positions: Any = np.broadcast_to(arange(length), (*offsets.shape[:-1], length))
    return searchsorted(offsets, positions, right=True) - 1


@implements(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, output_size: Any = None) -> Any:
    """Each position, as many times as its count says."""
    if output_size is None:
        refuse("repeat_interleave by a tensor", "the result's shape would depend on data", "pass output_size")
    return _segment_of(_offsets(repeats, None), output_size)


def _spread(totals: Tensor, segments: Tensor) -> Tensor:
    """Each segment's value at its elements, and 0 at those that are in no segment."""
    dim = segments.ndim - 1

    def element(*index: Any) -> Any:
        segment = segments[index[: dim + 1]]
        value = totals[replaced(index, dim, clamped(segment, totals, dim))]
        return guarded(within(segment, totals.shape[dim]), value, 0)

    shape = replaced(totals.shape, dim, segments.shape[dim])
    return full(shape, 0, totals.dtype) if is_empty(totals) else define(shape, element, "spread")


@implements(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    grad: Tensor,
    result: Tensor,
    data: Tensor,
    reduce: str,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: Any = None,
) -> Any:
    offsets, grad, data = _offsets(lengths, offsets), widened(grad), widened(data)
    dim = offsets.ndim - 1
    segments = _segment_of(offsets, data.shape[dim])

    def spread(totals: Tensor) -> Any:
        return _spread(totals, segments)

    def count(mask: Any) -> Any:
        return segment_reduce(converted(mask, grad.dtype), "sum", offsets=offsets)

    if reduce == "sum":
        return spread(grad)
    if reduce == "mean":
        return spread(grad / converted(np.diff(offsets), grad.dtype)[(..., *[None] * (data.ndim - 1 - dim))])
    if reduce == "prod":  # the product of the others, which a zero must not be divided out of
        factors: Any = np.where(data == 0, 1, data)
        others = spread(grad * segment_reduce(factors, "prod", offsets=offsets, initial=initial)) / factors
        return np.where(spread(count(data == 0)) > (data == 0), 0, others)
    is_extreme = np.isnan(data) | (data == spread(result))
    return np.where(is_extreme, spread(grad / count(is_extreme)), 0)


@implements(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Any = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Any, ...]:
    """The bags, and for the gradient: each index's bag, each bag's size, and the rows of the maxima."""
    count, wide = offsets.shape[0] - has_last_offset, dtype_of(table).computed_as

    def ends(bag: Any) -> tuple[Any, Any]:
        return offsets[bag], guarded([bag + 1 < offsets.shape[0]], offsets[bag + 1], indices.shape[0])

    def members(bag: Any) -> Any:
        start, stop = ends(bag)
        return wb.axis(stop, "r", start)

    def unless_padding(k: Any, value: Any, otherwise: Any) -> Any:
        return value if padding < 0 else wb.where(indices[k] == padding, otherwise, value)

    def term(k: Any, column: Any) -> Any:
        value = table[checked(indices[k], table, 0), column].astype(wide)
        value = value if weights is None else value * weights[k]
        return unless_padding(k, value, -math.inf if mode == _MAX else 0)

    def size(bag: Any) -> Any:
        (start, stop), k = ends(bag), members(bag)
        return stop - start if padding < 0 else wb.sum(indices[k] != padding, k)

    def element(bag: Any, column: Any) -> Any:
        k = members(bag)
        if mode == _MAX:
            return wb.where(sizes[bag] > 0, wb.max(term(k, column), k), 0)
        total = wb.sum(term(k, column), k)
        return total / wb.maximum(sizes[bag], 1).astype(wide) if mode == _MEAN else total

    def best_row(bag: Any, column: Any) -> Any:
        return wb.where(sizes[bag] > 0, indices[wb.argmax(term(k := members(bag), column), k)], 0)

    shape, sizes = (count, table.shape[1]), define((count,), size, "bag_size")
    best_rows = define(shape, best_row, "best_row") if mode == _MAX else sizes
    return define(shape, element, "bags"), _segment_of(offsets, indices.shape[0]), sizes, best_rows


@implements(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Any,
    sizes: Tensor,
    best_rows: Tensor,
    rows: Any,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Any,
    padding: int = -1,
) -> Any:
    """`bags` is found again, as PyTorch leaves it empty in some modes."""
    if sparse:
        refuse("a sparse gradient", "a program's results are dense")
    grad = widened(grad)
    if mode == _MAX:
        table = full((rows, grad.shape[1]), 0, grad.dtype)
        return scatter_reduce(table, 0, best_rows, np.where(sizes[:, None] > 0, grad, 0), "sum")
    if mode == _MEAN:
        grad = grad / np.maximum(converted(sizes, grad.dtype), 1)[:, None]
    shares = _spread(grad, _segment_of(offsets, indices.shape[0]))
    shares = shares if weights is None else shares * weights[:, None]
    return embedding_backward(shares, indices, rows, padding, by_frequency)


@implements(aten._embedding_bag_per_sample_weights_backward.default)
def bag_weights_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Any, mode: int, padding: int = -1
) -> Any:
    shares = _spread(widened(grad), _segment_of(offsets, indices.shape[0]))
    return np.where(indices == padding, 0, (shares * embedding(table, indices)).sum(1))
