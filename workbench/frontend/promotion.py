"""NumPy's type rules, applied to traced expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from workbench.arith import bounds, prove
from workbench.errors import ProgramError
from workbench.ir import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT8,
    INT64,
    OPERATORS,
    UINT64,
    Cast,
    Const,
    DType,
    Expr,
    Role,
    Select,
    apply,
    as_dtype,
    const,
    convert,
)

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_ROUNDINGS = ("floor", "ceil", "rint")
_INDEX_OPERATORS = ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor")


@dataclass(frozen=True, slots=True, eq=False)
class Typed:
    """An expression with the type that NumPy would give it. A 16-bit float is held in float32.

    A weak value (a Python number, a size, a loop index) takes the type of the data that it meets.
    """

    expr: Expr
    type: DType
    weak: bool = False


def result_type(values: Sequence[Typed]) -> DType:
    strong = [value.type for value in values if not value.weak]
    weak = max(
        (value.type for value in values if value.weak), key=lambda t: "bif".index(t.kind), default=BOOL
    )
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
            return const(value, dtype)
        case Const(value, source):
            number = (
                np.uint64(value) if source is INDEX and value > INT64.highest else source.numpy.type(value)
            )
            return const(convert(number, dtype).item(), dtype)
        case Cast(inner) if inner.dtype is dtype and dtype.computed_as is expr.dtype:
            return inner
        case Select(condition, then, otherwise) if isinstance(then, Const) and isinstance(otherwise, Const):
            return Select(condition, cast(then, dtype), cast(otherwise, dtype))
    return Cast(expr, dtype)


def promoted(value: Typed, dtype: DType) -> Expr:
    """The value as an operand of arithmetic in `dtype`."""
    expr = value.expr
    if isinstance(expr, Const) and dtype.is_integer and not dtype.lowest <= expr.value <= dtype.highest:
        fix = "convert the data to a wider type with astype"
        raise ProgramError(
            "combine", f"{expr.value} with {dtype} data", "it is out of that type's range", fix
        )
    return cast(expr, dtype.computed_as)


def _are_indices(values: Sequence[Typed]) -> bool:
    return all(value.weak and value.expr.dtype in (INDEX, BOOL) for value in values)


def operate(op: str, *values: Typed) -> Typed:
    """Apply an operator of the IR's table as NumPy would."""
    rule, weak = OPERATORS[op].rule, all(value.weak for value in values)
    dtype = result_type(values)
    if rule == "test":
        return Typed(_compare(op, values, dtype), BOOL, weak)
    if op in _ROUNDINGS and not dtype.is_float:
        return values[0]
    if rule == "float" and not dtype.is_float:
        dtype = FLOAT64 if weak or op == "div" else result_type([Typed(values[0].expr, FLOAT16), *values])
    if dtype is BOOL and op not in ("and", "or", "xor", "not"):
        if weak:
            dtype = INT64
        elif op == "abs":
            return values[0]
        elif op in ("sub", "neg"):
            raise ProgramError(
                "subtract", "conditions", "NumPy refuses it too", "use ^ or ~, or astype first"
            )
        else:
            op, dtype = (_ON_BOOLS[op], BOOL) if op in _ON_BOOLS else (op, INT8)
    if dtype is INT64 and _are_indices(values):
        exact = _on_indices(op, [cast(value.expr, INDEX) for value in values])
        if exact is not None:
            return Typed(exact, INT64, weak=True)
    result = apply(op, *(promoted(value, dtype) for value in values))
    if weak and all(isinstance(operand, Const) for operand in result.operands):
        with np.errstate(all="ignore"):
            result = const(OPERATORS[op].numpy(*(each.value for each in result.operands)), result.dtype)  # type: ignore[attr-defined]
    return Typed(result, dtype, weak)


def _on_indices(op: str, operands: list[Expr]) -> Expr | None:
    """The operation in index arithmetic, where that gives exactly what int64 data would."""
    first, last = operands[0], operands[-1]
    if op in ("floordiv", "mod"):
        is_size = last.variables and all(var.role is Role.SIZE for var in last.variables)
        return apply(op, first, last) if is_size or prove(apply("ne", last, 0)) else None
    if op == "not":
        return -1 - first
    if isinstance(last, Const) and last.value >= 0:
        if op in ("lshift", "rshift") and last.value < 62:
            return first * 2**last.value if op == "lshift" else first // 2**last.value
        if op == "and" and last.value & (last.value + 1) == 0:
            return first % (last.value + 1)
    return apply(op, *operands) if op in _INDEX_OPERATORS else None


def _compare(op: str, values: Sequence[Typed], dtype: DType) -> Expr:
    """Integers compare by their true values, whatever their types."""
    if _are_indices(values) and dtype is not BOOL:
        return apply(op, *(cast(value.expr, INDEX) for value in values))
    if any(value.type.is_float for value in values):
        return apply(op, *(promoted(value, dtype) for value in values))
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


def select(condition: Typed, then: Typed, otherwise: Typed) -> Typed:
    dtype, branches = result_type([then, otherwise]), (then, otherwise)
    held_as = INDEX if dtype is INT64 and _are_indices(branches) else dtype
    test = cast(condition.expr, BOOL)
    a, b = (promoted(branch, held_as) for branch in branches)
    chosen = (a if test.value else b) if isinstance(test, Const) else Select(test, a, b)
    return Typed(chosen, dtype, then.weak and otherwise.weak)


def power(base: Typed, exponent: Typed) -> Typed:
    """Whole exponents become multiplications, which are exact for integers and far quicker than pow."""
    dtype, weak = result_type([base, exponent]), base.weak and exponent.weak
    count = exponent.expr.value if isinstance(exponent.expr, Const) else -1
    if dtype is not base.type:
        base = Typed(promoted(base, dtype), dtype, weak)
    if count == 0.5:
        return operate("sqrt", base)
    if 0 <= count <= (8 if dtype.is_float else 2**63) and count == int(count):
        squares = [base]
        while 2 ** len(squares) <= count:
            squares.append(operate("mul", squares[-1], squares[-1]))
        needed = [square for bit, square in enumerate(squares) if int(count) >> bit & 1]
        one = Typed(const(1, base.expr.dtype), dtype, weak)
        return reduce(lambda a, b: operate("mul", a, b), needed or [one])
    if not dtype.is_float:
        reason = "an integer's exponent must be a constant that is not negative"
        raise ProgramError(
            "raise", "an integer to this power", reason, "convert the base to a float with astype"
        )
    return operate("pow", base, exponent)
