"""Shapes as index expressions: axes, broadcasting, and what symbolic sizes must satisfy."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from workbench.arith import bounds, prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.promotion.typed_expr import cast
from workbench.frontend.range_checks.requirements import Complaint, settle, within
from workbench.frontend.tensors import as_extent, as_integer
from workbench.frontend.trace_state import current_trace
from workbench.frontend.traced_values import Value
from workbench.ir import INDEX, ONE, ZERO, Const, Expr, Role, apply

_TYPICAL_SIZE = 1024
Extents = Sequence[Expr]


def is_several(given: Any) -> bool:
    return isinstance(given, Iterable) and getattr(given, "ndim", None) != 0


def listed(given: Any) -> list[Any]:
    """The items of an argument that may be one number or several."""
    return list(given) if is_several(given) else [given]


def as_extents(shape: Any) -> tuple[Expr, ...]:
    return tuple(map(as_extent, listed(shape)))


def as_offset(given: Any, what: str, may_use_loops: bool = False) -> Expr:
    """An integer of either sign that the shapes decide, such as the end of a slice."""
    value = as_integer(given)
    offset = simplify(cast(value.expr, INDEX)) if value.type.is_integer else value.expr
    roles = (Role.SIZE, Role.LOOP) if may_use_loops else (Role.SIZE,)
    if offset.dtype is not INDEX or offset.buffers or any(var.role not in roles for var in offset.variables):
        fix = "use whole numbers, tensors' sizes and keyword-only parameters, or index with wb.arange"
        raise ProgramError("use", f"`{given}` as {what}", "it must be an integer that the shapes decide", fix)
    return offset


def product(extents: Extents) -> Expr:
    return simplify(reduce(operator.mul, extents, ONE))


def volume(extents: Iterable[Expr]) -> int:
    """The number of elements, with a typical value for a symbolic size. It serves to compare costs."""
    return math.prod(n.value if isinstance(n, Const) else _TYPICAL_SIZE for n in extents)


def at_least(offset: Expr, low: Expr | int) -> Expr:
    return simplify(apply("max", offset, low))


def at_most(offset: Expr, high: Expr | int) -> Expr:
    return simplify(apply("min", offset, high))


def replaced(items: Sequence[Expr], axis: int, *new: Expr) -> list[Expr]:
    """A shape or a cell with any number of items in the place of one."""
    return [*items[:axis], *new, *items[axis + 1 :]]


def axis_of(axis: Any, rank: int) -> int:
    """An axis counted from the front."""
    if isinstance(axis, Value) and axis.typed.expr.variables:
        fix = "make it a constant, as a keyword-only parameter: def f(X, *, axis)"
        raise ProgramError("use", f"`{axis}` as an axis", "its value is not known while tracing", fix)
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -rank <= operator.index(axis) < rank:
        fix = f"use a whole number from {-rank} to {rank - 1}" if rank else "pass an array"
        raise ProgramError("use", f"axis {axis}", f"the array has {rank} dimensions", fix)
    return operator.index(axis) % rank


def axes_of(axes: Any, rank: int) -> list[int]:
    """One axis or several distinct ones, counted from the front. None stands for all."""
    found = list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in listed(axes)]
    if len(set(found)) != len(found):
        raise ProgramError("use", f"the axes {axes}", "one is repeated", "give each axis once")
    return found


def shown(*shapes: Extents) -> str:
    return " and ".join(str(tuple(shape)) for shape in shapes)


def require(margin: Expr, complaint: Complaint, most: int | None = None) -> None:
    """Require that an expression of sizes is not negative. If that is not known now, each call checks it."""
    margin = simplify(margin)
    if prove(margin < 0) or (most is not None and prove(margin > most)):
        raise ProgramError(*complaint)
    if not isinstance(margin, Const):
        checks = settle(within(margin, 0, most, complaint))
        current_trace("this").preconditions.setdefault(None, []).extend(checks)


def same_extent(a: Expr, b: Expr, step: str, *shapes: Extents) -> Expr:
    """Require that two extents of these shapes are equal, and give the simpler one."""
    if a is not b:
        fix = "check the shapes of the arguments"
        if a.variables or b.variables:
            fix += "; a symbolic size does not stretch from 1"
        require(a - b, Complaint(step, f"the shapes {shown(*shapes)}", f"{a} is not {b}", fix), most=0)
    return min(a, b, key=lambda extent: (bool(extent.variables), extent.size))


def stretches(extent: Expr) -> bool:
    """Whether an axis has one element at most, as X[:1] has whatever a symbolic size turns out to be."""
    return extent is ONE or (bool(extent.variables) and bounds(extent)[1] <= 1)


def joint_extent(a: Expr, b: Expr, step: str, *shapes: Extents) -> Expr:
    """The extent that two of these shapes' extents broadcast to."""
    if a is b or ONE in (a, b):
        return b if a is ONE else a
    if not (stretches(a) or stretches(b)):
        return same_extent(a, b, step, *shapes)
    short, other = (a, b) if stretches(a) else (b, a)
    complaint = Complaint(step, f"the shapes {shown(*shapes)}", f"{short} is 0", "pass a non-empty array")
    require(short - at_most(other, 1), complaint)
    return other


def broadcast(*shapes: Extents) -> tuple[Expr, ...]:
    """The shape that NumPy broadcasts these to."""
    result: list[Expr] = [ONE] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            result[axis] = joint_extent(result[axis], extent, "broadcast", *shapes)
    return tuple(result)


def require_broadcast(shape: Extents, target: Extents) -> None:
    """Require that a shape broadcasts to exactly this one."""
    if len(shape) > len(target):
        culprit = f"the shape {shown(shape)} to {shown(target)}"
        raise ProgramError(
            "broadcast", culprit, "it has more dimensions", "check the shapes of the arguments"
        )
    for extent, wanted in zip(shape[::-1], target[::-1]):
        same_extent(
            joint_extent(wanted, extent, "broadcast", shape, target), wanted, "broadcast", shape, target
        )


def stretched(cell: Sequence[Expr], extents: Extents) -> list[Expr]:
    """The cell of an operand with these extents that broadcasting puts at a cell of the result."""
    own = zip(cell[len(cell) - len(extents) :], extents)
    return [ZERO if stretches(n) and getattr(x, "stop", None) is not n else x for x, n in own]


def flattened(cell: Sequence[Expr], extents: Extents) -> Expr:
    """The row-major position of a cell."""
    position: Expr = ZERO
    for index, extent in zip(cell, extents):
        position = index if position is ZERO else position * extent + index
    return position


def unflattened(position: Expr, extents: Extents) -> list[Expr]:
    """The cell at a row-major position."""
    if ZERO in extents:
        return [ZERO] * len(extents)
    quotients = [position // product(extents[axis + 1 :]) for axis in range(len(extents))]
    return [simplify(q % extent if axis else q) for axis, (q, extent) in enumerate(zip(quotients, extents))]
