"""bind_axes: loop variables become block and thread ids."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from math import inf

from workbench.arith import bounds, simplify
from workbench.errors import ScheduleError
from workbench.ir import (
    ONE,
    ZERO,
    Body,
    Expr,
    For,
    Function,
    Role,
    Stmt,
    Var,
    apply,
    const,
    map_parts,
    substitute,
    walk,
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
            inner = visit(each.body, {**values, each.var: seen[each.var]})
            if each.axis:
                notes.append(
                    f"{each.var.name!r} is {each.axis}, over {each.stop} of the {var.stop} launched."
                )
            rebuilt += (
                inner if once and not each.axis else (For(var, start, stop, inner, each.kind, each.axis),)
            )
        return tuple(rebuilt)

    body = visit(function.body, {})
    labels = tuple((name, substitute(value, seen)) for name, value in function.labels)
    launch = f"The launch is a grid of {function.grid} blocks, each of {function.block} threads."
    return replace(function, labels=labels).with_body(body, *notes, launch)
