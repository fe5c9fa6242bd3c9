"""What a tile holds beyond its tensor's edges, so that a stencil reads its neighbours with no test or clamp.

A register has no address. `X[max(j - 1, 0)]` cannot pick one, but `tile[j - 1]` can, if the tile's cell -1
holds a copy of `X[0]`. Likewise `where(j > 0, X[j - 1], -inf)` is `tile[j - 1]` if that cell holds -inf.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from workbench import ir
from workbench.arith import facts_of, linear, negated, prove
from workbench.errors import ScheduleError
from workbench.schedule.lowering.bounds_inference import (
    Cell,
    OuterLoops,
    Region,
    cooperative_axes,
    infer_region,
    without,
)
from workbench.schedule.lowering.leaves import LeafTable, Redirection, is_gathered

_FARTHEST_WRAP = 16  # cells beyond an edge
_MOST_CELLS = 512  # of a tile that can stay in registers


class Extension(Enum):
    """How a read turns an index that is out of range into one that is in range."""

    CLAMP = auto()  # the nearest edge
    WRAP = auto()  # from the other end

    def applied(self, index: ir.Expr, size: ir.Expr) -> ir.Expr:
        if self is Extension.WRAP:
            return index % size
        return ir.apply("min", ir.apply("max", index, 0), size - 1)


def _peeled(index: ir.Expr, size: ir.Expr) -> tuple[ir.Expr, Extension | None]:
    """The index before its clamp or wrap. One side of a clamp is enough, as a read is always in range."""
    match index:
        case ir.Apply("min" | "max" as op, args):
            edge = linear(size) - 1 if op == "min" else linear(ir.ZERO)
            for inner, bound in (args, args[::-1]):
                if linear(bound) == edge:
                    plain, extension = _peeled(inner, size)
                    return (plain if extension is Extension.CLAMP else inner), Extension.CLAMP
        case ir.Apply("mod", (inner, divisor)) if divisor is size:
            # The remainders of a reshape run through the range many times, and are no boundary condition.
            for near in (inner, inner - size):  # (i + n - 1) % n is (i - 1) % n
                if prove((near >= -_FARTHEST_WRAP) & (near < size + _FARTHEST_WRAP)):
                    return linear(near).expr(), Extension.WRAP
    return index, None


def _padding(node: ir.Expr, tensor: ir.Buffer) -> tuple[ir.Expr, ir.Element, ir.Expr] | None:
    """The test, the read and the constant of `where(test, tensor[...], constant)`, in the tensor's type."""
    match node:
        case ir.Select(
            test, (ir.Element() as read) | ir.Cast(ir.Element() as read), ir.Const(value) as other
        ):
            if read.buffer is tensor and not is_gathered(read):
                if other.dtype is tensor.dtype:
                    return test, read, other
                if other is ir.const(0, other.dtype):
                    return test, read, ir.const(0, tensor.dtype)
                if tensor.dtype.is_float and math.isinf(value):
                    return test, read, ir.const(value, tensor.dtype)
    return None


def within(element: ir.Element, dimensions: Iterable[int] | None = None) -> ir.Expr:
    """The condition that an element's indices are in range: all of them, or those of some dimensions."""
    pairs = list(zip(element.indices, element.buffer.shape))
    chosen = pairs if dimensions is None else [pairs[dimension] for dimension in dimensions]
    return ir.all_of(edge for index, size in chosen for edge in (index >= 0, index < size))


def _undivided(element: ir.Element) -> ir.Element:
    """The element with each index `u // d` as `u`, in a tensor that is `d` times as long."""
    indices, shape = list(element.indices), list(element.buffer.shape)
    for dimension, index in enumerate(indices):
        match index:
            case ir.Apply("floordiv", (whole, ir.Const(divisor))) if divisor > 0:
                indices[dimension], shape[dimension] = whole, shape[dimension] * divisor
    return ir.Element(replace(element.buffer, shape=tuple(shape)), tuple(indices))


def _copy_or_zero(target: ir.Element, source: ir.Element, inside: ir.Expr) -> ir.Body:
    """A copy that gives zero beyond the tensor's edges, so that the tile's readers can go without guards."""
    copy, zero = ir.Store(target, source), ir.Store(target, ir.const(0, target.dtype))
    return (copy if inside is ir.TRUE else ir.when(inside, copy, otherwise=zero),)


@dataclass(frozen=True, slots=True, eq=False)
class Edges:
    """A tensor continued past its edges: by `extensions` along some dimensions, and else by `padding`."""

    tensor: ir.Buffer
    padding: ir.Expr
    extensions: Mapping[int, Extension] = field(default_factory=dict)

    @staticmethod
    def zeros(tensor: ir.Buffer) -> Edges:
        return Edges(tensor, ir.const(0, tensor.dtype))

    @staticmethod
    def of(tensor: ir.Buffer, values: Sequence[ir.Expr]) -> Edges:
        """The continuation that these values' reads ask for. The first wins where they differ."""
        nodes = [node for value in values for node in ir.postorder(value, lambda n: tensor in n.buffers)]
        reads = [node for node in nodes if isinstance(node, ir.Element) and node.buffer is tensor]
        if any(map(is_gathered, reads)):
            return Edges.zeros(tensor)
        extensions: dict[int, Extension] = {}
        for read in reads:
            for dimension, (index, size) in enumerate(zip(read.indices, tensor.shape)):
                if extension := _peeled(index, size)[1]:
                    extensions.setdefault(dimension, extension)
        paddings = (parts[2] for node in nodes if (parts := _padding(node, tensor)))
        return Edges(tensor, next(paddings, ir.const(0, tensor.dtype)), extensions)

    @property
    def padded(self) -> list[int]:
        return [dimension for dimension in range(len(self.tensor.shape)) if dimension not in self.extensions]

    def plain(self, node: ir.Expr) -> ir.Expr:
        """A rewrite rule that drops the clamps, wraps and padding that the continuation makes needless."""
        if isinstance(node, ir.Element) and node.buffer is self.tensor and self.extensions:
            indices = list(node.indices)
            for dimension, wanted in self.extensions.items():
                inner, extension = _peeled(indices[dimension], self.tensor.shape[dimension])
                indices[dimension] = inner if extension is wanted else indices[dimension]
            return ir.Element(self.tensor, tuple(indices))
        if isinstance(node, ir.Select) and (parts := _padding(node, self.tensor)):
            test, read, padding = parts
            if padding is self.padding:
                inside = facts_of(within(_undivided(read), self.padded) & within(read, self.padded))
                needed = ir.all_of(part for part in ir.conjuncts(test) if not prove(part, inside))
                return node.then if needed is ir.TRUE else ir.Select(needed, node.then, node.otherwise)
        return node

    def applied_to(self, value: ir.Expr) -> ir.Expr:
        return ir.transform(value, self.plain, lambda node: self.tensor in node.buffers)

    def outside(self, cell: Cell) -> ir.Expr:
        """The value at a cell that may lie beyond the edges."""
        if not self.extensions:
            return self.padding
        indices, sizes = list(cell), self.tensor.shape
        for dimension, extension in self.extensions.items():
            indices[dimension] = extension.applied(cell[dimension], sizes[dimension])
        has_cells = [sizes[dimension] > 0 for dimension in self.extensions if sizes[dimension].variables]
        inside = ir.all_of([within(self.tensor[cell], self.padded), *has_cells])
        read = self.tensor[tuple(indices)]
        return read if prove(inside) else ir.Select(inside, read, self.padding)

    def can_complete(self, region: Region, reads: Sequence[ir.Use]) -> bool:
        """Whether `completed` works: whenever a cell is read, the edge that it copies is in the region."""
        for dimension, extension in self.extensions.items():
            start, size = region.origin[dimension], self.tensor.shape[dimension]
            overlaps = (start < size) & (start + region.extents[dimension] > 0)
            facts = ([fact for guard in read.context.guards for fact in facts_of(guard)] for read in reads)
            if extension is not Extension.CLAMP or not all(prove(overlaps, known) for known in facts):
                return False
        return True

    def completed(self, region: Region, in_tile: Redirection) -> ir.Body:
        """Statements that fill in the cells beyond the edges, in a tile that has the others already."""
        shape, owner, body = self.tensor.shape, f"{self.tensor.name} edges", []
        counters = [ir.variable(f"d{n}", 0, extent, owner) for n, extent in enumerate(region.extents)]
        cell = [start + counter for start, counter in zip(region.origin, counters)]
        # Clamps come first, so that padding wins at a corner.
        for dimension in (*self.extensions, *self.padded):
            start, extent, size = region.origin[dimension], region.extents[dimension], shape[dimension]
            is_clamped, end = int(dimension in self.extensions), start + extent - 1
            step = ir.variable("step", 0, extent - is_clamped, owner)
            loops = [step if n == dimension else counter for n, counter in enumerate(counters)]
            # Each side is walked outwards, so that the edge's value passes from cell to cell.
            down, up = end - is_clamped - step, start + is_clamped + step
            sides = (start >= 0, down, down < 0, 1), (end < size, up, up >= size, -1)
            for is_inside, index, is_beyond, inwards in sides:
                if extent > is_clamped and not prove(is_inside):
                    here, nearer = (
                        in_tile(self.tensor[(*cell[:dimension], at, *cell[dimension + 1 :])])
                        for at in (index, index + inwards)
                    )
                    store = ir.when(is_beyond, ir.Store(here, nearer if is_clamped else self.padding))
                    body.append(ir.when(negated(is_inside), ir.loops(loops, (store,), ir.LoopKind.UNROLLED)))
        return tuple(body)


def continued(
    leaves: LeafTable, reads: list[ir.Use], body: ir.Body, outer: OuterLoops
) -> tuple[Edges, list[ir.Use]] | None:
    """The continuation that a body asks for, and its reads without their clamps and wraps.

    None if those reads would not fit in one thread's registers.
    """
    tensor = reads[0].element.buffer
    edges = Edges.of(tensor, leaves.values(tensor, body))
    if edges.extensions:
        reads = leaves.uses(tensor, body, ir.Context(outer), False, edges.plain)
    try:
        cells = math.prod(infer_region(reads, without(outer, cooperative_axes(reads))).extents)
    except ScheduleError:
        return None
    return (edges, reads) if cells <= _MOST_CELLS else None
