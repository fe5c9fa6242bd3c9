"""unguard_barriers: every thread of a block reaches every barrier."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from math import inf

from workbench.arith import bounds, negated, prove
from workbench.errors import ScheduleError
from workbench.ir import (
    BOOL,
    AllReduce,
    Barrier,
    Body,
    Expr,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Role,
    Stmt,
    Store,
    Var,
    all_of,
    const,
    guarded,
    loop,
    map_statements,
    substitute,
    walk,
)
from workbench.passes.guards import guard_around
from workbench.targets import THREAD_AXES


def unguard_barriers(function: Function) -> Function:
    """Take barriers and all-reduces out of conditions and loops that differ between threads.

    Before:                                After:
        if threadIdx.x < 6:                    active = threadIdx.x < 6
            fill()                             if active: fill()
            barrier()                          barrier()
            use()                              if active: use()
    """
    notes = []
    serials = count()

    def free(statement: Stmt) -> Stmt | Body:
        match statement:
            case If(condition) if _differs(condition) and _synchronizes(statement):
                notes.append(
                    f"Threads for which `{condition}` fails still reach the barriers and all-reduces in it."
                )
                return split(statement)
            case For(var, start, stop, body, axis=None) if (
                _differs(start) or _differs(stop)
            ) and _synchronizes(statement):
                first, last = _uniform(var.start, start, 0), _uniform(var.stop, stop, 1)
                notes.append(
                    f"All threads run {var.name!r} over range({first}, {last}), as it holds a barrier."
                )
                wide = replace(var, start=first, stop=last)
                needed = all_of(edge for edge in (wide >= start, wide < stop) if not prove(edge))
                return For(
                    wide, first, last, split(If(needed, substitute(body, {var: wide}))), statement.kind
                )
        return statement

    def split(branch: If) -> Body:
        # The condition is evaluated once, since the first piece may change what it reads.
        active = Var("active", BOOL, role=Role.TEMPORARY, owner=str(next(serials)))
        return (
            Let(active, branch.condition),
            *_masked(active, branch.then),
            *_masked(negated(active), branch.otherwise),
        )

    return function.with_body(map_statements(function.body, free), *notes)


def _is_collective(statement: Stmt) -> bool:
    return isinstance(statement, Barrier | AllReduce)


def _synchronizes(statement: Stmt) -> bool:
    return any(map(_is_collective, walk((statement,))))


def _differs(expr: Expr) -> bool:
    """Whether two threads of a block may get different values."""
    return bool(expr.buffers) or any(
        var.name in THREAD_AXES or var.role is Role.TEMPORARY for var in expr.variables
    )


def _uniform(declared: Expr | None, actual: Expr, end: int) -> Expr:
    """A loop bound that all threads share, and that is at least as wide as each one's own."""
    if not _differs(actual):
        return actual
    if declared is not None and not _differs(declared):
        return declared
    if abs(bounds(actual)[end]) == inf:
        reason = "its length differs between threads and has no known limit, so some would wait forever"
        raise ScheduleError(
            "place a barrier in", f"a loop up to `{actual}`", reason, "give its variable a range"
        )
    return const(bounds(actual)[end])


def _masked(active: Expr, body: Body) -> Body:
    def freed(statement: Stmt) -> Body:
        if not isinstance(statement, AllReduce):
            return (statement,)
        idle: Body = tuple(map(Store, statement.state, statement.identity))
        for var in reversed(statement.over):
            idle = (loop(var, *idle, kind=LoopKind.UNROLLED),)
        return *guarded(negated(active), idle), statement

    return guard_around(active, body, _is_collective, freed)
