"""Skipping masked terms. In `sum(where(test, term, 0))`, a test of indices serves a row of a tile.

A test that leaves a loop one iteration removes the loop. So a transposed convolution skips its zeros:

    for phase in range(2):
        if (phase - r) % 2 == 0:        ->      acc[r % 2] += ...
            acc[phase] += ...
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from workbench import ir
from workbench.arith import Linear, least, linear, negated, prove, simplify, slack
from workbench.frontend.range_checks.reads import needs_data
from workbench.schedule.reductions import Fold


@dataclass(frozen=True, slots=True)
class Mask:
    """A term's tests, taken out of it."""

    values: tuple[ir.Expr, ...] = ()  # what is left of the term, if anything was taken out
    conditions: Sequence[ir.Expr] = ()  # that go around the update, in terms of the loops
    solved: Mapping[ir.Var, ir.Expr] = field(default_factory=dict)  # the one iteration of each removed loop


def mask_of(
    fold: Fold, indices: Mapping[ir.Var, ir.Expr], loops: Sequence[ir.For], tile: Sequence[ir.For]
) -> Mask:
    """The mask of a fold that runs in `loops`. `tile` has those over a thread's results that may go."""
    match fold.values:
        case (ir.Select(test, ir.Apply() as term, other),) if (other,) == fold.reducer.identity:
            if not tile or tile[-1] is not loops[-1] or needs_data(test):
                return Mask()
        case _:
            return Mask()
    solved: dict[ir.Var, ir.Expr] = {}
    tests = {}
    for part in ir.conjuncts(test):
        condition = simplify(ir.substitute(part, indices))
        used = {var for value in solved.values() for var in value.variables}
        solution = _solution(condition, [loop for loop in tile if loop.var not in used])
        if solution and condition.variables.isdisjoint(solved):
            solved |= solution
        else:
            tests[part] = condition
    innermost = {loop.var for loop in [loop for loop in loops if loop.var not in solved][-1:]}
    kept = [part for part, condition in tests.items() if not innermost.isdisjoint(condition.variables)]
    value = ir.Select(ir.all_of(kept), term, other) if kept else term
    return Mask((value,), [condition for part, condition in tests.items() if part not in kept], solved)


def _solution(condition: ir.Expr, loops: Sequence[ir.For]) -> dict[ir.Var, ir.Expr]:
    """The one iteration of a loop over `n` phases that passes a test such as `(phase + r) % n == 0`."""
    match condition:
        case ir.Apply("eq", (ir.Apply("mod", (value, ir.Const() as count)), ir.Const(0))):
            for loop in loops:
                if loop.stop is count and linear(value).involving([loop.var]).terms == {loop.var: 1}:
                    rest = linear(loop.var - value)  # with no negative step, so that C's % will do
                    steps = {
                        atom: step % count.value for atom, step in rest.terms.items() if step % count.value
                    }
                    return {loop.var: simplify(Linear(steps, rest.constant % count.value).expr() % count)}
    return {}


def without_index_masks(value: ir.Expr, tile: Collection[ir.Var]) -> tuple[ir.Expr, ir.Expr]:
    """A test that comparisons of indices mask nothing in a whole tile, and the value where that is so."""
    needed: list[ir.Expr] = []

    def holds_throughout(test: ir.Expr) -> bool:
        form = None if test.buffers else slack(test)
        worst = None if form is None else least(form.expr(), lambda atom: not atom.variables.isdisjoint(tile))
        if worst is None or prove(worst < 0):
            return False
        needed.append(simplify(worst >= 0))
        return True

    def rule(node: ir.Expr) -> ir.Expr:
        match node:
            case ir.Select(test, kept, ir.Const() as mask) if not _is_negative_constant(kept):
                pass
            case ir.Select(opposite, ir.Const() as mask, kept):
                test = negated(opposite)
            case _:
                return node
        parts = ir.conjuncts(test)
        rest = [part for part in parts if not holds_throughout(part)]
        if len(rest) == len(parts):
            return node
        return ir.Select(ir.all_of(rest), kept, mask) if rest else kept

    # A test inside an inlined loop may use that loop's index, which has no value around the tile.
    closed = (ir.Element, ir.Reduce, ir.Iterate, ir.Ranked)
    plain = ir.transform(value, rule, lambda node: not isinstance(node, closed))
    return ir.all_of(needed), plain


def _is_negative_constant(value: ir.Expr) -> bool:
    """Of two constants, as in `where(hidden, -inf, 0)`, such a one is the mask."""
    return isinstance(value, ir.Const) and value.value < 0
