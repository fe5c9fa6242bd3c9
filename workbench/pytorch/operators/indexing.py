"""Gathers: reads at indices that are data. A bad index makes the call raise, as it does in PyTorch."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.frontend.traced_values import typed
from workbench.ir import BOOL, UINT8, Checked
from workbench.pytorch.operators.elements import broadcast_element, guarded, is_empty, is_surely, replaced
from workbench.pytorch.operators.promotion import converted, dtype_of, operand, result_type
from workbench.pytorch.operators.table import aten, implements, refuse


def checked(index: Value, x: Tensor, dim: int) -> Value:
    """An index into a dimension of `x` for an operator in which a negative one is an error."""
    return Value(typed(Checked(index.typed.expr, x.buffer.shape[dim], x.name, wraps=False)))


@implements(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if any(key is not None and dtype_of(key) in (BOOL, UINT8) for key in indices):
        refuse("indexing by a mask", "the result's shape would depend on data", "use torch.where")
    return x[tuple(slice(None) if key is None else key for key in indices)]


@implements(aten.gather.default)
def gather(x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    if is_empty(indices):
        return define(indices.shape, lambda *i: operand(0, dtype_of(x)), "gathered")
    x = x if x.ndim else x[None]
    return define(indices.shape, lambda *i: x[replaced(i, dim, checked(indices[i], x, dim))], "gathered")


@implements(aten.index_select.default)
def index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    if not x.ndim:
        return gather(x, 0, indices.reshape(()))
    indices = indices if indices.ndim else indices[None]
    shape = replaced(x.shape, dim, indices.shape[0])
    return define(shape, lambda *i: x[replaced(i, dim, checked(indices[i[dim]], x, dim))], "gathered")


@implements(aten.take.default)
def take(x: Tensor, indices: Tensor) -> Any:
    return x.reshape(x.size)[indices]


@implements(aten.embedding)
def embedding(table: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor:
    shape = (*indices.shape, table.shape[1])
    return define(shape, lambda *i: table[checked(indices[i[:-1]], table, 0), i[-1]], "embedding")


_NO_SCATTER = "a program cannot write at positions that are data"


def _scatter_one(x: Tensor, dim: int, indices: Tensor, source: Any, combine: Callable[..., Any]) -> Tensor:
    """A scatter of one element to each line, as in the gradient of `max(dim)`. It is a comparison."""
    if is_empty(indices):
        return x
    if indices.ndim and not is_surely(indices.shape[dim] == 1):
        refuse("a scatter of several elements along a dimension", _NO_SCATTER)
    line, labels = (y if y.ndim else y[None] for y in (x, indices))
    source = source[None] if isinstance(source, Tensor) and not source.ndim else source

    def element(*index: Any) -> Any:
        at = replaced(index, dim, 0)
        new = combine(line[index], operand(source[at] if isinstance(source, Tensor) else source, dtype_of(x)))
        value = wb.where(checked(labels[at], line, dim) == index[dim], new, line[index])
        return guarded([i < size for i, size in zip(at, labels.shape)], value, line[index])

    return define(line.shape, element, "scattered").reshape(x.shape)


implements(aten.scatter.src, aten.scatter.value)(partial(_scatter_one, combine=lambda old, new: new))
implements(aten.scatter_add.default)(partial(_scatter_one, combine=operator.add))


@implements(aten.index_put)
def index_put(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Any:
    """Only `x[mask] = number`, which is a `where`."""
    *skipped, mask = indices
    is_mask = mask is not None and dtype_of(mask) in (BOOL, UINT8) and all(key is None for key in skipped)
    if not is_mask or not is_surely(value.size == 1):
        refuse("aten.index_put, which is a scatter", _NO_SCATTER)
    mask, value = mask[(..., *[None] * (x.ndim - len(skipped) - mask.ndim))], value.reshape(())
    new = converted(value, dtype_of(x))
    return np.where(mask, x + new if accumulate else new, x)


@implements(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Tensor,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    """A binary search, unrolled: each step decides one bit of the position."""
    length, dtype = sequence.shape[-1], result_type([sequence, values])
    if not isinstance(length, int):
        refuse("a search in a sequence of symbolic length", "its steps are unrolled", "fix that length")
    sequence = sequence if sorter is None else gather(sequence, -1, sorter)
    is_after = operator.gt if right or side == "right" else operator.ge

    def element(*index: Any) -> Any:
        value, position = operand(broadcast_element(values, index), dtype), np.int64(0)
        for bit in reversed(range(length.bit_length())):
            tried = position + 2**bit
            probe = operand(sequence[*index[: sequence.ndim - 1], wb.minimum(tried, length) - 1], dtype)
            position = wb.where((tried <= length) & ~is_after(probe, value), tried, position)
        return position

    return define(getattr(values, "shape", ()), element, "position")


@implements(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Any, boundaries: Tensor, **options: bool) -> Tensor:
    return searchsorted(boundaries, values, **options)
