"""Functions that work element by element, with broadcasting."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS, is_array
from workbench.frontend.arrays.definition import derive
from workbench.frontend.arrays.dispatch import implements, name_of, run, shaped_by_data, unsupported
from workbench.frontend.arrays.element_functions import UFUNCS, on_values
from workbench.frontend.arrays.operands import as_operand, as_tensor, as_type, element_of, extents_of
from workbench.frontend.arrays.shapes import broadcast
from workbench.frontend.promotion.operators import clipped, extreme, select
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Value, typed
from workbench.ir import BOOL, DType, as_dtype

_KINDS = "buif"  # NumPy's "same_kind" rule converts only to the right
_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_and: np.all,
    np.logical_or: np.any,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
}


@implements("elementwise")
def elementwise(function: Callable[..., Any], given: Sequence[Any], hint: str) -> Any:
    """Apply a function of elements. It gives a tensor if an operand is a whole array, and else an element."""
    if not any(map(is_array, given)):
        return function(*(Value(typed(x)) for x in given))
    operands = [as_operand(x) for x in given]
    extents = broadcast(*map(extents_of, operands))
    return derive(extents, lambda cell: function(*(element_of(x, cell) for x in operands)), hint)


def require_same_kind(source: DType, target: DType, name: str) -> None:
    if _KINDS.index(source.kind) > _KINDS.index(target.kind):
        reason, fix = "NumPy refuses it too", "convert with astype"
        raise ProgramError("convert", f"{source} to {target} in {name}", reason, fix)


@implements("ufunc")
def call_ufunc(ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    name = name_of(ufunc) + ("" if method == "__call__" else f".{method}")
    operation: Callable[..., Any]
    if method == "__call__" and ufunc in OPERATIONS:
        operation = OPERATIONS[ufunc]
    elif method == "reduce" and _REDUCTIONS.get(ufunc) in OPERATIONS:
        operation, options = OPERATIONS[_REDUCTIONS[ufunc]], {"axis": 0, **options}
        options = {key: value for key, value in options.items() if key != "dtype" or value is not None}
    elif method in ("__call__", "outer") and ufunc in UFUNCS:
        operation = partial(_apply if method == "__call__" else _outer, ufunc)
    else:
        raise unsupported(name)
    return run(operation, name, inputs, options)


def _apply(ufunc: np.ufunc, /, *operands: Any, dtype: Any = None) -> Any:
    def in_type(*values: Value) -> Any:
        wanted = as_dtype(dtype)
        if wanted is not BOOL or (result := UFUNCS[ufunc](*values)).dtype != bool:
            for value in values:
                is_whole_number = value.typed.weak and value.typed.type.is_integer and wanted.is_integer
                require_same_kind(wanted if is_whole_number else value.typed.type, wanted, name_of(ufunc))
            result = UFUNCS[ufunc](*(as_type(value, wanted) for value in values))
        if result.typed.type is not wanted:
            raise unsupported(f"{name_of(ufunc)} with dtype={wanted}", "NumPy has no such version either")
        return result

    return elementwise(UFUNCS[ufunc] if dtype is None else in_type, operands, ufunc.__name__)


def _outer(ufunc: np.ufunc, a: Any, b: Any, /, dtype: Any = None) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    return _apply(ufunc, a[(..., *[None] * b.ndim)], b, dtype=dtype)


@implements(np.divmod)
def _divmod(x1: Any, x2: Any) -> Any:
    return np.floor_divide(x1, x2), np.remainder(x1, x2)


@implements(np.where)
def where(condition: Any, *branches: Any) -> Any:
    if not branches:
        raise shaped_by_data("np.where with one argument")
    if len(branches) != 2:
        fix = "call np.where(condition, then, otherwise)"
        raise ProgramError("trace", "this call of np.where", "it needs both branches", fix)
    return elementwise(on_values(select), (condition, *branches), "where")


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is not None and high is not None:
        return elementwise(on_values(clipped), (a, low, high), "clip")
    if low is None and high is None:
        return copy(a)
    op, bound = ("min", high) if low is None else ("max", low)
    return elementwise(on_values(partial(extreme, op)), (a, bound), "clip")


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Any:
    """A copy costs nothing, since an assignment replaces a tensor's contents and never changes them."""
    return Tensor(a.contents) if isinstance(a, Tensor) else a


@implements(np.real)
def _real(val: Any) -> Any:
    return val


@implements(getattr(np, "astype", None))
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return x.astype(dtype, copy=copy)
