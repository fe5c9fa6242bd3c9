"""`topk`, and the sorts and medians that come down to it."""

import math
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend import Tensor
from workbench.frontend.arrays import define, top_k
from workbench.frontend.arrays.ranking import MAX_K
from workbench.ir import FLOAT32, FLOAT64
from workbench.pytorch.operators.creation import full
from workbench.pytorch.operators.elements import is_empty, replaced
from workbench.pytorch.operators.indexing import clamped
from workbench.pytorch.operators.promotion import converted, dtype_of
from workbench.pytorch.operators.table import aten, implements, refuse


def _read_at(x: Tensor, dim: int, positions: Any) -> Tensor:
    """A gather at positions that are known to be in range."""
    return define(positions.shape, lambda *i: x[replaced(i, dim, clamped(positions[i], x, dim))], "ranked")


def _smallest(x: Tensor, k: int) -> Any:
    """The positions of the k smallest along the last axis, with NaN last: the top k of reversed keys."""
    dtype = dtype_of(x)
    if not dtype.is_float:
        return top_k(~x, k)[1]
    if dtype is not FLOAT64:
        # Infinity and then NaN must follow every number, and only a wider type has room for both.
        wide = np.float64 if dtype is FLOAT32 else np.float32
        keys = np.where(np.isnan(x), -math.inf, np.maximum(-converted(x, wide), np.finfo(wide).min))
        return top_k(keys, k)[1]
    is_number = x < math.inf
    keys, of_numbers = top_k(np.where(is_number, -x, -math.inf), k)
    of_others = top_k(converted(is_number, "int32") - np.isnan(x), k)[1]
    return np.where(keys > -math.inf, of_numbers, of_others)


@implements(aten.topk.default)
def topk(x: Any, k: Any, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> tuple[Any, Any]:
    """The values and their positions. The first of equal ones comes first."""
    if not x.ndim:
        return x, 0
    if not isinstance(k, int) or k > MAX_K:
        fix = "use topk with a smaller k, or leave this step to PyTorch"
        refuse(f"the order of {k} elements", f"their number must be fixed, and at most {MAX_K:,}", fix)
    lines = np.moveaxis(x, dim, -1)
    if largest:
        values, positions = top_k(lines, k)
    else:
        positions = _smallest(lines, k)
        values = _read_at(lines, -1, positions)
    return np.moveaxis(values, -1, dim), np.moveaxis(positions, -1, dim)


def _length(x: Tensor, dim: int) -> Any:
    return x.shape[dim] if x.ndim else 1


@implements(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Any, Any]:
    if descending or not x.ndim:
        return topk(x, _length(x, dim), dim)
    # The descending order of the mirrored line, read from its end, has NaN last and equal ones in order.
    values, positions = topk(np.flip(x, dim), x.shape[dim], dim)
    return np.flip(values, dim), x.shape[dim] - 1 - np.flip(positions, dim)


def _of_rank(x: Tensor, count: Any, rank: Any, dim: int, keepdim: bool) -> tuple[Any, Any]:
    """The value and the position that has `rank` others before it, among the `count` smallest."""
    if not x.ndim:
        return x, 0
    _, positions = topk(x, count, dim, largest=False)
    position = _read_at(positions, dim, np.broadcast_to(rank, replaced(x.shape, dim, 1)))
    value = _read_at(x, dim, position)
    return (value, position) if keepdim else (np.squeeze(value, dim), np.squeeze(position, dim))


@implements(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> tuple[Any, Any]:
    return _of_rank(x, k, full((), k - 1), dim, keepdim)


@implements(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
    """The lower of the two in the middle."""
    if not x.ndim:
        return x, 0
    length = x.shape[dim]
    numbers = (x == x).sum(dim, keepdims=True) if dtype_of(x).is_float else full((), length)
    return _of_rank(x, (length + 1) // 2, (numbers - 1) // 2, dim, keepdim)


@implements(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
    """In a line with NaN it is the first of those, which is also what `max` finds."""
    value, position = kthvalue(x, (_length(x, dim) + 1) // 2, dim, keepdim)
    if not (x.ndim and dtype_of(x).is_float):
        return value, position
    top, at_top = x.max(dim, keepdims=keepdim), x.argmax(dim, keepdims=keepdim)
    return np.where(np.isnan(top), top, value), np.where(np.isnan(top), at_top, position)


def _of_all(of_lines: Any, x: Tensor) -> Any:
    return math.nan if is_empty(x) else of_lines(x.reshape(x.size), 0)[0]


implements(aten.median.default)(partial(_of_all, median))
implements(aten.nanmedian.default)(partial(_of_all, nanmedian))
