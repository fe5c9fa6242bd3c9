"""The pass that versions an unrolled loop: a copy without bounds guards, and the original for the tail."""

from workbench import ir
from workbench.arith import bounds, simplify, slack
from workbench.targets import THREAD_AXES


def separate_tails(function: ir.Function) -> ir.Function:
    """Test an unrolled loop's guards once, for its last iteration.

    The CUDA compiler moves no load across a branch, so under guards each iteration waits for its own data.

    Before:                              After:
        for u in range(4):  # unrolled       if i + 768 < n:
            if i + 256*u < n:                    for u in range(4): B[i + 256*u] = A[i + 256*u]
                B[i + 256*u] = ...           else: the loop as it was
    """
    if not ir.find_all(function.body, ir.If):
        return function
    notes = []
    separated: set[ir.Stmt] = set()

    def separate(statement: ir.Stmt, context: ir.Context) -> ir.Stmt:
        if not isinstance(statement, ir.For) or not separated.isdisjoint(context.path):
            return statement
        if context.is_in_else or not (guards := _guards_at_worst(statement)):  # an `else` is a tail already
            return statement
        whole = ir.all_of(guards.values())
        notes.append(
            f"Where `{whole}`, the loop {statement.var.name!r} needs no guards, so its loads overlap."
        )
        separated.add(choice := ir.If(whole, _without((statement,), guards), (statement,)))
        return choice

    return function.with_body(ir.rewrite(function.body, before=separate), *notes)


def _guards_at_worst(loop: ir.For) -> dict[ir.Expr, ir.Expr]:
    """Map each guard around a global load in the loop to that guard at the iteration that fails first."""
    if loop.kind is not ir.LoopKind.UNROLLED or not ir.find_all((loop,), ir.If) or ir.waits_for((loop,)):
        return {}
    loops, lets = ir.find_all((loop,), ir.For), ir.find_all((loop,), ir.Let)
    if not all(
        inner.kind is ir.LoopKind.UNROLLED and inner.until is None and isinstance(inner.var.stop, ir.Const)
        for inner in loops
    ):
        return {}
    counters, named = {inner.var for inner in loops}, {let.var for let in lets}
    guards: dict[ir.Expr, ir.Expr] = {}
    for statement, context in ir.walk_with_context(loop.body):
        if isinstance(statement, ir.If) and not context.is_in_else and _loads_globally(statement.then):
            for part in ir.conjuncts(statement.condition):
                if named.isdisjoint(part.variables) and (worst := _at_worst(part, counters)) is not None:
                    guards[part] = worst
    return guards if any(loop.var in guard.variables for guard in guards) else {}


def _loads_globally(body: ir.Body) -> bool:
    return any(use.element.buffer.scope is ir.Scope.GLOBAL and not use.writes for use in ir.uses(body))


def _at_worst(guard: ir.Expr, counters: set[ir.Var]) -> ir.Expr | None:
    """The guard at the iteration that fails first. None if unknown, or if it is the same in all blocks."""
    form = slack(guard)
    same_in_all_blocks = all(var in counters or var.name in THREAD_AXES for var in guard.variables)
    if form is None or guard.buffers or same_in_all_blocks:
        return None
    moving = form.involving(counters).terms
    if not counters.issuperset(moving):
        return None
    worst = simplify(ir.substitute(guard, {v: ir.const(bounds(v)[moving.get(v, 0) < 0]) for v in counters}))
    return None if worst is ir.FALSE else worst


def _without(body: ir.Body, guards: dict[ir.Expr, ir.Expr]) -> ir.Body:
    """The body as it runs where these guards hold."""

    def unguard(statement: ir.Stmt, context: ir.Context) -> ir.Stmt | ir.Body:
        if not isinstance(statement, ir.If) or context.is_in_else:
            return statement
        rest = [part for part in ir.conjuncts(statement.condition) if part not in guards]
        return ir.If(ir.all_of(rest), statement.then, statement.otherwise) if rest else statement.then

    return ir.rewrite(body, after=unguard)
