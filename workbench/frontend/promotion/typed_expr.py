"""Expressions with their NumPy types, and the rules by which those types are promoted and converted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.range_checks.interval_arithmetic import IntervalArithmetic, number
from workbench.frontend.range_checks.range_analysis import RangeAnalysis, any_value
from workbench.frontend.range_checks.requirements import Requirements, has_negative_exponent, within
from workbench.frontend.source_lines import SourceLine
from workbench.ir import Apply, Call, Cast, Const, Expr, Select, cached, const, convert
from workbench.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INDEX, INT64, DType, as_dtype

Span = tuple[int, int]  # both ends included
_INT64 = INT64.lowest, INT64.highest


class Rounding(IntEnum):
    """How a 16-bit float, which is held in float32, relates to the value that NumPy would have."""

    EXACT = 0  # it is that value
    STORED = 1  # rounding gives that value: it was scaled by a power of two, or is a computed tensor's
    NUMBER = 2  # it may be a Python number, such as the 0.1 of maximum(x, 0.1), which NumPy would round
    COMPUTED = 3  # it is the result of arithmetic, and more precise than NumPy's


@dataclass(frozen=True, slots=True, eq=False)
class Typed:
    """An expression with the type that NumPy would give it. A 16-bit float is held in float32.

    A weak value (a Python number, a size, a loop index) takes the other operand's type, as in NEP 50. A weak
    integer stands for an unbounded Python int, of which the kernel computes the low 64 bits.
    """

    expr: Expr
    type: DType
    weak: bool = False
    reach: int = 0  # for the result of index arithmetic, a bound on its magnitude
    requirements: Requirements = field(default_factory=dict)  # what must hold for `expr` to be right
    formula: Expr | None = None  # see `meaning`
    span: Span | None = None  # see `bounds`
    line: SourceLine | None = None  # the line that computed a weak integer which may be beyond int64
    as_float: Typed | None = None  # the value computed in floats, until `resolved` decides a power's type
    rounding: Rounding = Rounding.EXACT

    @property
    def meaning(self) -> Expr:
        """The formula that range checks analyse: the value as Python would compute it, with no wrapping.

        Typed data may wrap, so it is hidden in an opaque call.
        """
        if self.formula is not None:
            return self.formula
        return self.expr if self.weak or not self.expr.operands else Call("data", (self.expr,), self.type)

    @property
    def bounds(self) -> Span:
        """The range of a weak integer's unwrapped value, over all possible arguments."""
        return self.span or ((0, 1) if self.type is BOOL else _widest(self.meaning))


@cached
def _widest(formula: Expr) -> Span:
    low, high = RangeAnalysis(any_value).of(formula)
    return low.constant, high.constant


def weak_number(value: int) -> Typed:
    return Typed(const(value), INT64, weak=True)


def span_of(op: str, values: Sequence[Typed]) -> Span:
    """The range of an operation on weak integers."""
    arithmetic = IntervalArithmetic()
    a, b = ((number(low), number(high)) for low, high in (values[0].bounds, values[-1].bounds))
    low, high = arithmetic.shortened(arithmetic.apply(op, a, b))
    return low.constant, high.constant


def formula_of(op: str, values: Sequence[Typed], result: Expr) -> Expr:
    """The `Typed.meaning` of `result`, which applies an operator to weak integers or to conditions."""
    if op != "pow" and all(value.meaning is value.expr for value in values):
        return result
    dtype = BOOL if result.dtype is BOOL and all(value.type is BOOL for value in values) else INT64
    operands = tuple([value.meaning.astype(dtype) for value in values])
    return Apply(op, operands, BOOL if result.dtype is BOOL else INT64)


def requirements_of(values: Sequence[Typed]) -> Requirements:
    """The requirements of all the values. Such a dict is never changed, so it may be shared."""
    merged: Requirements = {}
    for value in values:
        if value.requirements and value.requirements is not merged:
            merged = merged | value.requirements if merged else value.requirements
    return merged


def rounding_of(values: Sequence[Typed], dtype: DType) -> Rounding:
    """The rounding state of a result in `dtype` that is one of these values, as a maximum is."""
    if dtype.computed_as is dtype:
        return Rounding.EXACT
    return max(
        value.rounding if not value.weak else Rounding.EXACT if _holds(dtype, value) else Rounding.NUMBER
        for value in values
    )


def _holds(dtype: DType, value: Typed) -> bool:
    """Whether a 16-bit float holds a weak value exactly."""
    if isinstance(value.expr, Const):
        constant = value.expr.value
        return constant != constant or _float_constant(constant, dtype).value == constant
    return not value.type.is_float and max(map(abs, value.bounds)) <= 2 ** (11 if dtype is FLOAT16 else 8)


def fitted(value: Typed, dtype: DType) -> Typed:
    """The value, with the added requirement that it fits `dtype` if it is a weak integer."""
    if not value.weak or value.type is not INT64:
        return value
    if isinstance(value.expr, Const):
        promoted(value, dtype)
        if value.meaning is value.expr:
            return value
    low, high = value.bounds
    lowest, highest = (dtype.lowest, min(dtype.highest, INT64.highest)) if dtype.is_integer else _INT64
    if lowest <= low and high <= highest:
        return value
    held_as = dtype if dtype.is_integer else INT64
    line = value.line if held_as is INT64 else None
    required = within(value.meaning, int(lowest), int(highest), held_as, line)
    return replace(value, requirements=value.requirements | required)


def resolved(value: Typed) -> Typed:
    """Choose the value's integer version, or its float version if a power in it has a negative exponent."""
    if value.as_float is None:
        return value
    return value.as_float if has_negative_exponent(value.requirements) else replace(value, as_float=None)


def as_int_or_float(function: Callable[..., Typed], values: Sequence[Typed], is_smooth: bool = True) -> Typed:
    """Apply a function to values that may hold `a ** b`, which Python makes a float if b is negative.

    The function is applied to the integer and the float version, and both are kept until a use decides:
    float data picks the float, and an index or a bit operation the integer. A function that is not smooth,
    such as //, would magnify a float's rounding, so it uses the float only where it must.
    """
    if all(value.as_float is None for value in values):
        return function(*values)
    is_negative = any(resolved(value) is value.as_float for value in values)
    floats = [value.as_float or value for value in values]
    try:
        whole = function(*[replace(value, as_float=None) for value in values])
    except ProgramError:
        if not is_negative:
            raise
        return function(*floats)
    if whole.type.is_float:
        return function(*floats)
    try:
        as_float = function(*floats)
    except ProgramError:
        return whole
    if not as_float.type.is_float:
        return as_float if is_negative else whole
    is_open = (whole.weak and is_smooth) or has_negative_exponent(whole.requirements)
    return replace(whole, as_float=as_float) if is_open else whole


def result_type(values: Sequence[Typed]) -> DType:
    """The type that NumPy 2 promotes these values to."""
    return _result_type(frozenset([(value.type, value.weak) for value in values]))


@cache
def _result_type(types: frozenset[tuple[DType, bool]]) -> DType:
    strong = [dtype for dtype, is_weak in types if not is_weak]
    weak = max((t for t, is_weak in types if is_weak), key=lambda t: "bif".index(t.kind), default=BOOL)
    if not strong:
        return weak
    if FLOAT16 in strong and BFLOAT16 in strong:
        strong.append(FLOAT32)
    stand_ins = [np.float16 if dtype is BFLOAT16 else dtype.numpy for dtype in strong]
    result = as_dtype(np.result_type(*stand_ins, {"b": False, "i": 0, "f": 0.0}[weak.kind]))
    return BFLOAT16 if result is FLOAT16 and BFLOAT16 in strong else result


def cast(expr: Expr, dtype: DType) -> Expr:
    """`expr.astype(dtype)`, without the conversions that change nothing."""
    match expr:
        case _ if expr.dtype is dtype:
            return expr
        case Const(value, source) if source is INDEX and dtype.is_float:
            return _float_constant(value, dtype)
        case Const(value, source) if source is INDEX and dtype is BOOL:
            return const(value, BOOL)
        case Const(value, source):
            low_bits = np.uint64(value % 2**64) if source is INDEX else source.numpy.type(value)
            return const(convert(low_bits, dtype).item(), dtype)
        case Cast(inner) if inner.dtype is dtype and dtype.computed_as is expr.dtype:
            return inner
        case Select(condition, then, otherwise) if isinstance(then, Const) and isinstance(otherwise, Const):
            return Select(condition, cast(then, dtype), cast(otherwise, dtype))
    return Cast(expr, dtype)


def promoted(value: Typed, dtype: DType) -> Expr:
    """The value as an operand of arithmetic in `dtype`."""
    expr = value.expr
    if isinstance(expr, Const) and dtype.is_integer and not dtype.lowest <= expr.value <= dtype.highest:
        reason, fix = "it is out of that type's range", "convert the data to a wider type with astype"
        raise ProgramError("combine", f"{expr.value} with {dtype.numpy} data", reason, fix)
    return cast(expr, dtype.computed_as)


def are_indices(values: Sequence[Typed]) -> bool:
    """Whether all the values are weak, and are held as indices or conditions."""
    return all(value.weak and value.expr.dtype in (INDEX, BOOL) for value in values)


def _float_constant(value: float, dtype: DType) -> Const:
    try:
        return const(value, dtype)
    except OverflowError as error:
        fix = "use a smaller number, or math.inf"
        raise ProgramError("convert", "this integer to a float", str(error), fix) from None
