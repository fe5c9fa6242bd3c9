"""separate_tails: threads that are far from any edge run an unrolled loop without its guards."""

from __future__ import annotations

from workbench.arith import bounds, simplify, slack
from workbench.ir import (
    FALSE,
    Body,
    Const,
    Expr,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Scope,
    Stmt,
    Var,
    all_of,
    conjuncts,
    const,
    map_parts,
    read,
    substitute,
    walk,
)
from workbench.passes.vectorize import is_collective
from workbench.targets import THREAD_AXES


def separate_tails(function: Function) -> Function:
    """Test an unrolled loop's guards once, for its last iteration.

    The CUDA compiler moves no load across a branch, so under guards each iteration waits for its own data.

    Before:                              After:
        for u in range(4):  # unrolled       if i + 768 < n:
            if i + 256*u < n:                    for u in range(4): B[i + 256*u] = A[i + 256*u]
                B[i + 256*u] = ...           else: the loop as it was
    """
    notes = []

    def visit(body: Body) -> Body:
        rebuilt: list[Stmt] = []
        for each in body:
            if isinstance(each, For) and (needed := _guards_at_worst(each)):
                whole = all_of(needed.values())
                notes.append(
                    f"Where `{whole}`, the loop {each.var.name!r} needs no guards, so its loads overlap."
                )
                rebuilt.append(If(whole, _without((each,), needed), (each,)))
            elif isinstance(each, If):  # its other branch is a tail already
                rebuilt.append(If(each.condition, visit(each.then), each.otherwise))
            else:
                rebuilt.append(map_parts(each, None, visit))
        return tuple(rebuilt)

    return function.with_body(visit(function.body), *notes)


def _guards_at_worst(loop: For) -> dict[Expr, Expr]:
    """Guards on the loop that stand around loads, each with its form for the iteration that fails first."""
    if loop.kind is not LoopKind.UNROLLED:
        return {}
    inside = list(walk((loop,)))
    loops = [each for each in inside if isinstance(each, For)]
    if not any(isinstance(each, If) for each in inside) or any(map(is_collective, inside)):
        return {}
    if not all(each.kind is LoopKind.UNROLLED and isinstance(each.var.stop, Const) for each in loops):
        return {}
    counters, named = {each.var for each in loops}, {each.var for each in inside if isinstance(each, Let)}
    found: dict[Expr, Expr] = {}

    def collect(body: Body) -> None:
        for each in body:
            if isinstance(each, If) and _loads(each.then):
                worst = {part: _at_worst(part, counters) for part in conjuncts(each.condition)}
                found.update(
                    {k: v for k, v in worst.items() if v is not None and named.isdisjoint(k.variables)}
                )
            collect(each.then if isinstance(each, If) else each.body if isinstance(each, For) else ())

    collect(loop.body)
    return found if any(loop.var in guard.variables for guard in found) else {}


def _loads(body: Body) -> bool:
    return any(element.buffer.scope is Scope.GLOBAL for each in walk(body) for element in read(each))


def _at_worst(guard: Expr, counters: set[Var]) -> Expr | None:
    """None for a guard that has no worst iteration, or that the same threads fail in every block."""
    form = slack(guard)
    if (
        form is None
        or guard.buffers
        or all(var in counters or var.name in THREAD_AXES for var in guard.variables)
    ):
        return None
    moving = form.involving(counters).terms
    if not counters.issuperset(moving):
        return None
    worst = simplify(substitute(guard, {v: const(bounds(v)[moving.get(v, 0) < 0]) for v in counters}))
    return None if worst is FALSE else worst


def _without(body: Body, guards: dict[Expr, Expr]) -> Body:
    rebuilt: list[Stmt] = []
    for each in body:
        if isinstance(each, If):
            rest, then = (
                [part for part in conjuncts(each.condition) if part not in guards],
                _without(each.then, guards),
            )
            rebuilt += (If(all_of(rest), then, each.otherwise),) if rest else then
        else:
            rebuilt.append(map_parts(each, None, lambda inner: _without(inner, guards)))
    return tuple(rebuilt)
