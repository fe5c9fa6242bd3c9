"""Running error analysis: each operation's value in float64, and how far a kernel's may lie from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np

from workbench.ir import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, OPERATORS, DType, convert

# Errors, in units of the roundoff. CUDA's and NumPy's maths functions stay within 4 ulp, which is 8 units.
_LIBRARY_ERROR = 12
_ROUNDINGS = dict.fromkeys(
    ("neg", "abs", "min", "max", "floor", "ceil", "rint", "tf32", "fmod", "copysign"), 0
)
_ROUNDINGS |= {"add": 1, "sub": 1, "mul": 1, "div": 4, "sqrt": 4}


@dataclass(slots=True)
class Estimate:
    """An expression's reference value over a tile, with its error bound. The three arrays broadcast."""

    value: Any
    error: Any = None  # None where every kernel must give `value`. Infinite where it may give anything.
    fault: Any = None  # where an index was out of range: 1 + the tensor's position in `failed_checks`

    @property
    def radius(self) -> Any:
        return 0.0 if self.error is None else self.error

    def map(self, change: Callable[[Any], Any]) -> "Estimate":
        """The estimate with each of its arrays reshaped or indexed alike."""
        return Estimate(
            *(None if part is None else change(part) for part in (self.value, self.error, self.fault))
        )

    def spread(self, shape: Sequence[int]) -> "Estimate":
        return self.map(lambda part: np.broadcast_to(part, shape))


def assembled(shape: Sequence[int], pieces: Sequence[tuple[Any, Estimate]]) -> Estimate:
    """An estimate of this shape, from the pieces at some subscripts."""
    arrays: list[Any] = []
    for field in ("value", "error", "fault"):
        given = [(place, part) for place, piece in pieces if (part := getattr(piece, field)) is not None]
        arrays.append(np.zeros(shape, np.asarray(given[0][1]).dtype) if given else None)
        for place, part in given:
            arrays[-1][place] = part
    return Estimate(*arrays)


def working_dtype(dtype: DType) -> np.dtype[Any]:
    """The type in which the reference computes: float64 for all floats, and otherwise the type itself."""
    return FLOAT64.numpy if dtype.is_float else dtype.numpy


@cache
def finfo(dtype: DType) -> Any:
    """NumPy's description of a floating-point type."""
    if dtype is not BFLOAT16:
        return np.finfo(dtype.numpy)
    import ml_dtypes  # slow to load, and NumPy alone does not know bfloat16

    return ml_dtypes.finfo(dtype.numpy)


def roundoff(dtype: DType) -> float:
    """The largest relative error of one rounding. It is doubled for float64, as the reference rounds too."""
    return float(finfo(dtype).eps) * (1 if dtype is FLOAT64 else 0.5)


def underflow(dtype: DType) -> float:
    """The largest absolute error of one rounding near zero.

    Some instructions flush subnormal results to zero. None that is used for float16 does, and its subnormal
    numbers are ordinary values: a softmax of a few thousand scores has many weights below 6e-5.
    """
    return float(finfo(dtype).smallest_subnormal if dtype is FLOAT16 else finfo(dtype).smallest_normal)


def distance(first: Any, second: Any) -> Any:
    """|first - second|, but 0 between equal infinities or two NaNs, and infinite from a NaN to a number."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    gap = np.abs(first - second)
    if np.isnan(gap).any():
        alike = (first == second) | (np.isnan(first) & np.isnan(second))
        return np.where(alike, 0.0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def is_whole(values: Any) -> bool:
    few = np.asarray(values).flat[:4]  # most data is settled by these
    return bool((np.rint(few) == few).all() and (np.rint(values) == values).all())


def holds_whole_numbers(dtype: DType, magnitude: Any) -> bool:
    """Whether every whole number up to this magnitude is exact in the type."""
    return bool(np.max(magnitude, initial=0) < 2 ** (finfo(dtype).nmant + 1))


def merge_present(merge: np.ufunc, parts: Sequence[Any]) -> Any:
    """Merge the parts that are not None. The result is None if all are."""
    present = [part for part in parts if part is not None]
    return reduce(merge, present) if present else None


def unbounded_where(condition: Any, error: Any = 0.0) -> Any:
    return np.where(condition, np.inf, error)


def with_overflow(value: Any, inherited: Any, error: Any, magnitude: Any, dtype: DType) -> Any:
    """`error`, but unbounded where the kernel may overflow, and 0 where the answer is surely inf or NaN."""
    largest = float(finfo(dtype).max)
    if np.max(magnitude, initial=0) <= largest:
        return error
    finite = unbounded_where(~(magnitude <= largest), error)
    return np.where(np.isfinite(value), finite, unbounded_where(~np.isfinite(inherited)))


def rounded(value: Any, inherited: Any, dtype: DType, units: int = 1) -> Any:
    """The error once the kernel has rounded a result that was already off by `inherited`."""
    inherited = 0.0 if inherited is None else inherited
    magnitude = np.abs(value) + inherited
    error = magnitude * (units * roundoff(dtype)) + np.sign(magnitude) * underflow(dtype) + inherited
    return with_overflow(value, inherited, error, magnitude, dtype)


def _at_corners(function: Callable[..., Any], operands: Sequence[Estimate], value: Any) -> Any:
    """The error of a function that is monotonic in each operand, whose extremes lie at the corners."""
    ends = [(x.value,) if x.error is None else (x.value - x.error, x.value + x.error) for x in operands]
    error = merge_present(np.maximum, [distance(function(*corner), value) for corner in product(*ends)])
    return unbounded_where(np.isinf(merge_present(np.maximum, [x.error for x in operands])), error)


def _may_be_zero(x: Estimate) -> Any:
    return (np.abs(x.value) <= x.radius) & (x.radius > 0)


def _inherited(op: str, operands: Sequence[Estimate], value: Any) -> Any:
    """How far the operands' errors can move a floating-point result."""
    a, b = operands[0], operands[-1]
    if op in ("add", "sub", "neg", "abs", "sin", "cos", "hypot"):
        return merge_present(np.add, [x.error for x in operands])
    if op == "mul":
        from_a = None if a.error is None else a.error * np.abs(b.value)
        from_b = None if b.error is None else b.error * (np.abs(a.value) + a.radius)
        if np.isfinite(error := merge_present(np.add, [from_a, from_b])).all():
            return error
    error = _at_corners(OPERATORS[op].numpy, operands, value)
    match op:  # the poles and jumps that may lie between the corners
        case "div" | "floordiv":
            return unbounded_where(_may_be_zero(b), error)
        case "mod" | "fmod":
            wraps = _at_corners(np.floor_divide, operands, a.value // b.value) > 0
            return unbounded_where(wraps | _may_be_zero(b), error)
        case "pow":
            erratic = (a.value <= a.radius) & (b.radius > 0)  # a negative base needs a whole exponent
            erratic = erratic | np.isnan(value) & (a.radius + b.radius > 0)  # NaN ** 0 and 1 ** NaN are 1
            return unbounded_where(erratic | (_may_be_zero(a) & (b.value < 1)), error)
        case "tan":
            return unbounded_where(np.abs(np.cos(a.value)) <= a.radius, error)
        case "lgamma":  # it turns at 1.46, and between each two of its poles
            return unbounded_where((a.value <= a.radius) & (a.radius > 0), error + np.square(a.radius))
        case "copysign":
            return unbounded_where(_may_be_zero(b), error)
        case "arctan2":
            return unbounded_where(_may_be_zero(a) & (b.value <= b.radius), error)
    return error


def operation_error(
    op: str, operands: Sequence[Estimate], value: Any, dtype: DType, roundings: int = 1
) -> Any:
    """The error bound of an operator's result, or None if the result is exact.

    It stands for `roundings` operations of a kernel, which may group the same terms in another way.
    """
    if dtype.is_float:
        exact = all(x.error is None for x in operands)
        units = _ROUNDINGS.get(op, _LIBRARY_ERROR)
        size = value
        if roundings > 1 and op in ("add", "sub"):  # terms that cancel here need not meet in the kernel
            size = np.where(np.isfinite(value), np.abs(operands[0].value) + np.abs(operands[1].value), value)
        is_integral = exact and units == 1 and all(is_whole(x.value) for x in operands)
        if is_integral and holds_whole_numbers(dtype, np.abs(size)):
            return None
        inherited = None if exact else _inherited(op, operands, value)
        return rounded(size, inherited, dtype, units * roundings) if units else inherited
    widest = merge_present(np.add, [x.error for x in operands])
    if widest is None:
        return None
    if OPERATORS[op].rule != "test":
        return np.minimum(widest, 1.0) if dtype is BOOL else unbounded_where(widest > 0)
    a, b = operands
    close = False if a is b else (distance(a.value, b.value) <= widest) & (widest > 0)  # x != x tests for NaN
    return _none_if_zero((close | np.isinf(widest)) * 1.0)


def _none_if_zero(error: Any) -> Any:
    return error if np.any(error) else None


def cast(x: Estimate, source: DType, dtype: DType, bounded: bool) -> Estimate:
    """A conversion. Floats stay in float64, but one to fewer bits is part of the program, so it rounds."""
    narrows = dtype.is_float and (
        dtype.itemsize == 2 or (source.is_float and dtype.itemsize < source.itemsize)
    )
    if dtype.is_float and not narrows:
        value = np.asarray(x.value, np.float64)
        exact = not bounded or source.is_float or holds_whole_numbers(dtype, np.abs(value))
        return Estimate(value, x.error if exact else rounded(value, x.error, dtype), x.fault)

    def converted(values: Any) -> Any:
        return convert(values, dtype).astype(working_dtype(dtype), copy=False)

    value = converted(x.value)
    if bounded and dtype.itemsize == 2 and dtype.is_float and source.computed_as is not FLOAT32:
        wide = np.asarray(x.value, np.float64)  # it may pass through float32, and be rounded twice
        x = Estimate(wide, rounded(wide, x.error, FLOAT32), x.fault)
    if x.error is None:
        error = None
    elif dtype is BOOL:
        error = (_may_be_zero(x) | np.isinf(x.error)) * 1.0
    elif source.is_float or dtype.is_float:
        error = _at_corners(converted, [x], value)
    else:
        error = x.error if source is BOOL else unbounded_where(x.error > 0)
    return Estimate(value, _none_if_zero(error), x.fault)


def select(condition: Estimate, then: Estimate, otherwise: Estimate) -> Estimate:
    """A choice between two estimates. Where rounding may flip the condition, the bound covers both."""
    taken, error, fault = condition.value, None, None
    if then.error is not None or otherwise.error is not None:
        error = np.where(taken, then.radius, otherwise.radius)
    if condition.error is not None:
        either = distance(then.value, otherwise.value) + np.maximum(then.radius, otherwise.radius)
        error = np.where(condition.error > 0, either, 0.0 if error is None else error)
    if then.fault is not None or otherwise.fault is not None:
        fault = np.where(taken, *(0 if x.fault is None else x.fault for x in (then, otherwise)))
    return Estimate(
        np.where(taken, then.value, otherwise.value),
        error,
        merge_present(np.maximum, [condition.fault, fault]),
    )
