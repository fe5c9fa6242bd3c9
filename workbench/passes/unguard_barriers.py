"""The pass that lets every thread of a block reach every barrier."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from math import inf

from workbench import ir
from workbench.arith import bounds, negated, prove
from workbench.errors import ScheduleError
from workbench.passes.guards import guard_around
from workbench.targets import THREAD_AXES


def unguard_barriers(function: ir.Function) -> ir.Function:
    """Take barriers and all-reduces out of conditions and loops that differ between threads.

    Before:                                After:
        if threadIdx.x < 6:                    active = threadIdx.x < 6
            fill()                             if active: fill()
            barrier()                          barrier()
            use()                              if active: use()
    """
    if not any(map(_waits_for_block, ir.walk(function.body))):
        return function
    notes = []
    serials = count()
    changing = ir.written_buffers(function.body)

    def differs(expr: ir.Expr) -> bool:
        """Whether two threads of a block may get different values."""
        return any(read.scope is not ir.Scope.GLOBAL or read in changing for read in expr.buffers) or any(
            var.name in THREAD_AXES or var.role is ir.Role.TEMPORARY for var in expr.variables
        )

    def unguard(statement: ir.Stmt) -> ir.Stmt | ir.Body:
        match statement:
            case ir.If(condition) if differs(condition) and _synchronizes(statement):
                idle = f"Threads for which `{condition}` fails"
                notes.append(f"{idle} still reach the barriers and all-reduces in it.")
                return split(statement)
            case ir.For(until=ir.Expr() as until) if differs(until) and _synchronizes(statement):
                reason, fix = (
                    "threads that leave early would never reach it",
                    "run every iteration, under an If",
                )
                raise ScheduleError("place a barrier in", f"a loop that ends at `{until}`", reason, fix)
            case ir.For(var, start, stop, body, kind, None) if (
                differs(start) or differs(stop)
            ) and _synchronizes(statement):
                first, last = _uniform(var.start, start, 0, differs), _uniform(var.stop, stop, 1, differs)
                span = f"range({first}, {last})"
                notes.append(f"All threads run {var.name!r} over {span}, as it holds a barrier.")
                wide = replace(var, start=first, stop=last)
                needed = ir.all_of(edge for edge in (wide >= start, wide < stop) if not prove(edge))
                return ir.For(wide, first, last, split(ir.If(needed, ir.substitute(body, {var: wide}))), kind)
        return statement

    def split(branch: ir.If) -> ir.Body:
        # The condition is evaluated once, since the first piece may change what it reads.
        active = ir.Var("active", ir.BOOL, role=ir.Role.TEMPORARY, owner=str(next(serials)))
        then, otherwise = _masked(active, branch.then), _masked(negated(active), branch.otherwise)
        return ir.Let(active, branch.condition), *then, *otherwise

    return function.with_body(ir.map_statements(function.body, unguard), *notes)


def _waits_for_block(statement: ir.Stmt) -> bool:
    return statement.waits_for is ir.Sync.BLOCK


def _synchronizes(statement: ir.Stmt) -> bool:
    return any(map(_waits_for_block, ir.walk((statement,))))


def _uniform(
    declared: ir.Expr | None, actual: ir.Expr, end: int, differs: Callable[[ir.Expr], bool]
) -> ir.Expr:
    """A loop's start (`end` 0) or stop (`end` 1), widened to be the same in all threads of a block."""
    if not differs(actual):
        return actual
    if declared is not None and not differs(declared):
        return declared
    if abs(bounds(actual)[end]) == inf:
        reason = "its length differs between threads and has no known limit, so some would wait forever"
        fix = "give its variable a range"
        raise ScheduleError("place a barrier in", f"a loop up to `{actual}`", reason, fix)
    return ir.const(bounds(actual)[end])


def _masked(active: ir.Expr, body: ir.Body) -> ir.Body:
    """Guard a body by `active`. Inactive threads still reach barriers, and give all-reduces the identity."""

    def unguarded(statement: ir.Stmt) -> ir.Body:
        if not isinstance(statement, ir.AllReduce):
            return (statement,)
        identity = tuple(map(ir.Store, statement.state, statement.reducer.identity))
        idle = ir.loops(statement.over, identity, ir.LoopKind.UNROLLED)
        return *ir.guarded(negated(active), idle), statement

    return guard_around(active, body, _waits_for_block, unguarded)
