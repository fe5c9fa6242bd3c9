"""bind_axes: loop variables become block and thread ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf

from workbench.arith import bounds, simplify
from workbench.errors import ScheduleError
from workbench.ir import (
    ONE,
    ZERO,
    Body,
    Element,
    Expr,
    For,
    Function,
    Role,
    Scope,
    Stmt,
    Use,
    Var,
    apply,
    const,
    map_parts,
    substitute,
    walk,
    written,
)
from workbench.targets import BLOCK_AXES, GPU_AXES, THREAD_AXES


def bound_loops(body: Body) -> dict[str, list[For]]:
    found: dict[str, list[For]] = {}
    for each in walk(body):
        if isinstance(each, For) and each.axis:
            found.setdefault(each.axis, []).append(each)
    return found


def launch_of(function: Function) -> Function:
    """The function with a launch that is, along each axis, as long as the longest loop bound to it."""
    loops, extents = bound_loops(function.body), []
    for axis in GPU_AXES:
        stops = list(dict.fromkeys(_longest(each) for each in loops.get(axis, ()))) or [function.extent(axis)]
        extent = simplify(reduce(lambda a, b: apply("max", a, b), stops))
        extents.append(ONE if extent is ZERO and axis in THREAD_AXES else extent)
    return replace(function, grid=tuple(extents[: len(BLOCK_AXES)]), block=tuple(extents[len(BLOCK_AXES) :]))


def _counted(extents: Sequence[Expr], what: str) -> str:
    sides = [f"({each})" if each.operands else str(each) for each in extents]
    while len(sides) > 1 and sides[-1] == "1":
        sides.pop()
    return f"{' x '.join(sides)} {what}{'s' * (sides != ['1'])}"


def _longest(loop: For) -> Expr:
    for stop in (loop.stop, loop.var.stop):
        known = stop is not None and not stop.buffers and all(var.role is Role.SIZE for var in stop.variables)
        if stop is not None and known and bounds(loop.start)[0] >= 0:
            return stop
    if bounds(loop.start)[0] < 0 or bounds(loop.stop)[1] == inf:
        reason = "ids start at 0, and the launch must be known before the kernel runs"
        raise ScheduleError("bind", repr(loop.var.name), reason, "give its variable a range within [0, size)")
    return const(bounds(loop.stop)[1])


def bind_axes(function: Function) -> Function:
    """Put ids for the variables of bound loops, and their only value for those of loops that run once.

    Before:                                  After:
        for i in range(128):  # threadIdx.x      for threadIdx.x in range(128):
            for j in range(1):                       B[threadIdx.x, 0] = 0.0
                B[i, j] = 0.0
    """
    function = launch_of(function)
    notes = []
    seen: dict[Var, Expr] = {}

    def visit(body: Body, values: dict[Var, Expr]) -> Body:
        rebuilt: list[Stmt] = []
        for each in body:
            if not isinstance(each, For):
                rebuilt.append(
                    map_parts(each, lambda e: substitute(e, values), lambda inner: visit(inner, values))
                )
                continue
            start, stop = substitute(each.start, values), substitute(each.stop, values)
            var = function.id(each.axis) if each.axis else each.var
            once = stop is ONE and start is ZERO
            seen[each.var] = ZERO if once else var
            if each.axis:
                share = f", and uses {stop} of the {var.stop} launched" if stop is not var.stop else ""
                notes.append(f"The loop {each.var.name!r} becomes {each.axis}{share}.")
            inner = visit(each.body, {**values, each.var: seen[each.var]})
            rebuilt += (
                inner if once and not each.axis else (For(var, start, stop, inner, each.kind, each.axis),)
            )
        return tuple(rebuilt)

    body = visit(function.body, {})
    labels = tuple((name, substitute(value, seen)) for name, value in function.labels)
    launch = f"The launch has {_counted(function.grid, 'block')} of {_counted(function.block, 'thread')}."
    return replace(function, labels=labels).with_body(body, *notes, launch)


def foreign_reads(function: Function, found: Sequence[Use], axes: Sequence[str]) -> list[Element]:
    """A global buffer's reads, but for those of a cell that this block or thread plainly wrote itself."""
    launched = {axis for axis in axes if function.extent(axis) is not ONE}
    own = {(use.element, frozenset(launched.intersection(use.bound_loops))) for use in found if use.writes}

    def is_own(use: Use) -> bool:
        bound = frozenset(launched.intersection(use.bound_loops))
        # Along an axis that no loop binds, only the first makes a store to memory, and the reads in it.
        only_first = any(target.buffer.scope is Scope.GLOBAL for target in written(use.statement))
        return (use.element, bound) in own and (bound == launched or only_first)

    return [use.element for use in found if own and launched and not use.writes and not is_own(use)]
