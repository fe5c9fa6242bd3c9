"""Reducing a thread's unrolled terms in cheap sweeps, so that one costly merge serves them all.

for k in range(16):                             for k in range(16): x[k] = ...; peak = max(peak, x[k])
    (M, S) = merge((M, S), (x(k), 1))    ->     for k in range(16): total += exp(x[k] - peak)
                                                (M, S) = merge((M, S), (peak, total))
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from workbench import ir
from workbench.schedule.reductions import Fold

LEAST_TERMS, MOST_CELLS = 4, 128  # fewer terms gain nothing, and more cells would not stay in registers


class Sweeps(NamedTuple):
    """The statements of one fold."""

    before: ir.Body
    each_term: list[ir.Body]  # for each sweep
    after: ir.Body


def plan_sweeps(
    fold: Fold,
    state: Sequence[ir.Element],
    results: Sequence[ir.Var],
    terms: Sequence[ir.Var],
    new_name: Callable[[str], str],
) -> Sweeps:
    """The statements that merge a tile of terms into `state`. `results` and `terms` are the tile's loops."""
    reducer = fold.reducer
    assert isinstance(reducer, ir.SweepingReducer)

    def local(name: str, like: ir.Expr, loops: Sequence[ir.Var]) -> ir.Element:
        shape = tuple(var.stop for var in loops if var.stop is not None)
        return ir.Buffer(new_name(name), like.dtype, shape, ir.Scope.LOCAL)[tuple(loops)]

    tile = tuple(local(f"tile_{part.name}", part, results) for part in reducer.old)
    held = {value: local("term", value, [*results, *terms]) for value in fold.values if _is_costly(value)}
    values = tuple(held.get(value, value) for value in fold.values)
    each_term: list[ir.Body] = []
    for number in range(len(reducer.sweeps)):
        changes = zip(tile, reducer.sweep(number, tile, values))
        each_term.append(tuple(ir.Store(cell, new) for cell, new in changes if new is not cell))
    each_term[0] = (*(ir.Store(cell, value) for value, cell in held.items()), *each_term[0])
    start = ir.loops(results, tuple(map(ir.Store, tile, reducer.identity)), ir.LoopKind.UNROLLED)
    merge = ir.loops(results, ir.assign(state, reducer.combine(tuple(state), tile)), ir.LoopKind.UNROLLED)
    return Sweeps((*(ir.Allocate(cell.buffer) for cell in (*tile, *held.values())), *start), each_term, merge)


def guarded_loops(tile: Sequence[ir.Var], conditions: Sequence[ir.Expr], body: ir.Body) -> ir.Body:
    """Unrolled loops around a body, with each condition tested as far out as it can be."""
    for var in reversed(tile):
        here = ir.all_of(condition for condition in conditions if var in condition.variables)
        conditions = [condition for condition in conditions if var not in condition.variables]
        body = ir.loops([var], ir.guarded(here, body), ir.LoopKind.UNROLLED)
    return body


def _is_costly(value: ir.Expr) -> bool:
    """Whether a part of a term is worth holding between sweeps."""
    return bool(value.buffers) and not isinstance(value, ir.Element)
