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
from workbench.arith import Linear, depends_only_on_sizes, facts_of, linear, prove, simplify
from workbench.errors import ScheduleError
from workbench.schedule.lowering.bounds_inference import (
    Cell,
    OuterLoops,
    cooperative_axes,
    infer_region,
    without,
)
from workbench.schedule.lowering.leaves import LeafTable, is_gathered

_FARTHEST_WRAP = 16  # cells beyond an edge
_MOST_CELLS = 512  # of a tile that can stay in registers


class Extension(Enum):
    """How a read turns an index that is out of range into one that is in range."""

    CLAMP = auto()  # the nearest edge
    WRAP = auto()  # from the other end
    REFLECT = auto()  # mirrored in the edge's cell
    SYMMETRIC = auto()  # mirrored just beyond it, so that the edge's cell comes twice

    def applied(self, index: ir.Expr, size: ir.Expr) -> ir.Expr:
        """The index moved into range, from however far."""
        if self is Extension.WRAP:
            return index % size
        if self is not Extension.CLAMP:
            gap = int(self is Extension.SYMMETRIC)
            index = ir.apply("max", index, -gap - index)
            index = ir.apply("min", index, 2 * size - 2 + gap - index)
        return ir.apply("min", ir.apply("max", index, 0), size - 1)

    def removed(self, index: ir.Expr, size: ir.Expr) -> ir.Expr:
        """The index before this was applied. Its part for one edge is enough, as reads are in range."""
        index = simplify(index)
        match self, index:
            case Extension.WRAP, ir.Apply("mod", (inner, divisor)) if divisor is size:
                # The remainders of a reshape run through the range many times, and are no boundary condition.
                for near in (inner, inner - size):  # (i + n - 1) % n is (i - 1) % n
                    if prove((near >= -_FARTHEST_WRAP) & (near < size + _FARTHEST_WRAP)):
                        return simplify(near)
            case Extension.CLAMP, _:
                edges = {"min": linear(size) - 1, "max": Linear()}
                while (parts := _extreme(index)) and (
                    others := [a for a, b in parts[1] if b == edges[parts[0]]]
                ):
                    index = others[0].expr()
            case Extension.REFLECT | Extension.SYMMETRIC, _:
                gap = int(self is Extension.SYMMETRIC)
                for op, total in (("min", linear(size) * 2 - 2 + gap), ("max", Linear(None, -gap))):
                    if (parts := _extreme(index)) and parts[0] == op:
                        rising = [a for a, b in parts[1] if a + b == total and _rises(a)]
                        index = rising[0].expr() if rising else index
        return index


def _extreme(index: ir.Expr) -> tuple[str, list[tuple[Linear, Linear]]] | None:
    """An index as the "min" or "max" of two forms, in both orders. `n - max(a, b)` is `min(n - a, n - b)`."""
    form = linear(index)
    match [(atom, sign) for atom, sign in form.terms.items() if not depends_only_on_sizes(atom)]:
        case [(ir.Apply("min" | "max" | "abs" as op, args) as atom, (1 | -1) as sign)]:
            options = (args[0], -args[0]) if op == "abs" else args
            a, b = (form.plus(linear(option) - Linear({atom: 1}), sign) for option in options)
            return "min" if (op == "min") == (sign > 0) else "max", [(a, b), (b, a)]
    return None


def _rises(form: Linear) -> bool:
    return all(k > 0 for atom, k in form.terms.items() if not depends_only_on_sizes(atom))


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
        """The continuation that these values' reads ask for. Where they differ, only some get theirs."""
        nodes = [node for value in values for node in ir.postorder(value, lambda n: tensor in n.buffers)]
        reads = [node for node in nodes if isinstance(node, ir.Element) and node.buffer is tensor]
        if any(map(is_gathered, reads)):
            return Edges.zeros(tensor)
        extensions: dict[int, Extension] = {}
        for dimension, size in enumerate(tensor.shape):
            moved = {simplify(read.indices[dimension]) for read in reads if read.indices[dimension].nesting}
            counts = {way: sum(way.removed(index, size) is not index for index in moved) for way in Extension}
            if any(counts.values()):
                extensions[dimension] = max(counts, key=counts.__getitem__)
        paddings = (parts[2] for node in nodes if (parts := _padding(node, tensor)))
        return Edges(tensor, next(paddings, ir.const(0, tensor.dtype)), extensions)

    @property
    def padded(self) -> list[int]:
        return [dimension for dimension in range(len(self.tensor.shape)) if dimension not in self.extensions]

    def plain(self, node: ir.Expr) -> ir.Expr:
        """A rewrite rule that drops the extensions and padding that the continuation makes needless."""
        if isinstance(node, ir.Element) and node.buffer is self.tensor and self.extensions:
            indices = list(node.indices)
            for dimension, extension in self.extensions.items():
                indices[dimension] = extension.removed(indices[dimension], self.tensor.shape[dimension])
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


def continued(
    leaves: LeafTable, reads: list[ir.Use], body: ir.Body, outer: OuterLoops
) -> tuple[Edges, list[ir.Use]] | None:
    """The continuation that a body asks for, and its reads without their extensions.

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
