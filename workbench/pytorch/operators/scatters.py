"""Scatters: writes at indices that are data. A bad index makes the call raise, as it does in PyTorch.

Each operator describes its `Scattering`, and `reduced` combines those into the tensor.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define, shapes
from workbench.frontend.arrays.indexing import selection
from workbench.frontend.arrays.scatters import scattered
from workbench.frontend.traced_values import typed
from workbench.ir import BOOL, INDEX, Const
from workbench.pytorch.operators.arithmetic import scaled
from workbench.pytorch.operators.creation import arange, full, full_like
from workbench.pytorch.operators.elements import (
    broadcast_element,
    elementwise,
    guarded,
    is_empty,
    is_surely,
    replaced,
    unraveled,
)
from workbench.pytorch.operators.indexing import checked, clamped, embedding, is_mask, searchsorted
from workbench.pytorch.operators.promotion import converted, dtype_of, operand, widened
from workbench.pytorch.operators.reductions import vector_norm
from workbench.pytorch.operators.table import aten, implements, refuse

# Those that can update their first argument in place, without touching the rest of it.
SCATTERS = {
    *(aten.index_put, aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce, aten.put),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.embedding_renorm),
}
_MOST_COMPARED = 8  # updates of a line, up to which each element compares its position with theirs
_MOST_FACTORS = 4096  # of a line. A GPU has no atomic product, so each element looks through them all.
_ATOMICS = {"set": "set", "sum": "add", "amax": "max", "amin": "min"}
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda old, new: new,
    "sum": operator.add,
    "amax": wb.maximum,
    "amin": wb.minimum,
}


class Scattering(NamedTuple):
    """One update for each index of `shape`. Both functions take that index."""

    shape: Sequence[Any]
    cell: Callable[..., Sequence[Any]]  # in range, or checked
    value: Callable[..., Any]
    dim: int | None = None  # if the cell is the index itself in all the other dimensions

    def of(self, constant: Any) -> "Scattering":
        return self._replace(value=lambda *index: constant)


def reduced(x: Tensor, writes: Scattering, reduce: str = "sum", include_self: bool = True) -> Any:
    """`x` after the updates. `reduce` is "set" or one of `scatter_reduce`'s."""
    if any(is_surely(size == 0) for size in writes.shape):
        return x
    if reduce == "mean":
        counts = reduced(full_like(x, int(include_self), "int32"), writes.of(1))
        total, counts = reduced(x, writes, "sum", include_self), np.maximum(counts, 1)
        return total / converted(counts, dtype_of(x).computed_as) if dtype_of(x).is_float else total // counts
    if not include_self:
        x = reduced(x, writes.of(_identity(reduce, x)), "set")
    if reduce == "prod":
        return _multiplied(x, writes)
    x, dim = widened(x) if reduce == "sum" else x, writes.dim
    if dim is not None and isinstance(writes.shape[dim], int) and writes.shape[dim] <= _MOST_COMPARED:
        return _compared(x, writes, dim, _COMBINE[reduce])
    return _updated(x, writes, _ATOMICS[reduce])


def _identity(reduce: str, x: Tensor) -> Any:
    if reduce in ("sum", "prod"):
        return int(reduce == "prod")
    dtype = dtype_of(x)
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    return low if reduce == "amax" else high


def _updated(x: Tensor, writes: Scattering, op: str) -> Any:
    """A scatter proper, whose threads run over the updates."""
    dtype = dtype_of(x)
    target = converted(x, "int32") if dtype.itemsize == 1 and op != "set" else x  # no atomics on bytes

    def cell_of(axes: Any) -> list[Any]:
        return [typed(i).expr.astype(INDEX) for i in writes.cell(*map(Value, map(typed, axes)))]

    def value_of(axes: Any) -> Value:
        return operand(writes.value(*map(Value, map(typed, axes))), dtype)

    return converted(scattered(op, target, shapes.as_extents(writes.shape), cell_of, value_of), dtype)


def _in_line(writes: Scattering, index: Sequence[Any], dim: int) -> list[Any]:
    """The conditions for the line through this element to have updates."""
    return [i < size for i, size in zip(replaced(index, dim), replaced(writes.shape, dim))]


def _compared(x: Tensor, writes: Scattering, dim: int, combine: Callable[[Any, Any], Any]) -> Tensor:
    """A few updates to each line, as in the gradient of `max(dim)`. This form fuses with its neighbours."""

    def element(*index: Any) -> Any:
        value = x[index]
        for at in (replaced(index, dim, j) for j in range(writes.shape[dim])):
            new = combine(value, operand(writes.value(*at), dtype_of(x)))
            value = wb.where(writes.cell(*at)[dim] == index[dim], new, value)
        return guarded(_in_line(writes, index, dim), value, x[index])

    return define(x.shape, element, "scattered")


def _multiplied(x: Tensor, writes: Scattering) -> Tensor:
    dim = writes.dim
    assert dim is not None
    if not isinstance(count := writes.shape[dim], int) or count > _MOST_FACTORS:
        reason = f"a GPU has no atomic product, so a line may have a fixed number up to {_MOST_FACTORS:,}"
        refuse(f"a scatter of {count} factors", reason, "add logarithms, or use torch.segment_reduce")
    j = wb.axis(count, "r")

    def element(*index: Any) -> Any:
        at = replaced(index, dim, j)
        factor = wb.where(writes.cell(*at)[dim] == index[dim], operand(writes.value(*at), dtype_of(x)), 1)
        return x[index] * wb.prod(guarded(_in_line(writes, index, dim), factor, 1), j).astype(x.dtype)

    return define(x.shape, element, "scattered")


def _require_shape(source: Tensor, shape: Sequence[Any]) -> None:
    """Tracing does not check every operator's arguments, and nothing checks the reads of an update."""
    for first, second in itertools.permutations([source.extents, shapes.as_extents(shape)]):
        shapes.require_broadcast(first, second)


def _shaped_like(x: Tensor, result: Any) -> Any:
    """The result without the axis that `_with_an_axis` added. A needless view would cost a copy."""
    return result if x.ndim else result.reshape(())


def _with_an_axis(x: Any) -> Any:
    return x[None] if isinstance(x, Tensor) and not x.ndim else x


@implements(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, indices: Tensor, source: Any, reduce: str, include_self: bool = True
) -> Any:
    lines, indices, source = map(_with_an_axis, (x, indices, source))
    writes = Scattering(
        indices.shape,
        lambda *i: replaced(i, dim, checked(indices[i], lines, dim)),
        lambda *i: source[i] if isinstance(source, Tensor) else source,
        dim,
    )
    return _shaped_like(x, reduced(lines, writes, reduce, include_self))


@implements(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Tensor, dim: int, indices: Tensor, source: Any, reduce: str = "set") -> Any:
    return scatter_reduce(x, dim, indices, source, {"add": "sum", "multiply": "prod"}.get(reduce, reduce))


implements(aten.scatter_add.default)(partial(scatter_reduce, reduce="sum"))


def _slices(
    x: Tensor, dim: int, indices: Tensor, value: Callable[..., Any], wraps: bool = False
) -> Scattering:
    """The updates of whole slices. They are left a scatter however few, so that one can work in place."""
    indices = _with_an_axis(indices)
    shape = replaced(x.shape, dim, indices.shape[0])
    return Scattering(shape, lambda *i: replaced(i, dim, checked(indices[i[dim]], x, dim, wraps)), value)


@implements(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    lines, source = _with_an_axis(x), _with_an_axis(source)
    writes = _slices(lines, dim, indices, lambda *i: source[i])
    _require_shape(source, writes.shape)
    writes = writes._replace(dim=dim) if reduce == "prod" else writes
    return _shaped_like(x, reduced(lines, writes, reduce, include_self))


implements(aten.index_copy.default)(partial(index_reduce, reduce="set"))


@implements(aten.index_add.default)
def index_add(x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Any = 1) -> Any:
    scaled_source = elementwise(lambda value: scaled(value, alpha), source, name="scaled")
    return index_reduce(x, dim, indices, scaled_source, "sum")


@implements(aten.index_fill.int_Scalar)
def index_fill(x: Tensor, dim: int, indices: Tensor, value: Any) -> Any:
    lines = _with_an_axis(x)
    return _shaped_like(x, reduced(lines, _slices(lines, dim, indices, lambda *i: value, wraps=True), "set"))


@implements(aten.put.default)
def put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    lines, (flat, indices, source) = _with_an_axis(x), (y.reshape(y.size) for y in (x, indices, source))
    _require_shape(source, indices.shape)
    writes = Scattering(
        indices.shape,
        lambda i: unraveled(checked(indices[i], flat, 0, True), lines.shape),
        lambda i: source[i],
    )
    return _shaped_like(x, reduced(lines, writes, "sum" if accumulate else "set"))


@implements(aten.index_put)
def index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    if any(map(is_mask, indices)):
        return _put_by_mask(x, indices, values, accumulate)
    extents, cell_of = selection(x, tuple(slice(None) if key is None else key for key in indices))
    shapes.require_broadcast(values.extents, extents)
    writes = Scattering(
        [size.value if isinstance(size, Const) else Value(typed(size)) for size in extents],
        lambda *i: cell_of([typed(k).expr for k in i]),
        lambda *i: broadcast_element(values, i),
    )
    return reduced(x, writes, "sum" if accumulate else "set")


def _put_by_mask(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool) -> Tensor:
    """`x[mask] = values`. A mask picks no element twice, so this is a choice at each element."""
    *skipped, mask = indices
    if any(key is not None for key in skipped):
        refuse("a mask beside other indices", "the number of updates depends on data", "use torch.where")
    mask, first, last = converted(mask, BOOL), len(skipped), len(skipped) + mask.ndim
    place = values.ndim - 1 - (x.ndim - last)  # of the dimension of `values` that runs over the picked ones
    count = values.shape[place] if place >= 0 else 1
    shapes.require_broadcast(values.extents, shapes.as_extents((*x.shape[:first], count, *x.shape[last:])))
    running = None if is_surely(count == 1) else _running_count(mask)

    def element(*index: Any) -> Any:
        is_picked, j = mask[index[first:last]], Value(typed(0))
        if running is not None:
            # The index check of `final` fails unless there are exactly as many values as the mask picks.
            final = checked(wb.where(running[(-1,) * mask.ndim] == count, count - 1, -1), values, place)
            j = clamped(running[index[first:last]] - 1, values, place)
            is_picked = (running[index[first:last]] - 1 <= final) & is_picked
        new = operand(broadcast_element(values, (*index[:first], j, *index[last:])), dtype_of(x))
        return wb.where(is_picked, x[index] + new if accumulate else new, x[index])

    return x if is_empty(x) or is_empty(values) else define(x.shape, element, "updated")


def _running_count(mask: Tensor) -> Any:
    """How many elements are true up to each one, in row-major order."""
    return np.cumsum(mask).reshape(mask.shape)


@implements(aten.masked_scatter.default)
def masked_scatter(x: Any, mask: Any, source: Tensor) -> Any:
    (x, mask), source = np.broadcast_arrays(x, mask), source.reshape(source.size)
    running = _running_count(mask)

    def element(*index: Any) -> Any:
        return wb.where(mask[index], source[checked(running[index] - 1, source, 0)], x[index])

    return define(x.shape, element, "updated")


@implements(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[Any]) -> Any:
    """Each element of the source finds by a search where it went."""
    running: Any = np.cumsum(np.broadcast_to(mask, grad.shape))
    places, flat = searchsorted(running, arange(1, math.prod(shape) + 1)), grad.reshape(grad.size)

    def element(i: Any) -> Any:
        return 0 if is_empty(grad) else wb.where(places[i] < grad.size, flat[clamped(places[i], flat, 0)], 0)

    return define(places.shape, element, "picked").reshape(tuple(shape))


@implements(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Tensor, indices: Tensor, sizes: Sequence[Any], *window: Any) -> Any:
    """An index counts through the last dimensions of the result."""
    lead = x.ndim - len(sizes)
    result = full((*x.shape[:lead], *sizes), 0, x.dtype)
    planes = result.reshape(*x.shape[:lead], math.prod(sizes))

    def cell(*index: Any) -> tuple[Any, ...]:
        return *index[:lead], *unraveled(checked(indices[index], planes, -1), sizes)

    return reduced(result, Scattering(x.shape, cell, lambda *i: x[i]), "set")


@implements(aten.embedding_dense_backward.default)
def embedding_backward(grad: Tensor, indices: Tensor, rows: Any, padding: Any, by_frequency: bool) -> Any:
    table = full((rows, grad.shape[-1]), 0, dtype_of(grad).computed_as)
    uses = Scattering(indices.shape, lambda *i: [checked(indices[i], table, 0)], lambda *i: 1)
    counts = reduced(full((rows,), 0, "int32"), uses) if by_frequency else None

    def value(*index: Any) -> Any:
        (row,), share = uses.cell(*index[:-1]), operand(grad[index], dtype_of(table))
        share = share if counts is None else share / counts[row].astype(table.dtype)
        return share if is_surely(padding < 0) else wb.where(row == padding, 0, share)

    return reduced(table, Scattering(grad.shape, lambda *i: (*uses.cell(*i[:-1]), i[-1]), value))


@implements(aten.embedding_renorm.default)
def embedding_renorm(table: Tensor, indices: Tensor, most: Any, order: Any) -> Any:
    """The table with the rows that are looked up shrunk to a norm of at most `most`."""
    indices = indices.reshape(indices.size)
    rows = embedding(table, indices)
    norms = vector_norm(rows, order, [1], keepdim=True)
    shrunk: Any = np.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return index_reduce(table, 0, indices, shrunk, "set")
