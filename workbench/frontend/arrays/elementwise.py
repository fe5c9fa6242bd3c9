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
from workbench.frontend.arrays.operands import as_operand, as_tensor, as_type, element_of, extents_of, type_of
from workbench.frontend.arrays.shapes import broadcast
from workbench.frontend.promotion.operators import clipped, extreme, select
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Arithmetic, Value, typed
from workbench.ir import BOOL, FLOAT64, INT64, DType, as_dtype

_KINDS = "buif"  # NumPy's "same_kind" rule converts only to the right
_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_and: np.all,
    np.logical_or: np.any,
}


@implements("elementwise")
def elementwise(function: Callable[..., Any], given: Sequence[Any], hint: str) -> Any:
    """Apply a function of elements. It gives a tensor if an operand is a whole array, and else an element."""
    if not any(map(is_array, given)):
        return function(*(Value(typed(x)) for x in given))
    operands = [as_operand(x) for x in given]
    extents = broadcast(*map(extents_of, operands))
    # The function may reduce over a `wb.axis` that an operand's indices use, and nothing has checked those.
    in_range = not any(isinstance(x, Tensor) and x.held.formula for x in operands)
    return derive(
        extents, lambda at: function(*(element_of(x, at) for x in operands)), hint, in_range=in_range
    )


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
    elif method == "reduce" and ufunc in _REDUCTIONS:
        operation, options = OPERATIONS[_REDUCTIONS[ufunc]], {"axis": 0, **options}
        if options.get("dtype") is None:
            options.pop("dtype", None)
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
    a = a if isinstance(a, Arithmetic) else as_tensor(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is not None and high is not None:
        return elementwise(on_values(clipped), (a, low, high), "clip")
    if low is None and high is None:
        return copy(a)
    op, bound = ("min", high) if low is None else ("max", low)
    return elementwise(on_values(partial(extreme, op)), (a, bound), "clip")


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or any(as_tensor(x).dtype != bool for x in condlist):
        raise unsupported("this call of np.select", "it needs one boolean condition for each choice")
    choices = [as_operand(x) for x in (*choicelist, default)]
    dtype = type_of(*choices)
    *branches, result = (elementwise(partial(as_type, dtype=dtype), [x], "choice") for x in choices)
    for condition, branch in zip(condlist[::-1], branches[::-1]):
        result = where(condition, branch, result)
    return result


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    def element(x: Any) -> Any:
        if x.typed.type.is_integer:
            wide = x if decimals >= 0 else as_type(element(as_type(x, FLOAT64)), INT64)
            return as_type(wide, x.typed.type)
        scale = 10.0 ** abs(decimals)
        return (
            np.rint(x * scale) / scale
            if decimals > 0
            else np.rint(x / scale) * scale
            if decimals
            else np.rint(x)
        )

    return elementwise(element, [a], "round")


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not (dtype := as_dtype(x.dtype)).is_float:
        return copy(x)
    largest = np.nextafter(dtype.numpy.type(np.inf), dtype.numpy.type(0))

    def element(value: Any, *others: Value) -> Any:
        for_nan, high, low = (as_type(other, dtype) for other in others)
        return np.where(
            value != value, for_nan, np.where(value == np.inf, high, np.where(value == -np.inf, low, value))
        )

    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return elementwise(element, [x, nan, *ends], "finite")


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    def element(x: Any, y: Any, relative: Any, absolute: Any) -> Any:
        y = y if y.typed.type.is_float else y * 1.0
        close = (abs(x - y) <= absolute + relative * abs(y)) & np.isfinite(y) | (x == y)
        return close | np.isnan(x) & np.isnan(y) if equal_nan else close

    return elementwise(element, [a, b, rtol, atol], "isclose")


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    def element(value: Value) -> Any:
        angle = np.pi * value
        return np.where(angle == 0, 1, np.sin(angle) / angle)

    return elementwise(element, [x], "sinc")


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)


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
