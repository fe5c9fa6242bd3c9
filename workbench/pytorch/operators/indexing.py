"""Gathers: reads at indices that are data. A bad index makes the call raise, as it does in PyTorch."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.frontend.iteration import iterate
from workbench.frontend.traced_values import typed
from workbench.ir import BOOL, INDEX, UINT8, Checked
from workbench.pytorch.operators.elements import broadcast_element, is_empty, replaced
from workbench.pytorch.operators.promotion import dtype_of, operand, result_type
from workbench.pytorch.operators.table import aten, implements, refuse


def checked(index: Value, x: Tensor, dim: int, wraps: bool = False) -> Value:
    """An index into a dimension of `x`. A negative one is an error, or with `wraps` counts from the end."""
    if not dtype_of(index).is_integer:
        refuse(f"an index of {dtype_of(index)}", "it must be an integer", "convert it with .long()")
    return Value(typed(Checked(index.typed.expr, x.buffer.shape[dim], x.name, wraps)))


def clamped(index: Value, x: Tensor, dim: int) -> Value:
    """An index that is moved into a dimension of `x`. It needs no check, so no call has to wait for one."""
    inside = wb.maximum(wb.minimum(index.astype("int64"), x.shape[dim] - 1), 0)
    return Value(typed(inside.typed.expr.astype(INDEX)))


def is_mask(key: Tensor | None) -> bool:
    return key is not None and dtype_of(key) in (BOOL, UINT8)


@implements(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if any(map(is_mask, indices)):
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


@implements(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Tensor,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    """A binary search: the answer lies at most `left` beyond `position`, and each step halves that."""
    length, dtype = sequence.shape[-1], result_type([sequence, values])
    sequence = sequence if sorter is None else gather(sequence, -1, sorter)
    is_after = operator.gt if right or side == "right" else operator.ge

    def element(*index: Any) -> Any:
        value = operand(broadcast_element(values, index), dtype)

        def halved(state: Any) -> tuple[Any, Any]:
            position, left = state
            tried = position + (left - left // 2)
            probe = operand(sequence[*index[: sequence.ndim - 1], clamped(tried - 1, sequence, -1)], dtype)
            return wb.where(is_after(probe, value), position, tried), left // 2

        steps = length.bit_length() if isinstance(length, int) else 64
        until = None if isinstance(length, int) else lambda state: state[1] == 0
        return iterate(halved, (np.int64(0), length), steps, until)[0] if steps else np.int64(0)

    return define(getattr(values, "shape", ()), element, "position")


@implements(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Any, boundaries: Tensor, **options: bool) -> Tensor:
    return searchsorted(boundaries, values, **options)
