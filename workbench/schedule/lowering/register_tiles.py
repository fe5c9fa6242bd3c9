"""Which cells of a staged input one thread holds in its registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from workbench import arith
from workbench.ir import Const, Expr, Role, Var, variable
from workbench.schedule.indexing import ravel, unravel
from workbench.schedule.lowering.bounds_inference import Cell

_SHORT_ROW = 12  # elements, as in a 3 x 3 filter


def row_dimensions(sizes: Cell, width: int) -> int:
    """How many of a tensor's last dimensions to join, since short rows do not hold whole loads of `width`."""
    count, length = 1, 1
    for size in reversed(sizes[1:]):
        if not isinstance(size, Const) or (length := length * size.value) > _SHORT_ROW or length % width == 0:
            break
        count += 1
    return count


@dataclass(frozen=True, slots=True, eq=False)
class MergedView:
    """A tensor with some adjacent dimensions flattened, which removes the // and % that fused loops add."""

    sizes: Cell
    groups: list[range]

    @staticmethod
    def fitting(sizes: Cell, cells: Sequence[Cell], width: int = 1) -> MergedView:
        """The view in which the indices of these cells need the fewest divisions.

        Its rows also suit loads of `width` elements, as `row_dimensions` says.
        """
        view = MergedView(sizes, [range(dimension, dimension + 1) for dimension in range(len(sizes))])
        has_divisions = any(index.nesting for cell in cells for index in cell)
        for place in reversed(range(len(sizes) - 1)):
            groups = view.groups
            is_short = len(groups) == place + 2 and place >= len(sizes) - row_dimensions(sizes, width)
            if not (has_divisions or is_short):
                break
            merged = [*groups[:place], range(place, groups[place + 1].stop), *groups[place + 2 :]]
            # An index past the end of its row would land in the next row, where a tile must hold zero.
            stays = all(arith.prove((c[place + 1] >= 0) & (c[place + 1] < sizes[place + 1])) for c in cells)
            if stays and (is_short or MergedView(sizes, merged).divisions(cells) < view.divisions(cells)):
                view = MergedView(sizes, merged)
        return view

    @property
    def shape(self) -> Cell:
        return tuple(arith.simplify(reduce(Expr.__mul__, self.sizes[g.start : g.stop])) for g in self.groups)

    def divisions(self, cells: Sequence[Cell]) -> int:
        indices = (arith.simplify(index) for cell in cells for index in self.merge(cell))
        return sum(map(arith.count_divisions, indices))

    def merge(self, cell: Cell) -> Cell:
        """The view's indices for a cell of the tensor."""
        return tuple(ravel(cell[g.start : g.stop], self.sizes[g.start : g.stop]) for g in self.groups)

    def split(self, cell: Cell) -> Cell:
        """The tensor's indices for a cell of the view."""
        parts = (unravel(index, self.sizes[g.start : g.stop]) for index, g in zip(cell, self.groups))
        return tuple(index for part in parts for index in part)


def cells_of_thread(indices: Cell, held: set[Var], name: Var, width: int) -> tuple[Expr, list[Var]]:
    """The cells that one thread reads along one dimension, as an index and the loop counters in it.

    The `held` variables are constant for the thread. Reads at 8*t + 64*i + j, with t held, give that same
    pattern with new counters for i and j, and so skip the cells between. Irregular reads give their whole
    span. A run of neighbouring cells grows to whole, aligned loads of `width` elements.
    """
    forms = [arith.simple_form(index) for index in indices]
    moving = {var for index in indices for var in index.variables if var.role is Role.LOOP} - held
    base = arith.common_terms(forms).only(lambda atom: not atom.buffers and atom.variables.isdisjoint(moving))
    rests = [form - base for form in forms]
    if all(arith.is_bounded(rest) and not rest.involving(held).terms for rest in rests):
        digits = arith.digits(rests)
        start, places = base + digits.offset, _runs(digits)
    else:
        interval = arith.span(indices, moving)
        assert interval is not None
        start, places = arith.simple_form(interval[0]), [(1, interval[1])]

    steps = [arith.known_factor((start - start.constant).expr()), *(stride for stride, _ in places[:-1])]
    if width > 1 and places and places[-1][0] == 1 and all(step % width == 0 for step in steps):
        before = start.constant % width
        loads = -(-(before + places[-1][1]) // width)
        start, places = start - before, [*places[:-1], *[(width, loads)] * (loads > 1), (1, width)]

    index, counters = start.expr(), []
    for place, (stride, count) in enumerate(places):
        counters.append(variable(f"{name.name}{place if len(places) > 1 else ''}", 0, count, name.owner))
        index = index + stride * counters[-1]
    return arith.simplify(index), counters


def _runs(digits: arith.Digits) -> list[tuple[int, int]]:
    """The digits as (stride, count) pairs. Neighbours that leave no gap between them become one."""
    places: list[tuple[int, int]] = []
    for stride, count in zip(digits.strides, digits.counts):
        repeats = places.pop()[1] if places and places[-1][0] == stride * count else 1
        places.append((stride, repeats * count))
    return places
