"""Recognises contractions by the axes that their reads use, whatever work is done on those reads."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from weakref import WeakKeyDictionary

from workbench import ir
from workbench.auto.analysis import Computation, fastest_axis, volume
from workbench.ir import Element, Reduce, Var
from workbench.schedule.reductions import reductions_in

LEAST_REUSE = 8  # results that share a read; below this, tiles save too little to pay for themselves
_KNOWN: WeakKeyDictionary[Computation, Sides | None] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Sides:
    """A reduction's result axes, sorted so that no term's read depends on both a row and a column.

    So each read serves a whole row or a whole column of results, as in a matmul.
    """

    reductions: tuple[Reduce, ...]  # each needs an accumulator for every result
    reads: tuple[Element, ...]  # of the terms
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]  # the side along which results are stored, if either is
    batch: tuple[Var, ...]

    @staticmethod
    def of(comp: Computation) -> Sides | None:
        if comp not in _KNOWN:
            _KNOWN[comp] = _sides(comp) if comp.reducing and not comp.is_irregular else None
        return _KNOWN[comp]

    def is_operand(self, value: ir.Expr) -> bool:
        """Whether a value belongs to one side, and so serves many results."""
        return value.variables.isdisjoint(self.rows) or value.variables.isdisjoint(self.columns)

    @property
    def reuse(self) -> int:
        """The fewest results that share a read."""
        return min(volume(self.rows), volume(self.columns))


def _sides(comp: Computation) -> Sides | None:
    reductions = tuple(reductions_in(comp.body))
    terms = [term for reduction in reductions for term in reduction.term]
    reads = tuple(dict.fromkeys(read for term in terms for read in ir.loads(term)))
    axes = [axis for axis in comp.spatial if volume([axis]) > 1]
    if len(axes) < 2 or any(map(reductions_in, terms)):
        return None
    users = {axis: frozenset(read for read in reads if axis in read.variables) for axis in axes}
    streamed = {read for read in reads if not read.variables.isdisjoint(comp.reducing)}

    def side(seed: Var, other: set[Element] | frozenset[Element]) -> tuple[Var, ...]:
        """The axes that share a read with `seed`, and none with the other side."""
        return tuple(axis for axis in axes if users[axis] & users[seed] and users[axis].isdisjoint(other))

    options = []
    for a, b in combinations([axis for axis in axes if users[axis]], 2):
        if users[a].isdisjoint(users[b]) and (users[a] | users[b]) & streamed:
            rows = side(a, users[b])
            options.append((rows, side(b, {read for axis in rows for read in users[axis]})))
    if not options:
        return None
    rows, columns = max(options, key=lambda sides: sorted(map(volume, sides)))
    last = fastest_axis(comp.store)
    if last in rows or (
        last not in columns and comp.spatial.index(rows[-1]) > comp.spatial.index(columns[-1])
    ):
        rows, columns = columns, rows
    batch = tuple(axis for axis in comp.spatial if axis not in rows + columns)
    return Sides(reductions, reads, rows, columns, batch)


def only_moves(value: ir.Expr) -> bool:
    """Whether the expression only rearranges, converts or pads another tensor."""
    match value:
        case ir.Cast(inner) | ir.Roundable(inner):
            return only_moves(inner)
        case ir.Select(condition, then, otherwise):
            return not condition.buffers and only_moves(then) and only_moves(otherwise)
    return isinstance(value, Element) or not value.operands
