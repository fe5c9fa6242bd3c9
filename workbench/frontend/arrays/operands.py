"""Numbers, lists and NumPy arrays as operands of whole-array operations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS, is_array
from workbench.frontend.arrays.definition import Cell, depends_on_loops, derive
from workbench.frontend.arrays.shapes import flattened, stretched
from workbench.frontend.promotion.operators import converted, select
from workbench.frontend.promotion.typed_expr import Typed, fitted, promoted, resolved, result_type
from workbench.frontend.range_checks.reads import check_reads
from workbench.frontend.tensors import Tensor
from workbench.frontend.trace_state import current_trace
from workbench.frontend.traced_values import Arithmetic, NumpyScalar, Value, typed
from workbench.ir import ZERO, Cast, DType, Element, Expr, as_dtype, const

MAX_CONSTANTS = 256
Operand = Tensor | Value


def as_operand(given: Any) -> Operand:
    """A tensor, or else a number, which stays weak if it is Python's."""
    if isinstance(given, Tensor):
        return given
    if is_array(given):
        return OPERATIONS[np.stack](given) if is_traced(given) else _constant(as_numpy(given))
    value = Value(typed(given))
    if isinstance(given, NumpyScalar):
        value = as_type(value, type_of(value))
    expr = value.typed.expr
    if not expr.buffers or depends_on_loops(expr):
        return value
    if value.typed.weak:
        return Value(replace(value.typed, expr=check_reads(expr, (), current_trace("this").read_lines)))
    # As a tensor its reads get their bounds checked, and a reduction in it is done only once.
    is_read = isinstance(expr.value if isinstance(expr, Cast) else expr, Element)
    return derive((), lambda _: value, "value", view=is_read, in_range=False)


def as_tensor(given: Any) -> Tensor:
    """An operand as `np.asarray` would take it."""
    operand = as_operand(given)
    if isinstance(operand, Tensor):
        return operand
    return derive((), lambda _: operand, "value", view=True, in_range=False)


def is_traced(given: Any) -> bool:
    """Whether it is a traced value, or a nested list with one."""
    return any(map(is_traced, given)) if isinstance(given, list | tuple) else isinstance(given, Arithmetic)


def as_numpy(given: Any) -> np.ndarray:
    if isinstance(given, np.matrix) or hasattr(given, "filled"):  # np.ma is slow to load
        reason, fix = (
            "its operators are not those of an array",
            "convert it with np.asarray, or .filled(value)",
        )
        raise ProgramError("compute with", f"a {type(given).__name__}", reason, fix)
    try:
        return np.asarray(given)
    except ValueError:
        fix = "give all its rows the same length"
        raise ProgramError("compute with", f"this {type(given).__name__}", "it is ragged", fix) from None


def extents_of(operand: Operand) -> tuple[Expr, ...]:
    return operand.extents if isinstance(operand, Tensor) else ()


def element_of(operand: Operand, cell: Cell) -> Value:
    """The operand's element that broadcasting puts at a cell of the result."""
    return operand.element_at(stretched(cell, operand.extents)) if isinstance(operand, Tensor) else operand


def type_of(*operands: Operand) -> DType:
    """The type that NumPy promotes these operands to."""
    return result_type(
        [resolved(x.typed) if isinstance(x, Value) else Typed(ZERO, x.held.buffer.dtype) for x in operands]
    )


def as_type(value: Value, dtype: DType) -> Value:
    """An element as it is stored in an array of this type. A Python int must fit."""
    given = resolved(value.typed)
    if given.type is dtype and not given.weak:
        return value
    if given.weak and dtype.is_integer and given.type.is_integer:
        given = fitted(given, dtype)
        promoted(given, dtype)
    return Value(converted(given, dtype))


def choose(condition: Expr, then: Value, otherwise: Value) -> Value:
    return Value(select(typed(condition), then.typed, otherwise.typed))


def piecewise(index: Expr, starts: Sequence[Expr], piece: Callable[[int], Value], first: int = 0) -> Value:
    """`piece(n)` for the last n whose start the index has reached, by a balanced tree of selects."""
    if len(starts) == 1:
        return piece(first)
    half = len(starts) // 2
    low = piecewise(index, starts[:half], piece, first)
    return choose(index < starts[half], low, piecewise(index, starts[half:], piece, first + half))


def _constant(array: np.ndarray) -> Tensor:
    """A NumPy array as a formula of the indices, so that its values become part of the kernel's code."""
    dtype, extents = as_dtype(array.dtype), [const(n) for n in array.shape]
    if not array.size:
        return derive(extents, lambda _: np.zeros((), array.dtype), "constant", view=True)
    bits = np.ascontiguousarray(array).view(f"u{array.itemsize}")  # tells -0.0 from 0.0, and matches NaNs
    for axis in range(array.ndim):
        if (bits == bits.take([0], axis)).all():
            bits = bits.take([0], axis)
    varying, values = [const(n) for n in bits.shape], bits.ravel().view(array.dtype)
    starts = [0, *(np.flatnonzero(np.diff(bits.ravel())) + 1).tolist()]
    steps = np.unique(np.diff(values.astype(np.float64))) if dtype.is_integer else np.empty(0)
    is_linear = len(steps) == 1 and max(-int(values.min()), int(values.max())) < 2**52
    if len(starts) > MAX_CONSTANTS and not is_linear:
        reason = f"a constant array becomes code, so it may have {MAX_CONSTANTS} values"
        fix = "pass it as an argument, or build it from wb.arange, or with like=, as in np.tri(n, like=X)"
        raise ProgramError("compute with", f"a NumPy array of shape {array.shape}", reason, fix)

    def element(cell: Cell) -> Value:
        position = flattened(stretched(cell, varying), varying)
        if is_linear:
            return Value(converted(typed(position * int(steps[0]) + int(values[0])), dtype))
        return piecewise(position, [const(n) for n in starts], lambda n: Value(typed(values[starts[n]])))

    return derive(extents, element, "constant", view=True)
