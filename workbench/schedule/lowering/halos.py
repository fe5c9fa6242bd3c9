"""Halos: the cells beyond a producer's edges in a thread's tile, copied from those that it computed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workbench import ir
from workbench.arith import Linear, negated, prove, slack
from workbench.schedule.lowering.bounds_inference import Cell, OuterLoops, Region, infer_region
from workbench.schedule.lowering.edges import Edges, Extension, continued
from workbench.schedule.lowering.leaves import LeafTable, Redirection

_WIDEST_MIRROR = 8  # cells beyond an edge


def halo_width(
    edges: Edges, read: Sequence[Cell], held: Sequence[Cell], facts: Sequence[Linear] = ()
) -> int | None:
    """How far past a mirrored edge the cells that are `read` may lie.

    None unless the box around the `held` cells surely has the cells that they are copies of.
    """
    widest = 0
    for dimension, extension in edges.extensions.items():
        size, depth = edges.tensor.shape[dimension], 0
        if extension is not Extension.CLAMP:
            indices = [cell[dimension] for cell in read]
            tests = (
                ir.all_of((i >= -n) & (i < size + n) & (size > n) for i in indices)
                for n in range(_WIDEST_MIRROR + 1)
            )
            width = next((n for n, test in enumerate(tests) if prove(test, facts)), None)
            if width is None or extension is Extension.WRAP:
                return None
            widest, depth = max(widest, width), width - (extension is Extension.SYMMETRIC)
        ends = [cell[dimension] for cell in held]
        if not (
            any(prove(i >= depth, facts) for i in ends) and any(prove(i < size - depth, facts) for i in ends)
        ):
            return None
    return widest


@dataclass(frozen=True, slots=True, eq=False)
class Halo:
    """A thread's `region` of a producer, which its `reads` see without their padding, clamps or mirrors."""

    edges: Edges
    reads: list[ir.Use]
    region: Region
    width: int  # see `halo_width`

    @staticmethod
    def of(leaves: LeafTable, reads: list[ir.Use], body: ir.Body, outer: OuterLoops) -> Halo | None:
        """The halo that a body reads, or None if it needs none, or the thread lacks the cells for it."""
        if any(loop not in outer for read in reads for loop in read.bound_loops.values()):
            return None
        if not (found := continued(leaves, reads, body, outer)):
            return None
        edges, reads = found
        if not edges.extensions and all(edges.applied_to(v) is v for v in leaves.values(edges.tensor, body)):
            return None
        region, widest = infer_region(reads, outer), 0
        corners = [region.origin, tuple(start + (n - 1) for start, n in zip(*region))]
        for read in reads:
            # The guards of the loops. A thread that they leave without work may lie wholly outside.
            guards = (s.condition for s in read.path if isinstance(s, ir.If) and not s.otherwise)
            facts = [form for guard in guards for form in map(slack, ir.conjuncts(guard)) if form is not None]
            if (width := halo_width(edges, [read.element.indices], corners, facts)) is None:
                return None
            widest = max(widest, width)
        return Halo(edges, reads, region, widest)

    def fill(self, in_tile: Redirection) -> ir.Body:
        """Statements that set the halo's cells. Only threads at an edge run them."""
        tensor, body = self.edges.tensor, list[ir.Stmt]()
        # Padding comes last, so that it wins at a corner.
        for dimension in (*self.edges.extensions, *self.edges.padded):
            start, size = self.region.origin[dimension], tensor.shape[dimension]
            end = start + (self.region.extents[dimension] - 1)
            for is_inside, first, outwards in ((start >= 0, end, -1), (end < size, start, 1)):
                if not prove(is_inside):
                    body += ir.guarded(
                        negated(is_inside), tuple(self._side(in_tile, dimension, first, outwards))
                    )
        return tuple(body)

    def _side(self, in_tile: Redirection, dimension: int, first: ir.Expr, outwards: int) -> Iterator[ir.Stmt]:
        """The loops for one edge. They walk outwards from `first`, so a clamp passes from cell to cell."""
        tensor, extension = self.edges.tensor, self.edges.extensions.get(dimension)
        # For cells this far past the edge (None for any), how far inwards the cell to copy lies.
        shifts: dict[int | None, int] = {None: int(extension is Extension.CLAMP)}
        if extension in (Extension.REFLECT, Extension.SYMMETRIC):
            shifts = {n: 2 * n - (extension is Extension.SYMMETRIC) for n in range(1, self.width + 1)}
        for distance, shift in shifts.items():
            counts = [n - shift * (place == dimension) for place, n in enumerate(self.region.extents)]
            if counts[dimension] > 0:
                steps = [
                    ir.variable(f"d{n}", 0, count, f"{tensor.name} halo") for n, count in enumerate(counts)
                ]
                source = [start + step for start, step in zip(self.region.origin, steps)]
                source[dimension] = first + outwards * steps[dimension]
                index = source[dimension] + outwards * shift
                past = -index if outwards < 0 else index + 1 - tensor.shape[dimension]
                target = in_tile(tensor[(*source[:dimension], index, *source[dimension + 1 :])])
                store = ir.Store(target, in_tile(tensor[tuple(source)]) if shift else self.edges.padding)
                test = past > 0 if distance is None else past.equals(distance)
                yield from ir.loops(steps, (ir.when(test, store),), ir.LoopKind.UNROLLED)
