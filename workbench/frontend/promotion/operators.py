"""Operators on traced values, by NumPy's type rules."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import frexp, prod

import numpy as np

from workbench.arith import bounds, facts_of_running, is_dynamic, is_nonnegative, prove
from workbench.errors import ProgramError
from workbench.frontend.promotion import typed_expr
from workbench.frontend.promotion.comparisons import compare
from workbench.frontend.promotion.typed_expr import Rounding, Typed, cast, fitted, promoted, requirements_of
from workbench.frontend.range_checks.requirements import on_branches
from workbench.frontend.source_lines import current_line
from workbench.ir import OPERATORS, ZERO, Const, Expr, Role, Roundable, Select, Var, apply, const
from workbench.ir.dtypes import BOOL, FLOAT16, FLOAT64, INDEX, INT8, INT32, INT64, DType

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_TYPICAL_SIZE = 1 << 10  # stands for a symbolic size, in judging whether index arithmetic may overflow
_INDEX_OPERATORS = ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor")
# The low bits of their results depend only on their operands' low bits, so only the final result must fit.
_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor", "not")
_NEVER_ROUND = ("neg", "abs", "min", "max", "floor", "ceil", "rint")


def operate(op: str, *values: Typed) -> Typed:
    """Apply an operator of the IR's table as NumPy would."""
    return typed_expr.as_int_or_float(partial(_operate, op), values, is_smooth=op not in ("floordiv", "mod"))


def _operate(op: str, *values: Typed) -> Typed:
    """Find the result's type, convert the operands to it, and apply the operator."""
    rule, weak = OPERATORS[op].rule, all(value.weak for value in values)
    dtype = typed_expr.result_type(values)
    if rule == "test":
        return compare(op, values, dtype)
    if op in ("floor", "ceil") and not dtype.is_float:
        return values[0]
    if rule == "float" and not dtype.is_float:
        # A function takes the smallest float that holds its operands: exp of an int8 is a float16.
        held = [Typed(value.expr, dtype) if value.weak else value for value in values]
        dtype = FLOAT64 if weak or op == "div" else typed_expr.result_type([Typed(ZERO, FLOAT16), *held])
    if dtype is BOOL and op not in ("and", "or", "xor", "not"):
        if weak:
            dtype = INT64
        elif op == "abs":
            return values[0]
        elif op in ("sub", "neg"):
            fix = "use ^ or ~, or astype first"
            raise ProgramError("subtract", "conditions", "NumPy refuses it too", fix)
        else:
            op, dtype = (_ON_BOOLS[op], BOOL) if op in _ON_BOOLS else (op, INT8)
    if weak and dtype is INT64:
        return _on_weak_integers(op, values)
    if op in ("min", "max") and dtype.is_integer:
        values = tuple([_clamped(op, value, dtype) for value in values])
    if not (op == "and" and dtype.kind == "u"):  # which drops the bits that do not fit anyway
        values = tuple([fitted(value, dtype) for value in values])
    operands = [promoted(value, dtype) for value in values]
    if op == "mul" and dtype.computed_as is not dtype and _cross(*operands):
        operands = [Roundable(operand, dtype) for operand in operands]
    result = apply(op, *operands)
    numbers = [operand.value for operand in result.operands if isinstance(operand, Const)]
    if weak and len(numbers) == len(values):
        with np.errstate(all="ignore"):
            result = const(OPERATORS[op].numpy(*numbers), result.dtype)
    formula = typed_expr.formula_of(op, values, result) if dtype is BOOL else None
    required, rounding = requirements_of(values), _rounding(op, values, dtype)
    return Typed(result, dtype, weak, requirements=required, formula=formula, rounding=rounding)


def _cross(a: Expr, b: Expr) -> bool:
    """Whether two factors share a loop, and each has one that the other lacks, as a matmul's do."""
    first, second = ({var for var in x.variables if var.role is Role.LOOP} for x in (a, b))
    return bool(a.buffers and b.buffers and first & second and first - second and second - first)


def _on_weak_integers(op: str, values: Sequence[Typed]) -> Typed:
    """Apply an operator to Python ints. An operand must fit int64 only if wrapping changes the result."""
    span = typed_expr.span_of(op, values)
    is_constant = all(isinstance(value.expr, Const) for value in values) and span[0] == span[1]
    if is_constant and max(map(abs, (*span, *values[0].bounds, *values[-1].bounds))) > INT64.highest:
        return replace(typed_expr.weak_number(span[0]), requirements=requirements_of(values))
    last = values[-1].expr
    is_mask = op == "mod" and isinstance(last, Const) and last.value > 0 and last.value.bit_count() == 1
    exempt = len(values) if op in _MODULAR else int(op == "lshift" or is_mask)  # operands that may wrap
    stays_index = typed_expr.are_indices(values) and _reach(op, values) <= INT64.highest
    exact = _on_indices(op, [cast(value.expr, INDEX) for value in values]) if stays_index else None
    # Index algebra assumes that nothing wraps, so an index has to fit before anything cuts its high bits.
    is_sum = exact is not None and op in ("add", "sub", "mul", "neg")
    values = [
        value if at < exempt and (is_sum or value.expr.dtype is not INDEX) else fitted(value, INT64)
        for at, value in enumerate(values)
    ]
    result = apply(op, *(promoted(value, INT64) for value in values)) if exact is None else exact
    if exact is None and is_constant:
        result = const(span[0], INT64)
    return Typed(
        result,
        INT64,
        weak=True,
        reach=0 if exact is None else _reach(op, values),
        requirements=requirements_of(values),
        formula=typed_expr.formula_of(op, values, result),
        span=span,
        line=current_line() if max(map(abs, span)) > INT64.highest else None,
    )


def _clamped(op: str, value: Typed, dtype: DType) -> Typed:
    """A weak operand of a minimum or maximum, clamped to the data's range where that keeps the result."""
    if not value.weak or value.type is not INT64 or isinstance(value.expr, Const):
        return value
    # These seldom fail to fit, so the call checks them and the kernel is spared 64-bit arithmetic.
    is_passed_as_such = isinstance(value.expr, Var) and value.expr.role is Role.SCALAR and dtype.kind == "i"
    if is_passed_as_such or (dtype is INT32 and is_dynamic(value.expr)):
        return value
    limit, (low, high) = int(dtype.highest if op == "min" else dtype.lowest), value.bounds
    exceeds = min(high, INT64.highest) > limit if op == "min" else max(low, INT64.lowest) < limit
    if exceeds and value.expr.dtype is INDEX:
        exceeds = not prove(value.expr <= limit if op == "min" else value.expr >= limit)
    return _operate(op, value, typed_expr.weak_number(limit)) if exceeds else value


def extreme(op: str, *values: Typed) -> Typed:
    """Apply "min" or "max". A constant bound beyond the data type's range has no effect, as in np.clip."""
    dtype, pick = typed_expr.result_type(values), min if op == "min" else max

    def within_range(value: Typed) -> Typed:
        if not (value.weak and dtype.is_integer and isinstance(value.expr, Const)):
            return value
        number = pick(value.expr.value, dtype.highest if op == "min" else dtype.lowest)
        return value if number == value.expr.value else typed_expr.weak_number(int(number))

    return operate(op, *(values if all(value.weak for value in values) else map(within_range, values)))


def clipped(x: Typed, low: Typed, high: Typed) -> Typed:
    dtype, raised = typed_expr.result_type([x, low, high]), extreme("max", x, low)
    # NumPy promotes all three at once, which can give a narrower type than two steps do.
    if typed_expr.result_type([raised, high]) is not dtype:
        raised = extreme("max", converted(x, dtype), low)
    return extreme("min", raised, high)


def positive(x: Typed) -> Typed:
    """Unary plus."""
    if x.type is BOOL and not x.weak:
        raise ProgramError("apply", "unary + to bools", "NumPy refuses it too", "leave it out")
    return x


def _rounding(op: str, values: Sequence[Typed], dtype: DType) -> Rounding:
    """How the result relates to NumPy's, if it is a 16-bit float."""
    if dtype.computed_as is dtype:
        return Rounding.EXACT
    if op in _NEVER_ROUND:
        return typed_expr.rounding_of(values, dtype)
    for data, other in (values, values[::-1]) if op in ("add", "sub", "mul", "div") else ():
        if isinstance(other.expr, Const) and typed_expr.rounding_of([other], dtype) is Rounding.EXACT:
            adds_zero = op in ("add", "sub") and other.expr.value == 0
            scales = op == "mul" or (op == "div" and other is values[1])
            if adds_zero or (scales and abs(frexp(other.expr.value)[0]) == 0.5):  # by a power of two
                return max(typed_expr.rounding_of([data], dtype), Rounding.STORED)
    return Rounding.COMPUTED


def _reach(op: str, values: Sequence[Typed]) -> int:
    """A bound on the result's magnitude. Beyond int64, as in a hash, index algebra must not be used."""
    reaches = [value.reach or _magnitude(value.expr) for value in values]
    if op == "lshift":
        return reaches[0] << min(reaches[1], 64)
    if op in ("mod", "floordiv") and max(reaches) <= INT64.highest:
        return reaches[op == "mod"]
    return prod(reaches) if op == "mul" else sum(reaches)


def _magnitude(index: Expr) -> int:
    """A bound on an index's absolute value, taking a symbolic size to be a typical one."""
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
    """Index // or %, or None if d may be 0: index algebra assumes that it is not, while NumPy gives 0."""
    x_is_size, d_is_size = (all(var.role is Role.SIZE for var in side.variables) for side in (x, d))
    running = facts_of_running(x.variables | d.variables)
    if (x_is_size and d_is_size and d.variables) or prove(~d.equals(0), running):
        return apply(op, x, d)
    if not d_is_size or not is_nonnegative(d):
        return None
    result = apply(op, x, apply("max", d, 1))
    return result if op == "mod" else Select(d > 0, result, ZERO)


def select(condition: Typed, then: Typed, otherwise: Typed) -> Typed:
    """Implement `wb.where`. A branch's range requirements apply only where that branch is taken."""
    return typed_expr.as_int_or_float(_select, (converted(condition, BOOL), then, otherwise))


def _select(condition: Typed, then: Typed, otherwise: Typed) -> Typed:
    dtype, test = typed_expr.result_type([then, otherwise]), condition.expr
    weak = then.weak and otherwise.weak
    held_as = INDEX if dtype is INT64 and typed_expr.are_indices((then, otherwise)) else dtype
    # Two weak branches stay weak, so what must fit is their use; an index, as always, must fit by itself.
    branches = [
        branch if weak and dtype is INT64 and branch.expr.dtype is not INDEX else fitted(branch, dtype)
        for branch in (then, otherwise)
    ]
    a, b = (promoted(branch, held_as) for branch in branches)
    chosen = (a if test.value else b) if isinstance(test, Const) else Select(test, a, b)
    required = condition.requirements | on_branches(condition.meaning, *(x.requirements for x in branches))
    reach = max(x.reach or _magnitude(x.expr) for x in branches) if held_as is INDEX else 0
    result = Typed(chosen, dtype, weak, reach, required, rounding=typed_expr.rounding_of(branches, dtype))
    if not weak or dtype is not INT64:
        return result
    ends = [end for branch in branches for end in branch.bounds]
    formula = Select(condition.meaning, *(cast(branch.meaning, held_as) for branch in branches))
    return replace(result, formula=formula, span=(min(ends), max(ends)))


def converted(value: Typed, dtype: DType) -> Typed:
    """Implement `astype`. A weak integer wraps into an integer type, as an int64 would."""
    if value.type is BOOL and dtype is BOOL:
        return replace(value, weak=False, formula=value.meaning)

    def convert(value: Typed) -> Typed:
        if not isinstance(value.expr, Const) and (not dtype.is_integer or value.expr.dtype is INDEX):
            value = fitted(value, INT64)
        # Even a 16-bit tensor's element is rounded, as that tensor may turn out to be kept in float32.
        result = value.expr.astype(dtype) if value.expr.buffers else cast(value.expr, dtype)
        return Typed(cast(result, dtype.computed_as), dtype, requirements=value.requirements)

    return typed_expr.as_int_or_float(convert, [value])
