"""Tensors made from nothing, copies and conversions. A program has no devices or layouts to choose from."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.frontend.traced_values import typed
from workbench.ir import FLOAT64, INT64, as_dtype
from workbench.pytorch.operators.elements import ceil_div
from workbench.pytorch.operators.promotion import converted, dtype_of, result_type
from workbench.pytorch.operators.table import aten, implements, prims, refuse


def _require_dense(layout: Any = None, **placement: Any) -> None:
    if layout not in (None, torch.strided):
        refuse(f"a tensor of layout {layout}", "programs work on dense tensors", "leave `layout` out")


@implements(aten.full.default)
def full(shape: Sequence[Any], value: Any, dtype: Any = None, **placement: Any) -> Tensor:
    _require_dense(**placement)
    element = Value(typed(value)).astype(dtype or result_type([value]))
    return define(shape, lambda *i: element, "full", view=True)


def _constant(
    value: float, shape: Sequence[Any], *strides: Any, dtype: Any = None, **placement: Any
) -> Tensor:
    return full(shape, value, dtype, **placement)


# What is left undefined in PyTorch is zero here.
implements(aten.zeros.default, aten.empty.memory_format, aten.empty_strided, aten.empty_permuted)(
    partial(_constant, 0.0)
)
implements(aten._efficientzerotensor)(partial(_constant, 0.0))
implements(aten.ones.default)(partial(_constant, 1.0))


@implements(aten.full_like, aten.fill)
def full_like(x: Tensor, value: Any, dtype: Any = None, **placement: Any) -> Tensor:
    return full(x.shape, value, dtype or dtype_of(x), **placement)


implements(aten.zeros_like, aten.empty_like, aten.zero)(partial(full_like, value=0))
implements(aten.ones_like)(partial(full_like, value=1))


@implements(aten.scalar_tensor)
def scalar_tensor(value: Any, dtype: Any = None, **placement: Any) -> Tensor:
    return full((), value, dtype or torch.get_default_dtype(), **placement)


@implements(aten.arange)
def arange(*limits: Any, dtype: Any = None, **placement: Any) -> Tensor:
    _require_dense(**placement)
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    dtype = as_dtype(dtype or result_type([start, stop, step]))
    if any(isinstance(limit, Value) for limit in limits):
        if any(dtype_of(limit).is_float for limit in limits):
            refuse("this arange", "its length would depend on a float", "scale an arange of integers")
        count = ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
    else:
        count = torch.arange(start, stop, step, dtype=getattr(torch, dtype.name), device="meta").numel()
        start, step = (int(start), int(step)) if dtype is INT64 else (start, step)
    return define((count,), lambda i: (start + i * step).astype(dtype), "arange")


@implements(aten.linspace)
def linspace(start: Any, stop: Any, count: Any, dtype: Any = None, **placement: Any) -> Tensor:
    """Each half counts from its own end. For integers the ends are truncated, unlike in the decomposition."""
    _require_dense(**placement)
    dtype = as_dtype(dtype or torch.get_default_dtype())
    working = dtype.computed_as if dtype.is_float else FLOAT64
    first, last = (Value(typed(end)).astype(dtype).astype(working) for end in (start, stop))
    step = (last - first) / wb.maximum(count - 1, 1)

    def element(i: Any) -> Any:
        from_last = last - step * (count - 1 - i)
        return wb.where(i < wb.maximum(count // 2, 1), first + step * i, from_last).astype(dtype)

    return define((count,), element, "linspace")


@implements(prims.iota)
def iota(length: Any, start: Any, step: Any, dtype: Any, **placement: Any) -> Tensor:
    return define((length,), lambda i: (start + i * step).astype(dtype), "arange")


@implements(aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy)
def same(x: Tensor, memory_format: Any = None) -> Tensor:
    return x


@implements(aten._to_copy, prims.convert_element_type)
def convert(x: Tensor, dtype: Any = None, **placement: Any) -> Tensor:
    _require_dense(**placement)
    return converted(x, dtype)


@implements(aten.copy.default)
def copy(x: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, Tensor):
        return full_like(x, source)
    return np.broadcast_to(converted(source, dtype_of(x)), x.shape)
