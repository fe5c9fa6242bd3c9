"""Tensors made from nothing, and questions about shapes and types."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.arith import ceil_div, simplify
from workbench.errors import ProgramError
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import derive
from workbench.frontend.arrays.dispatch import implements
from workbench.frontend.arrays.operands import (
    as_operand,
    as_tensor,
    as_type,
    element_of,
    extents_of,
    is_traced,
    type_of,
)
from workbench.frontend.arrays.views import as_array
from workbench.frontend.functions import maximum
from workbench.frontend.tensors import Tensor
from workbench.frontend.trace_state import CURRENT_TRACE
from workbench.frontend.traced_values import Arithmetic, Value, typed
from workbench.ir import FLOAT64, INT64, ZERO, Const, as_dtype


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """`np.arange` for a program: a tensor while it is traced, and otherwise a NumPy array."""
    start, stop = (0, start) if stop is None else (start, stop)
    wanted = None if dtype is None else as_dtype(dtype).numpy
    if CURRENT_TRACE.get(None) is None:
        return np.arange(start, stop, step, dtype=wanted)
    if any(typed(x).type.is_float for x in (start, stop, step)):
        values = np.arange(float(start), float(stop), float(step), dtype=wanted)
        first, second = [*values[:2], *np.zeros(2, values.dtype)][:2]  # NumPy steps by their difference
        spaced = arange(len(values), dtype=values.dtype)
        return derive(
            spaced.extents, lambda at: first + spaced.element_at(at) * (second - first), "arange", view=True
        )
    low, high, stride = (shapes.as_offset(x, "an argument of wb.arange", True) for x in (start, stop, step))
    if not isinstance(stride, Const) or stride is ZERO:
        fix = "multiply wb.arange(n) by the step"
        raise ProgramError("make", f"a range with the step {stride}", "a step is a constant, and not 0", fix)
    length = ceil_div(simplify(high - low if stride.value > 0 else low - high), abs(stride.value))

    def element(cell: Any) -> Value:
        return Value(typed(simplify(low + cell[0] * stride))).astype(INT64 if wanted is None else wanted)

    return derive(shapes.as_extents(shapes.at_least(length, 0)), element, "arange", view=True)


def full(shape: Any, value: Any, dtype: Any = None) -> Any:
    """`np.full` for a program: a tensor while it is traced, and otherwise a NumPy array."""
    wanted = None if dtype is None else as_dtype(dtype).numpy
    if CURRENT_TRACE.get(None) is None:
        return np.full(shape, value, dtype=wanted)
    extents, operand = shapes.as_extents(shape), as_operand(value)
    shapes.require_broadcast(extents_of(operand), extents)
    stored = type_of(operand) if wanted is None else as_dtype(wanted)
    return as_array(derive(extents, lambda at: as_type(element_of(operand, at), stored), "full", view=True))


def zeros(shape: Any, dtype: Any = None) -> Any:
    """`np.zeros` for a program. As there, the default type is float64."""
    return full(shape, 0, FLOAT64 if dtype is None else dtype)


# NumPy hands these over only if a call has `like=` a tensor.
implements(np.zeros, np.empty)(lambda shape, dtype=None, order="C": zeros(shape, dtype))
implements(np.ones)(lambda shape, dtype=None, order="C": full(shape, 1, FLOAT64 if dtype is None else dtype))
implements(np.arange)(lambda start=0, stop=None, step=1, dtype=None: arange(start, stop, step, dtype))
implements(np.full)(lambda shape, fill_value, dtype=None, order="C": full(shape, fill_value, dtype))


def _by_diagonals(
    test: Callable[[Any, Any], Any], /, N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C"
) -> Tensor:
    """np.eye and np.tri: a test of each element's diagonal against the k-th."""
    offset, stored = shapes.as_offset(k, "an offset"), as_dtype(FLOAT64 if dtype is None else dtype)

    def element(cell: Any) -> Value:
        return as_type(test(Value(typed(cell[1])), Value(typed(simplify(cell[0] + offset)))), stored)

    return derive(shapes.as_extents((N, N if M is None else M)), element, "diagonals", view=True)


eye = implements(np.eye)(partial(_by_diagonals, operator.eq))
implements(np.tri)(partial(_by_diagonals, operator.le))
implements(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, *, copy: Any = None) -> Tensor:
    wanted = None if dtype is None else as_dtype(dtype).numpy
    tensor = as_tensor(a if is_traced(a) or wanted is None else np.asarray(a, wanted))
    result = as_tensor(tensor.astype(wanted or tensor.dtype, copy=bool(copy)))
    return result[...] if result.may_be_scalar else result


implements(np.array)(lambda object, dtype=None, *, copy=True: _asarray(object, dtype, copy=copy))


@implements(np.linspace)
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None, axis: int = 0
) -> Tensor:
    floats = type_of(as_operand(start), as_operand(stop), as_operand(1.0))
    first, last = (as_tensor(end).astype(floats, copy=False)[..., None] for end in (start, stop))
    count = arange(*shapes.as_extents([num]))
    values = first + count.astype(floats) * ((last - first) / maximum(num - bool(endpoint), 1))
    if endpoint:
        values = np.where((count == num - 1) & (count > 0), last, values)
    if dtype is not None:
        values = (np.floor(values) if as_dtype(dtype).is_integer else values).astype(dtype)
    return np.moveaxis(values, -1, axis).copy()


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, shape=shape)


@implements(np.shape)
def _shape(a: Any) -> Any:
    return a.shape


@implements(np.ndim)
def _ndim(a: Any) -> int:
    return a.ndim


@implements(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    return a.size if axis is None else a.shape[shapes.axis_of(axis, a.ndim)]


@implements(np.result_type)
def _result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    def stand_in(given: Any) -> Any:
        if isinstance(given, Arithmetic) or type(given) in (bool, int, float):
            return given if is_traced(given) else Value(typed(given))
        has_values = isinstance(given, np.ndarray | np.generic)
        return Value(typed(np.zeros((), given.dtype if has_values else as_dtype(given).numpy)))

    return type_of(*map(stand_in, arrays_and_dtypes)).numpy
