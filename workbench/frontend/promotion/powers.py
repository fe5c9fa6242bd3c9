"""`**` on traced values."""

from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from workbench.arith import bounds
from workbench.errors import ProgramError
from workbench.frontend.promotion import typed_expr
from workbench.frontend.promotion.operators import operate
from workbench.frontend.promotion.typed_expr import Typed, cast, fitted, promoted, requirements_of
from workbench.frontend.range_checks.requirements import is_proved, not_negative
from workbench.frontend.source_lines import current_line
from workbench.ir import BOOL, FLOAT64, INDEX, INT8, INT64, Const, DType, Expr, apply, const

_MOST_MULTIPLIED = 8  # a float's higher powers would lose precision


def power(base: Typed, exponent: Typed) -> Typed:
    return typed_expr.as_int_or_float(_power, (base, exponent))


def _power(base: Typed, exponent: Typed) -> Typed:
    """base ** exponent. A whole exponent becomes multiplications, which are exact and quicker than pow."""
    dtype, weak = typed_expr.result_type([base, exponent]), base.weak and exponent.weak
    count = exponent.expr.value if isinstance(exponent.expr, Const) else None
    if dtype is BOOL:
        dtype = INT64 if weak else INT8
    elif weak and count is not None and count < 0:
        dtype = FLOAT64
    if dtype is not base.type or base.weak != weak:
        base = _widened(base, dtype, weak)
    if count is None and not dtype.is_float:
        return _integer_power(base, fitted(exponent, INT64))
    result = _float_power(base, exponent, count) if dtype.is_float else None
    result = result or _multiplied(base, exponent, count)
    return replace(result, requirements=requirements_of([result, base, exponent]))


def _widened(value: Typed, dtype: DType, weak: bool) -> Typed:
    required, rounding = fitted(value, dtype).requirements, typed_expr.rounding_of([value], dtype)
    return Typed(promoted(value, dtype), dtype, weak, requirements=required, rounding=rounding)


def _float_power(base: Typed, exponent: Typed, count: float | None) -> Typed | None:
    """A float's power by sqrt, division or pow, or None where multiplications will do."""
    if count == 0.5:
        return operate("sqrt", base)
    if count == -1:
        return operate("div", typed_expr.weak_number(1), base)
    return None if count in range(_MOST_MULTIPLIED + 1) else operate("pow", base, exponent)


def _multiplied(base: Typed, exponent: Typed, count: Any) -> Typed:
    """A constant whole power, by repeated squaring."""
    if count < 0:
        reason = "NumPy refuses it too"
        raise ProgramError("raise", f"an integer to the power {count}", reason, "convert it to a float first")
    promoted(exponent, base.type)  # refuses one that the type cannot hold, as NumPy does
    squares = _squares(base, int(count).bit_length())
    needed = [square for bit, square in enumerate(squares) if int(count) >> bit & 1]
    return reduce(partial(operate, "mul"), needed or [Typed(const(1, base.expr.dtype), base.type, base.weak)])


def _squares(base: Typed, count: int) -> list[Typed]:
    return list(accumulate(range(count - 1), lambda last, _: operate("mul", last, last), initial=base))


def _integer_power(base: Typed, exponent: Typed) -> Typed:
    """An integer to a variable power. With weak operands a negative exponent gives a float, as in Python."""
    may_be_negative = exponent.weak and exponent.bounds[0] < 0
    is_signed = may_be_negative and not is_proved(not_negative(exponent.meaning))
    required = requirements_of([base, exponent]) | (not_negative(exponent.meaning) if is_signed else {})
    whole = Typed(_by_squaring(base, exponent), base.type, base.weak, requirements=required)
    if not base.weak:
        return whole
    base = fitted(base, INT64)
    formula = typed_expr.formula_of("pow", [base, exponent], whole.expr)
    span, required = typed_expr.span_of("pow", [base, exponent]), required | base.requirements
    whole = replace(whole, requirements=required, formula=formula, span=span, line=current_line())
    if not is_signed and max(map(abs, whole.bounds)) <= INT64.highest:
        return whole
    return replace(whole, as_float=operate("pow", _widened(base, FLOAT64, weak=True), exponent))


def _by_squaring(base: Typed, exponent: Typed) -> Expr:
    """Multiply the squares that the exponent's bits select. A negative exponent truncates 1 / base**n."""
    low, high = bounds(exponent.expr)
    bits = cast(exponent.expr, INT64 if exponent.expr.dtype in (INDEX, BOOL) else exponent.expr.dtype)
    x = cast(base.expr, base.type)
    result: Expr = const(1, base.type)
    width = max(int(min(high, bits.dtype.highest)), 1).bit_length()
    for bit, square in enumerate(_squares(Typed(x, base.type), width)):
        is_set = cast(apply("rshift", bits, bit) & 1, base.type)
        result = result * (is_set * (square.expr - 1) + 1)
    if low < 0:
        result = result * cast((bits >= 0) | abs(x).equals(1), base.type)
    return result
