"""Functions that work element by element, with broadcasting."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS, is_array
from workbench.frontend.arrays.definition import depends_on_loops, derive
from workbench.frontend.arrays.dispatch import implements, shaped_by_data, unsupported
from workbench.frontend.arrays.element_functions import on_values
from workbench.frontend.arrays.operands import as_operand, as_tensor, as_type, element_of, extents_of, type_of
from workbench.frontend.arrays.shapes import broadcast
from workbench.frontend.arrays.views import as_array
from workbench.frontend.promotion.operators import clipped, extreme, select
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Arithmetic, NumpyScalar, Value, typed
from workbench.ir import FLOAT64, INT64, DType, as_dtype

_KINDS = "buif"  # NumPy's "same_kind" rule converts only to the right


@implements("elementwise")
def elementwise(function: Callable[..., Any], given: Sequence[Any], hint: str) -> Any:
    """Apply a function of elements. It gives a tensor if an operand is a whole array, and else an element."""
    if not any(map(is_array, given)):
        result = function(*(Value(typed(x)) for x in given))
        return NumpyScalar(result.typed) if result.typed.weak else result
    operands = [as_operand(x) for x in given]
    extents = broadcast(*map(extents_of, operands))
    # The function may reduce over a `wb.axis` that an operand's indices use, and nothing has checked those.
    in_range = not any(isinstance(x, Tensor) and x.held.formula for x in operands)
    return derive(
        extents, lambda at: function(*(element_of(x, at) for x in operands)), hint, in_range=in_range
    )


def require_same_kind(source: DType, target: DType, name: str, reason: str = "NumPy refuses it too") -> None:
    if _KINDS.index(source.kind) > _KINDS.index(target.kind):
        raise ProgramError("convert", f"{source} to {target} in {name}", reason, "convert with astype")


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
    # Unlike a ufunc, it wraps a Python int that does not fit.
    *branches, result = (x.astype(dtype, copy=False) for x in choices)
    for condition, branch in zip(condlist[::-1], branches[::-1]):
        result = where(condition, branch, result)
    return result


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    decimals = operator.index(decimals)

    def element(x: Any) -> Any:
        if decimals and x.dtype == bool:
            raise unsupported(f"np.round of bools to {decimals} decimals", "NumPy refuses it too")
        if x.typed.type.is_integer:
            wide = x if decimals >= 0 else as_type(element(as_type(x, FLOAT64)), INT64)
            return as_type(wide, x.typed.type)
        if not decimals:
            return np.rint(x)
        scale = 10.0 ** abs(decimals)
        return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale

    return elementwise(element, [a], "round")


@implements(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not (dtype := as_dtype(x.dtype)).is_float:
        return x.copy() if copy else x
    largest = np.nextafter(dtype.numpy.type(np.inf), dtype.numpy.type(0))

    def element(value: Any, *others: Value) -> Any:
        for_nan, high, low = (as_type(other, dtype) for other in others)
        return np.where(
            value != value, for_nan, np.where(value == np.inf, high, np.where(value == -np.inf, low, value))
        )

    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    result = elementwise(element, [x, nan, *ends], "finite")
    return result if copy or x.may_be_scalar else OPERATIONS["out"](x, result, "np.nan_to_num")


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    def element(x: Any, y: Any, relative: Any, absolute: Any) -> Any:
        y = y if y.typed.type.is_float else y * 1.0
        close = (abs(x - y) <= absolute + relative * abs(y)) & np.isfinite(y) | (x == y)
        return close | np.isnan(x) & np.isnan(y) if equal_nan else close

    return elementwise(element, [a, b, rtol, atol], "isclose")


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(_isclose(a, b, rtol, atol, equal_nan))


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
    if isinstance(a, Value) and (depends_on_loops(a.typed.expr) or (type(a) is Value and a.typed.weak)):
        return a
    source = as_tensor(a)
    return Tensor(source.contents) if source.may_be_scalar else as_array(Tensor(source.contents))


@implements(np.real)
def _real(val: Any) -> Any:
    return val


implements(np.imag)(lambda val: np.zeros_like(val))
implements(np.iscomplexobj)(lambda x: False)
implements(np.isrealobj)(lambda x: True)


@implements(getattr(np, "astype", None))
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return x.astype(dtype, copy=copy)
