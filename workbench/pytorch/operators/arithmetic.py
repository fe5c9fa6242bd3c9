"""Elementwise arithmetic, comparisons, logic and rounding. Each function here works on one element."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.ir import BOOL, Const
from workbench.pytorch.operators.elements import divided_toward_zero, elementwise, pointwise
from workbench.pytorch.operators.promotion import dtype_of, operand, result_type, widened
from workbench.pytorch.operators.table import aten, implements

_PLAIN: dict[Any, Callable[..., Any]] = {
    aten.mul: operator.mul,
    aten.neg: operator.neg,
    aten.abs: operator.abs,
    aten.floor_divide: operator.floordiv,
    aten.remainder: operator.mod,
    aten.fmod: np.fmod,
    aten.fmax: np.fmax,
    aten.fmin: np.fmin,
    aten.maximum: wb.maximum,
    aten.minimum: wb.minimum,
    aten.clamp_min: wb.maximum,
    aten.clamp_max: wb.minimum,
    aten.floor: wb.floor,
    aten.ceil: wb.ceil,
    aten.trunc: np.trunc,
    aten.signbit: np.signbit,
    aten.isnan: wb.isnan,
    aten.isinf: wb.isinf,
    aten.eq: operator.eq,
    aten.ne: operator.ne,
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: operator.invert,
    aten.bitwise_left_shift: operator.lshift,
    aten.bitwise_right_shift: operator.rshift,
    aten.__lshift__: operator.lshift,
    aten.__rshift__: operator.rshift,
    aten.logical_and: np.logical_and,
    aten.logical_or: np.logical_or,
    aten.logical_xor: np.logical_xor,
    aten.logical_not: np.logical_not,
}
for _operator, _function in _PLAIN.items():
    pointwise(_operator)(_function)


def scaled(x: Any, factor: Any) -> Any:
    """An element times an option such as `alpha`, which is seldom anything but 1."""
    return x if not isinstance(factor, Value) and factor == 1 else x * operand(factor, dtype_of(x))


@pointwise(aten.add, operands=2)
def add(a: Value, b: Value, alpha: Any = 1) -> Value:
    return a + scaled(b, alpha)


@pointwise(aten.sub, operands=2)
def sub(a: Value, b: Value, alpha: Any = 1) -> Value:
    return a - scaled(b, alpha)


@pointwise(aten.rsub, operands=2)
def rsub(a: Value, b: Value, alpha: Any = 1) -> Value:
    return b - scaled(a, alpha)


@pointwise(aten.div.Tensor, aten.div.Scalar, floating=True)
def div(a: Value, b: Value) -> Value:
    return a / b


@implements(aten.div.Tensor_mode, aten.div.Scalar_mode)
def div_with_mode(a: Any, b: Any, rounding_mode: str | None) -> Tensor:
    dtype = result_type([a, b], floating=rounding_mode is None)
    toward_zero = (lambda x, y: np.trunc(x / y)) if dtype.is_float else divided_toward_zero
    divide = {None: operator.truediv, "floor": operator.floordiv, "trunc": toward_zero}[rounding_mode]
    return elementwise(lambda x, y: divide(operand(x, dtype), operand(y, dtype)), a, b, name="div")


@pointwise(aten.reciprocal, floating=True)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise(aten.pow)
def power(base: Value, exponent: Value) -> Value:
    if isinstance(exponent.typed.expr, Const) and exponent.typed.expr.value == -0.5:
        return wb.rsqrt(base)
    return base**exponent


@pointwise(aten.round)
def round_to_even(x: Value, decimals: int = 0) -> Value:
    if not dtype_of(x).is_float:
        return x
    unit = 10.0 ** abs(decimals)
    return (
        wb.rint(x)
        if decimals == 0
        else wb.rint(x * unit) / unit
        if decimals > 0
        else wb.rint(x / unit) * unit
    )


@implements(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Any, Any]:
    """The value after a round trip through integers, and whether it was in their range, for the gradient."""
    level = np.rint(widened(x) * (np.float32(1) / np.float32(scale))) + zero
    return (np.clip(level, low, high) - zero) * scale, (level >= low) & (level <= high)


@pointwise(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    """Unlike NumPy's, the sign of NaN is 0."""
    return x if dtype_of(x) is BOOL else wb.where(x > 0, 1, wb.where(x < 0, -1, 0)).astype(x.dtype)


@pointwise(aten.clamp)
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else wb.maximum(x, low)
    return x if high is None else wb.minimum(x, high)


@implements(aten.where.self)
def where(condition: Tensor, then: Any, otherwise: Any) -> Tensor:
    dtype = result_type([then, otherwise])
    return elementwise(
        lambda test, a, b: wb.where(test, operand(a, dtype), operand(b, dtype)),
        condition,
        then,
        otherwise,
        name="where",
    )


@implements(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return elementwise(
        lambda old, test, new: wb.where(test, operand(new, dtype_of(x)), old), x, mask, value, name="masked"
    )
