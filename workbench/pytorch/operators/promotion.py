"""PyTorch's type promotion, which differs from NumPy's: an integer tensor never widens a float."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from workbench.frontend import Tensor, Value
from workbench.frontend.traced_values import typed
from workbench.ir import DType, as_dtype


def dtype_of(x: Any) -> DType:
    """The type of a tensor, an element or a number."""
    return as_dtype(x.dtype) if isinstance(x, Tensor) else typed(x).type


def result_type(operands: Sequence[Any], floating: bool = False) -> DType:
    """The type that PyTorch promotes to. With `floating`, integers become its default float."""
    ranks = (min(x.ndim, 1) if isinstance(x, Tensor) else None for x in operands)
    return _result_type(frozenset(zip(map(dtype_of, operands), ranks)), floating, torch.get_default_dtype())


@cache
def _result_type(operands: frozenset[tuple[DType, int | None]], floating: bool, default: Any) -> DType:
    stand_ins = [
        dtype.numpy.type(0).item()
        if rank is None
        else torch.empty((1,) * rank, dtype=getattr(torch, dtype.name), device="meta")
        for dtype, rank in operands
    ]
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND["INT_TO_FLOAT" if floating else "DEFAULT"]
    return as_dtype(elementwise_dtypes(*stand_ins, type_promotion_kind=kind)[1])


def operand(x: Any, dtype: DType) -> Value:
    """An element or a number in the computation type. A number wraps into integers, and is not rounded."""
    value = Value(typed(x))
    if value.typed.weak and value.typed.type.is_float and dtype.is_float:
        return value
    if value.typed.weak and dtype.is_float:
        return value.astype(dtype.computed_as) if dtype.computed_as is dtype else value * 1.0
    return value if value.typed.type is dtype and not value.typed.weak else value.astype(dtype)


def converted(x: Tensor, dtype: Any) -> Tensor:
    """A tensor in another type, or itself if that is None or its own."""
    return x if dtype is None or as_dtype(dtype) is dtype_of(x) else x.astype(as_dtype(dtype).numpy)


def widened(x: Tensor) -> Tensor:
    """A 16-bit tensor as float32, so that statistics of it are never stored in 16 bits."""
    return converted(x, dtype_of(x).computed_as)
