"""vectorize: a vectorised loop's contiguous accesses become wide ones."""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from workbench.arith import Linear, facts_of, simplify, slack
from workbench.errors import ScheduleError
from workbench.ir import (
    FALSE,
    TRUE,
    ZERO,
    AllReduce,
    Barrier,
    Body,
    Const,
    Expr,
    For,
    Function,
    If,
    Let,
    LoadMatrix,
    LoopKind,
    MatrixMultiply,
    Select,
    Shuffle,
    Stmt,
    Var,
    WaitCopies,
    all_of,
    conjuncts,
    const,
    expressions,
    map_expressions,
    map_parts,
    postorder,
    substitute,
    transform,
    walk,
)
from workbench.passes.normalize_indices import simplify_body
from workbench.passes.wide_accesses import Widener

MAX_LANES = 256


def vectorize(function: Function) -> Function:
    """Load before the loop and store after it, 16 bytes at a time. The arithmetic stays lane by lane.

    Before:                                  After:
        for v in range(4):  # vectorized         if 4*t + 3 < n:
            if 4*t + v < n:                          copy(a_lanes[0], a[4*t], lanes=4)
                c[4*t + v] = 2*a[4*t + v]            for v in range(4): c_lanes[v] = 2*a_lanes[v]
                                                     copy(c[4*t], c_lanes[0], lanes=4)
                                                 else: the loop as it was
    """
    widener = Widener(function)

    def visit(body: Body, facts: list[Linear]) -> Body:
        rebuilt: list[Stmt] = []
        for each in body:
            if isinstance(each, If):
                known = facts + ([] if each.condition.buffers else facts_of(each.condition))
                rebuilt.append(If(each.condition, visit(each.then, known), visit(each.otherwise, facts)))
                continue
            each = map_parts(each, None, lambda inner: visit(inner, facts))
            is_marked = isinstance(each, For) and each.kind is LoopKind.VECTORIZED
            rebuilt += _vectorized(each, facts, widener) if is_marked and isinstance(each, For) else (each,)
        return tuple(rebuilt)

    return function.with_body(visit(function.body, []), *widener.notes)


def _vectorized(loop: For, facts: list[Linear], widener: Widener) -> Body:
    length = simplify(loop.stop - loop.start)
    if not isinstance(length, Const) or length.value > MAX_LANES:
        reason = f"it has {length} iterations, and a vector has a fixed number of lanes, up to {MAX_LANES}"
        raise ScheduleError(
            "vectorize", repr(loop.var.name), reason, "split it by 4, say, and vectorize the inner loop"
        )
    scalar = replace(loop, kind=LoopKind.UNROLLED)
    if length.value < 2 or any(map(is_collective, walk(loop.body))):
        why = "it runs once" if length.value < 2 else "threads work together inside it"
        widener.notes.append(f"The loop {loop.var.name!r} stays scalar, as {why}.")
        return (scalar,)

    lane, body = replace(loop.var, start=ZERO, stop=length), loop.body
    if lane is not loop.var or loop.start is not ZERO:
        body = simplify_body(substitute(body, {loop.var: loop.start + lane}), [], [])
    settled, whole = _settle_conditions(body, lane, length.value)
    if settled:
        body = map_expressions(
            body, lambda root: transform(root, lambda n: settled.get(n, n), lambda n: n not in settled)
        )
        body = simplify_body(body, [], [])

    wide, assumed = widener.widened(body, lane, facts + facts_of(all_of(whole)))
    if wide is None:
        return (scalar,)
    if whole:
        widener.notes.append(
            f"Where `{all_of(whole)}` fails, the last lanes of {lane.name!r} run one by one."
        )
    condition = all_of([*assumed, *whole])
    return wide if condition is TRUE else (If(condition, wide, (scalar,)),)


def is_collective(statement: Stmt) -> bool:
    nodes = (node for root in expressions(statement) for node in postorder(root))
    together = isinstance(statement, Barrier | AllReduce | WaitCopies | LoadMatrix | MatrixMultiply)
    return together or any(isinstance(node, Shuffle) for node in nodes)


def _settle_conditions(body: Body, lane: Var, lanes: int) -> tuple[dict[Expr, Expr], list[Expr]]:
    """What to put for conditions on the lane, and what must hold for all lanes to pass the guards."""
    declared = {each.var for each in walk(body) if isinstance(each, For | Let)}
    guards = [part for each in walk(body) if isinstance(each, If) for part in conjuncts(each.condition)]
    nodes = (
        node for each in walk(body) for root in expressions(each) if root.nesting for node in postorder(root)
    )
    choices = [part for node in nodes if isinstance(node, Select) for part in conjuncts(node.condition)]

    settled: dict[Expr, Expr] = {}
    whole = []
    for condition in dict.fromkeys(guards + choices):
        form = slack(condition)
        if form is None or condition.buffers or list(form.involving([lane]).terms) != [lane]:
            continue
        reach = form.terms[lane] * (lanes - 1)
        hardest = simplify(substitute(condition, {lane: const(lanes - 1 if reach < 0 else 0)}))
        step = gcd(*(k for atom, k in form.terms.items() if atom is not lane))
        if (
            step and form.constant // step == (form.constant + reach) // step
        ):  # 4*t + v < 1000: all lanes agree
            settled[condition] = simplify(substitute(condition, {lane: ZERO}))
        elif condition in guards and declared.isdisjoint(condition.variables) and hardest is not FALSE:
            settled[condition] = TRUE
            whole.append(hardest)
    return settled, whole
