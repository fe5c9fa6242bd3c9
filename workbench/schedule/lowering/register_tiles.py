"""Which cells of a staged input one thread holds in its registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from workbench.arith import (
    Digits,
    common_terms,
    count_divisions,
    digits,
    is_bounded,
    known_factor,
    prove,
    simple_form,
    simplify,
    span,
)
from workbench.ir import Expr, Role, Var, variable

Cell = tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """A tensor with some neighbouring dimensions taken as one, which undoes the divisions of fused loops."""

    sizes: Cell
    groups: list[range]

    @staticmethod
    def fitting(sizes: Cell, cells: Sequence[Cell]) -> View:
        view = View(sizes, [range(dimension, dimension + 1) for dimension in range(len(sizes))])
        for place in reversed(range(len(sizes) - 1) if any(i.nesting for c in cells for i in c) else ()):
            groups = view.groups
            joined = View(
                sizes, [*groups[:place], range(place, groups[place + 1].stop), *groups[place + 2 :]]
            )
            # An index past the end of its row would land in the next row, where a tile must hold zero.
            stays = all(prove((c[place + 1] >= 0) & (c[place + 1] < sizes[place + 1])) for c in cells)
            if stays and joined.divisions(cells) < view.divisions(cells):
                view = joined
        return view

    @property
    def shape(self) -> Cell:
        return tuple(simplify(reduce(Expr.__mul__, self.sizes[g.start : g.stop])) for g in self.groups)

    def divisions(self, cells: Sequence[Cell]) -> int:
        return sum(count_divisions(simplify(index)) for cell in cells for index in self.joined(cell))

    def joined(self, cell: Cell) -> Cell:
        return tuple(
            reduce(lambda index, d: index * self.sizes[d] + cell[d], group[1:], cell[group[0]])
            for group in self.groups
        )

    def parted(self, cell: Cell) -> Cell:
        indices: list[Expr] = []
        for group, rest in zip(reversed(self.groups), reversed(cell)):
            for dimension in reversed(group[1:]):
                indices.append(rest % self.sizes[dimension])
                rest = rest // self.sizes[dimension]
            indices.append(rest)
        return tuple(reversed(indices))


def own_cells(indices: Sequence[Expr], held: set[Var], name: Var, width: int) -> tuple[Expr, list[Var]]:
    """Along one dimension, an index that meets all of one thread's cells, and the counters that it runs over.

    A run of neighbouring cells grows to whole, aligned loads of `width` elements.
    """
    forms = [simple_form(index) for index in indices]
    moving = {var for index in indices for var in index.variables if var.role is Role.LOOP} - held
    base = common_terms(forms).only(lambda atom: not atom.buffers and atom.variables.isdisjoint(moving))
    rests = [form - base for form in forms]
    if all(is_bounded(rest) and not rest.involving(held).terms for rest in rests):
        found = digits(rests)
        start, places = base + found.offset, _runs(found)
    else:
        interval = span(indices, moving)
        assert interval is not None
        start, places = simple_form(interval[0]), [(1, interval[1])]

    steps = [known_factor((start - start.constant).expr()), *(stride for stride, _ in places[:-1])]
    if width > 1 and places and places[-1][0] == 1 and all(step % width == 0 for step in steps):
        before = start.constant % width
        loads = -(-(before + places[-1][1]) // width)
        start, places = start - before, [*places[:-1], *[(width, loads)] * (loads > 1), (1, width)]

    index, counters = start.expr(), []
    for place, (stride, count) in enumerate(places):
        counters.append(variable(f"{name.name}{place if len(places) > 1 else ''}", 0, count, name.owner))
        index = index + stride * counters[-1]
    return simplify(index), counters


def _runs(found: Digits) -> list[tuple[int, int]]:
    """Strides with their counts. Neighbours that leave no gap between them become one."""
    places: list[tuple[int, int]] = []
    for stride, count in zip(found.strides, found.counts):
        repeats = places.pop()[1] if places and places[-1][0] == stride * count else 1
        places.append((stride, repeats * count))
    return places
