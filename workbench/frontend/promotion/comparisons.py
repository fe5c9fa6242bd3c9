"""Comparisons of traced values, as NumPy makes them."""

from collections.abc import Sequence

from workbench.arith import bounds
from workbench.frontend.promotion import typed_expr
from workbench.frontend.promotion.typed_expr import Rounding, Typed, cast, fitted, promoted, requirements_of
from workbench.ir import BOOL, INDEX, INT8, INT64, OPERATORS, UINT64, Const, DType, Expr, Select, apply, const


def compare(op: str, values: Sequence[Typed], dtype: DType) -> Typed:
    """Apply a comparison operator. `dtype` is the type that the operands promote to."""
    weak = all(value.weak for value in values)
    values = [value if isinstance(value.expr, Const) else fitted(value, INT64) for value in values]
    has_float = any(value.type.is_float for value in values)
    result = (_of_floats if has_float else _of_integers)(op, values, dtype)
    is_plain = weak and dtype is INT64 and all(abs(end) <= INT64.highest for end in _constants(values))
    formula = typed_expr.formula_of(op, values, result) if is_plain else None
    return Typed(result, BOOL, weak, requirements=requirements_of(values), formula=formula)


def _constants(values: Sequence[Typed]) -> list[int]:
    return [value.expr.value for value in values if isinstance(value.expr, Const)]


def _of_floats(op: str, values: Sequence[Typed], dtype: DType) -> Expr:
    """Compare floats. A Python number is first rounded to the 16-bit data's type, so float16(0.1) == 0.1.

    If an operand is the result of arithmetic, it has float32's precision, and nothing is rounded.
    """
    rounding = typed_expr.rounding_of(values, dtype)

    def operand(value: Typed) -> Expr:
        if value.weak and rounding is not Rounding.COMPUTED:
            return cast(cast(value.expr, dtype), dtype.computed_as)
        if rounding is Rounding.NUMBER and value.rounding is not Rounding.EXACT:
            return cast(value.expr.astype(dtype), dtype.computed_as)
        return promoted(value, dtype)

    return apply(op, *map(operand, values))


def _of_integers(op: str, values: Sequence[Typed], dtype: DType) -> Expr:
    """Compare integers by their true values, in a type that holds both or else by the sign first."""
    if any(not INT64.lowest <= number <= UINT64.highest for number in _constants(values)):
        numbers = [value.expr.value if isinstance(value.expr, Const) else 0 for value in values]
        return const(OPERATORS[op].numpy(*numbers, dtype=object), BOOL)
    values = [
        Typed(cast(value.expr, UINT64), UINT64) if value.weak and _is_past_int64(value.expr) else value
        for value in values
    ]
    if typed_expr.are_indices(values) and dtype is not BOOL:
        return apply(op, *(cast(value.expr, INDEX) for value in values))
    ranges = [bounds(value.expr) for value in values]
    for common in (INT8 if dtype is BOOL else dtype, INT64, UINT64):
        if common.is_integer and all(common.lowest <= low and high <= common.highest for low, high in ranges):
            return apply(op, *(cast(value.expr, common) for value in values))
    if UINT64 not in [value.type for value in values]:
        return apply(op, *(cast(value.expr, INT64) for value in values))
    signed_first = values[1].type is UINT64
    if_negative = const(OPERATORS[op].numpy(*((-1, 0) if signed_first else (0, -1))), BOOL)
    unsigned = apply(op, *(cast(value.expr, UINT64) for value in values))
    return Select(values[not signed_first].expr < 0, if_negative, unsigned)


def _is_past_int64(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.dtype is INDEX and expr.value > INT64.highest
