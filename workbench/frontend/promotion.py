"""NumPy's type rules, applied to traced expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import accumulate
from math import prod

import numpy as np

from workbench.arith import bounds, facts_of_running, is_nonnegative, prove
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
    ZERO,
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
_TYPICAL_SIZE = 1 << 10  # stands for a symbolic size, in judging whether index arithmetic may overflow
_MOST_MULTIPLIED = 8  # a float's higher powers would lose precision
_INDEX_OPERATORS = ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor")


@dataclass(frozen=True, slots=True, eq=False)
class Typed:
    """An expression with the type that NumPy would give it. A 16-bit float is held in float32.

    A weak value (a Python number, a size, a loop index) takes the type of the data that it meets.
    """

    expr: Expr
    type: DType
    weak: bool = False
    reach: int = 0  # for the result of index arithmetic, a bound on its magnitude


def result_type(values: Sequence[Typed]) -> DType:
    return _result_type(frozenset([(value.type, value.weak) for value in values]))


@cache
def _result_type(types: frozenset[tuple[DType, bool]]) -> DType:
    strong = [dtype for dtype, is_weak in types if not is_weak]
    weak = max(
        (dtype for dtype, is_weak in types if is_weak), key=lambda t: "bif".index(t.kind), default=BOOL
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
            number = np.uint64(value) if _is_past_int64(expr) else source.numpy.type(value)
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
    if op in ("floor", "ceil") and not dtype.is_float:
        return values[0]
    if rule == "float" and not dtype.is_float:
        # A function takes the smallest float that holds its operands: exp of an int8 is a float16.
        held = [Typed(value.expr, dtype) if value.weak else value for value in values]
        dtype = FLOAT64 if weak or op == "div" else result_type([Typed(ZERO, FLOAT16), *held])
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
        if exact is not None and (reach := _reach(op, values)) <= INT64.highest:
            return Typed(exact, INT64, True, reach)
    result = apply(op, *(promoted(value, dtype) for value in values))
    numbers = [operand.value for operand in result.operands if isinstance(operand, Const)]
    if weak and len(numbers) == len(values):
        with np.errstate(all="ignore"):
            result = const(OPERATORS[op].numpy(*numbers), result.dtype)
    return Typed(result, dtype, weak)


def _reach(op: str, values: Sequence[Typed]) -> int:
    """Index algebra assumes that nothing wraps, so what may, such as a hash, is done on int64 data."""
    reaches = [value.reach or _magnitude(value.expr) for value in values]
    if op == "lshift":
        return reaches[0] << min(reaches[1], 64)
    if op in ("mod", "floordiv") and max(reaches) <= INT64.highest:
        return reaches[op == "mod"]
    return prod(reaches) if op == "mul" else sum(reaches)


def _magnitude(index: Expr) -> int:
    most = max(map(abs, bounds(index)))
    return _TYPICAL_SIZE if most == np.inf else most + (not isinstance(index, Const))


def _on_indices(op: str, operands: list[Expr]) -> Expr | None:
    """The operation in index arithmetic, where that gives exactly what int64 data would."""
    first, last = operands[0], operands[-1]
    if op in ("floordiv", "mod"):
        return _divided(op, first, last)
    if op == "not":
        return -1 - first
    if isinstance(last, Const) and last.value >= 0:
        if op in ("lshift", "rshift") and last.value < 62:
            return first * 2**last.value if op == "lshift" else first // 2**last.value
        if op == "and" and last.value & (last.value + 1) == 0:
            return first % (last.value + 1)
    return apply(op, *operands) if op in _INDEX_OPERATORS else None


def _divided(op: str, x: Expr, d: Expr) -> Expr | None:
    """Index algebra assumes that no divisor is 0, where NumPy gives 0."""
    x_is_size, d_is_size = (all(var.role is Role.SIZE for var in each.variables) for each in (x, d))
    if (x_is_size and d_is_size and d.variables) or prove(
        ~d.equals(0), facts_of_running(x.variables | d.variables)
    ):
        return apply(op, x, d)
    if not d_is_size or not is_nonnegative(d):
        return None
    result = apply(op, x, apply("max", d, 1))
    return result if op == "mod" else Select(d > 0, result, ZERO)


def _is_past_int64(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.dtype is INDEX and expr.value > INT64.highest


def _compare(op: str, values: Sequence[Typed], dtype: DType) -> Expr:
    """Integers compare by their true values, whatever their types."""
    values = [
        Typed(cast(value.expr, UINT64), UINT64) if _is_past_int64(value.expr) else value for value in values
    ]
    if _are_indices(values) and dtype is not BOOL:
        return apply(op, *(cast(value.expr, INDEX) for value in values))
    if any(value.type.is_float for value in values):
        if any(isinstance(value.expr, Cast) and value.expr.value.dtype is dtype for value in values):
            # A number is rounded as the data was, so that float16(0.1) == 0.1.
            values = [Typed(cast(value.expr, dtype), dtype) if value.weak else value for value in values]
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
    reach = max(each.reach or _magnitude(each.expr) for each in branches) if held_as is INDEX else 0
    return Typed(chosen, dtype, then.weak and otherwise.weak, reach)


def power(base: Typed, exponent: Typed) -> Typed:
    """Whole exponents become multiplications, which are exact for integers and far quicker than pow."""
    dtype, weak = result_type([base, exponent]), base.weak and exponent.weak
    count = exponent.expr.value if isinstance(exponent.expr, Const) else None
    if dtype is BOOL:
        dtype = INT64 if weak else INT8
    elif weak and count is not None and count < 0:
        dtype = FLOAT64
    if dtype is not base.type or base.weak != weak:
        base = Typed(promoted(base, dtype), dtype, weak)
    if count == 0.5:
        return operate("sqrt", base)
    if count == -1 and dtype.is_float:
        return operate("div", _number(1), base)
    if dtype.is_float and count not in range(_MOST_MULTIPLIED + 1):
        return operate("pow", base, exponent)
    if count is None:
        return _integer_power(base, exponent)
    if count < 0:
        reason = "NumPy refuses it too"
        raise ProgramError("raise", f"an integer to the power {count}", reason, "convert it to a float first")
    promoted(exponent, dtype)  # refuses one that the type cannot hold, as NumPy does
    squares = _squares(base, int(count).bit_length())
    needed = [square for bit, square in enumerate(squares) if int(count) >> bit & 1]
    return reduce(partial(operate, "mul"), needed or [Typed(const(1, base.expr.dtype), dtype, weak)])


def _number(value: int) -> Typed:
    return Typed(const(value), INT64, weak=True)


def _squares(base: Typed, count: int) -> list[Typed]:
    return list(accumulate(range(count - 1), lambda last, _: operate("mul", last, last), initial=base))


def _integer_power(base: Typed, exponent: Typed) -> Typed:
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
    return Typed(result, base.type, base.weak)
