"""One tensor's loops, and the transforms (split, fuse, remap) that made them from its axes.

Transforms hold no extents: `compute_at` may shrink a tensor to a region, and they then apply to that.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple, Protocol

from workbench.arith import bounds, ceil_div, prove, simplify
from workbench.frontend import Computed
from workbench.ir import (
    TRUE,
    ZERO,
    Const,
    Element,
    Expr,
    LoopKind,
    Reduce,
    Select,
    Var,
    apply,
    const,
    loads,
    replace,
    transform,
    variable,
)
from workbench.ir.names import claim_name
from workbench.schedule.indexing import ravel, unravel
from workbench.schedule.reductions import extents_of, reductions_in

_MOSTLY_IDLE = 64  # a loop that overshoots its extent by this factor gets a tighter bound, not a guard


class LoopKey(NamedTuple):
    """Identifies a loop within its nest, where a later loop may take the name of one that is gone."""

    name: str
    generation: int  # the number of the transform that made it; 0 for an axis, -1 for a reduction axis


class Loop(NamedTuple):
    """A loop of a schedule. `axis` is the GPU axis that it is bound to."""

    key: LoopKey
    is_reduction: bool
    kind: LoopKind = LoopKind.SERIAL
    axis: str | None = None

    @property
    def name(self) -> str:
        return self.key.name


def loop_names(wanted: Sequence[str], beside: Iterable[Loop] = ()) -> list[str]:
    """Unique names for new loops. Dots become _, since a dot separates the tensor and the loop in "M.i"."""
    taken = {loop.name for loop in beside}
    undotted_first = sorted(range(len(wanted)), key=lambda place: "." in wanted[place])
    claimed = {place: claim_name(wanted[place].replace(".", "_"), taken) for place in undotted_first}
    return [claimed[place] for place in range(len(wanted))]


@dataclass(frozen=True, slots=True, eq=False)
class Guard:
    """A condition that leaves out iterations which the original loops did not have."""

    condition: Expr
    is_reduction: bool
    edge_of: Var | None = None  # the axis whose end it marks, if it marks one
    shortens: bool = False  # better as a serial loop's bound, as it may leave out most iterations
    inside_region: bool = False  # what it leaves out is beyond the tensor, but has a cell in the region


@dataclass(slots=True)
class LoopIndices:
    """The index of each loop that a nest has or had, in terms of the final loops' variables."""

    extents: dict[LoopKey, Expr]
    values: dict[LoopKey, Expr] = field(default_factory=dict)
    overshoots: set[LoopKey] = field(default_factory=set)  # values that may pass their extent
    guards: list[Guard] = field(default_factory=list)
    origin: dict[Var, Expr] = field(default_factory=dict)  # of the region that the loops run over

    def confine(self, key: LoopKey, is_reduction: bool, edge_of: Var | None = None) -> None:
        """Add a guard that keeps a loop's index below its extent, if it needs one."""
        if key in self.overshoots:
            value, extent = self.values[key], self.extents[key]
            mostly_idle = bounds(value)[1] > _MOSTLY_IDLE * bounds(extent)[1]
            self.guards.append(Guard(simplify(value < extent), is_reduction, edge_of, mostly_idle))


class LoopTransform(Protocol):
    """A replacement of some loops by new ones that run the same iterations."""

    def derive_extents(self, extents: dict[LoopKey, Expr]) -> None:
        """Add the new loops' extents, given those of the old ones."""

    def recover_indices(self, indices: LoopIndices) -> None:
        """Add the old loops' indices, given those of the new ones."""

    def derive_indices(self, indices: LoopIndices) -> None:
        """Add the new loops' indices, given those of the old ones, if a formula gives them."""


@dataclass(frozen=True, slots=True)
class Split:
    """The transform `loop = outer * factor + inner`."""

    loop: Loop
    outer: LoopKey
    inner: LoopKey
    factor: int

    def derive_extents(self, extents: dict[LoopKey, Expr]) -> None:
        extents[self.outer] = ceil_div(extents[self.loop.key], self.factor)
        extents[self.inner] = const(self.factor)

    def recover_indices(self, indices: LoopIndices) -> None:
        key, extent = self.loop.key, indices.extents[self.loop.key]
        indices.confine(self.inner, self.loop.is_reduction)
        indices.values[key] = simplify(self.factor * indices.values[self.outer] + indices.values[self.inner])
        rest = const(extent.value % self.factor) if isinstance(extent, Const) else extent % self.factor
        if self.outer in indices.overshoots or simplify(rest) is not ZERO:
            indices.overshoots.add(key)  # one guard on the whole covers the outer part's too

    def derive_indices(self, indices: LoopIndices) -> None:
        if (whole := indices.values.get(self.loop.key)) is not None:
            indices.values.update({self.outer: whole // self.factor, self.inner: whole % self.factor})


@dataclass(frozen=True, slots=True)
class Fuse:
    """The transform that runs several loops as one, in row-major order."""

    loops: tuple[LoopKey, ...]
    fused: Loop

    def derive_extents(self, extents: dict[LoopKey, Expr]) -> None:
        extents[self.fused.key] = simplify(reduce(Expr.__mul__, [extents[key] for key in self.loops]))

    def recover_indices(self, indices: LoopIndices) -> None:
        indices.confine(self.fused.key, self.fused.is_reduction)
        extents = [indices.extents[key] for key in self.loops]
        indices.values.update(zip(self.loops, unravel(indices.values[self.fused.key], extents)))

    def derive_indices(self, indices: LoopIndices) -> None:
        if all(key in indices.values for key in self.loops):
            parts, extents = (
                [known[key] for key in self.loops] for known in (indices.values, indices.extents)
            )
            indices.values[self.fused.key] = ravel(parts, extents)


@dataclass(frozen=True, slots=True)
class Raster:
    """The transform that runs two loops as one: column by column, through each band of `height` rows."""

    rows: LoopKey
    columns: LoopKey
    fused: Loop
    height: int

    def derive_extents(self, extents: dict[LoopKey, Expr]) -> None:
        extents[self.fused.key] = simplify(extents[self.rows] * extents[self.columns])

    def recover_indices(self, indices: LoopIndices) -> None:
        indices.confine(self.fused.key, False)
        rows, columns = indices.extents[self.rows], indices.extents[self.columns]
        bands = ceil_div(rows, self.height)
        band, place = unravel(indices.values[self.fused.key], [bands, simplify(self.height * columns)])
        row, column = place % self.height, place // self.height
        if (rest := simplify(rows % self.height)) is not ZERO:  # the last band is lower
            is_last, lower = band >= rows // self.height, simplify(apply("max", rest, const(1)))
            row = Select(is_last, place % lower, row)
            column = Select(is_last, apply("min", place // lower, columns - 1), column)
        indices.values[self.rows] = simplify(band * self.height + row)
        indices.values[self.columns] = simplify(column)

    def derive_indices(self, indices: LoopIndices) -> None:
        """No reads are spelt in this order."""


class IterationDomain(NamedTuple):
    """A nest at given extents: a variable for each loop, the axes in terms of those, and the guards."""

    variables: list[Var]
    values: dict[Var, Expr]
    guards: list[Guard]
    spelt: dict[Expr, Expr]  # for a loop's index in terms of the axes, that in terms of the final loops
    stops: Mapping[Var, Expr] = {}  # of the loops that end early, in the place of a guard

    def with_loop_indices(self, root: Expr) -> Expr:
        """Put the loops into the indices that spell out a loop, as algebra cannot always recover it."""

        def rule(node: Expr) -> Expr:
            is_read = isinstance(node, Element) and not self.spelt.keys().isdisjoint(node.indices)
            return node.with_operands(tuple(self.spelt.get(i, i) for i in node.operands)) if is_read else node

        return transform(root, rule, lambda node: node.buffers) if self.spelt else root

    def in_loops(self, root: Expr) -> Expr:
        """An expression of the nest's axes, simplified, in terms of its loops. Reductions run over those."""

        def rule(node: Expr) -> Expr:
            if isinstance(node, Reduce) and node.axes[0] in self.values:
                used = {var for axis in node.axes for var in self.values[axis].variables}
                return replace(node, axes=tuple(var for var in self.variables if var in used))
            return self.values.get(node, node)  # type: ignore[call-overload]

        return simplify(transform(self.with_loop_indices(root), rule))


@dataclass(frozen=True, eq=False)
class Nest:
    """The loops that compute one tensor, outermost first."""

    tensor: Computed
    roots: tuple[tuple[Var, Loop], ...]  # each axis with the loop that it began as
    loops: tuple[Loop, ...]
    transforms: tuple[LoopTransform, ...] = ()
    tensorized: tuple[LoopKey, ...] = ()
    instruction: str = "mma"  # that those loops become, or "wgmma"
    has_producer_warp: bool = False  # whether a warp of its own starts the launch's bulk loads
    # Parts of its formula, each with the read that replaced it.
    precomputed: tuple[tuple[Expr, Expr], ...] = ()
    min_blocks: int = 0
    # Whether a scatter's updates are atomic even if their cells are distinct. Others always are.
    is_atomic: bool = False

    @staticmethod
    def plain(tensor: Computed, reduction_axes: Sequence[Var] | None = None) -> Nest:
        """The unscheduled nest: a serial loop for each axis, and then one for each reduction axis."""
        loops = [Loop(LoopKey(name, 0), False) for name in loop_names([axis.name for axis in tensor.axes])]
        nest = Nest(tensor, tuple(zip(tensor.axes, loops)), tuple(loops))
        return nest.reducing(reduction_axes or next((node.axes for node in reductions_in(tensor.body)), ()))

    def reducing(self, axes: Sequence[Var]) -> Nest:
        """The nest with new innermost loops over reduction axes."""
        names = loop_names([axis.name for axis in axes], self.loops)
        loops = [Loop(LoopKey(name, -1), True) for name in names]
        return replace(self, roots=(*self.roots, *zip(axes, loops)), loops=(*self.loops, *loops))

    @property
    def name(self) -> str:
        return self.tensor.buffer.name

    @property
    def axes(self) -> tuple[Var, ...]:
        return tuple(axis for axis, _ in self.roots)

    @property
    def reduction_axes(self) -> tuple[Var, ...]:
        return self.axes[len(self.tensor.axes) :]

    def with_body(self, body: Expr) -> Nest:
        """The nest for another formula over the same axes."""
        return self if body is self.tensor.body else replace(self, tensor=replace(self.tensor, body=body))

    def new_loop(self, name: str, is_reduction: bool) -> Loop:
        """A loop for the next transform to make."""
        return Loop(LoopKey(name, len(self.transforms) + 1), is_reduction)

    def transformed(self, step: LoopTransform, old: Sequence[Loop], new: Sequence[Loop]) -> Nest:
        """The nest after a transform. The new loops stand where the outermost old one stood."""
        place = min(map(self.loops.index, old))
        kept = [loop for loop in self.loops if loop not in old]
        loops = (*kept[:place], *new, *kept[place:])
        return replace(self, loops=loops, transforms=(*self.transforms, step))

    def split(self, loop: Loop, factor: int, names: Sequence[str]) -> Nest:
        outer, inner = (self.new_loop(name, loop.is_reduction) for name in names)
        return self.transformed(Split(loop, outer.key, inner.key, factor), [loop], [outer, inner])

    def fuse(self, loops: Sequence[Loop], name: str) -> Nest:
        fused = self.new_loop(name, loops[0].is_reduction)
        return self.transformed(Fuse(tuple(loop.key for loop in loops), fused), loops, [fused])

    def raster(self, rows: Loop, columns: Loop, height: int, name: str) -> Nest:
        fused = self.new_loop(name, False)
        return self.transformed(Raster(rows.key, columns.key, fused, height), [rows, columns], [fused])

    def marked(self, loop: Loop, kind: LoopKind = LoopKind.SERIAL, axis: str | None = None) -> Nest:
        """The nest with one loop marked as unrolled, vectorized or bound to a GPU axis."""
        new = Loop(loop.key, loop.is_reduction, kind, axis)
        return replace(self, loops=tuple([new if old.key == loop.key else old for old in self.loops]))

    @cached_property
    def extents(self) -> dict[LoopKey, Expr]:
        """The extent of every loop that the nest has or had, when it computes the whole tensor."""
        return self._extents_over(extents_of(self.tensor.axes))

    def _extents_over(self, shape: Sequence[Expr], is_region: bool = False) -> dict[LoopKey, Expr]:
        sizes = [*shape, *extents_of(self.reduction_axes)]
        extents = {loop.key: size for (_, loop), size in zip(self.roots, sizes)}
        for step in self.transforms:
            step.derive_extents(extents)
            if (
                is_region
                and isinstance(step, Split)
                and Loop(step.inner, False) in self.loops
                and step.inner not in self.tensorized
            ):
                # A plain loop needs no iterations that the region lacks.
                whole = extents[step.loop.key]
                if isinstance(whole, Const) and 0 < whole.value < step.factor:
                    extents[step.inner] = whole
        return extents

    def loop_indices(self) -> dict[LoopKey, Expr]:
        """The loops' indices in terms of the axes. Loops that come from a `remap` are missing."""
        indices = LoopIndices(self.extents, {loop.key: axis for axis, loop in self.roots})
        for step in self.transforms:
            step.derive_indices(indices)
        return indices.values

    @cached_property
    def _spelt_indices(self) -> dict[LoopKey, Expr]:
        """The index of each split or fused loop that a read has as an index, as after `precompute`."""
        reads = loads(self.tensor.body) if self.transforms else ()
        used = {
            index for read in reads for index in read.indices if len(index.variables) > 1 or index.divisions
        }
        formulas = self.loop_indices() if used else {}
        return {key: index for key, formula in formulas.items() if (index := simplify(formula)) in used}

    def domain(self, origin: Sequence[Expr] = (), shape: Sequence[int] = ()) -> IterationDomain:
        """The iterations over the whole tensor, or over the region of this shape that starts at `origin`."""
        extents = list(map(const, shape))
        indices = LoopIndices(self._extents_over(extents, True) if extents else self.extents)
        indices.origin.update(zip(self.tensor.axes, origin))
        variables = [variable(loop.name, 0, indices.extents[loop.key], self.name) for loop in self.loops]
        indices.values.update(zip([loop.key for loop in self.loops], variables))
        for step in reversed(self.transforms):
            step.recover_indices(indices)
        for axis, loop in self.roots:
            indices.confine(loop.key, loop.is_reduction, edge_of=axis)
        values, guards = {axis: indices.values[loop.key] for axis, loop in self.roots}, indices.guards
        for axis, start, extent, size in zip(self.tensor.axes, origin, extents, self.tensor.buffer.shape):
            if start is not ZERO or not prove(extent <= size):
                values[axis] = simplify(start + values[axis])
                edges = (values[axis] >= 0, values[axis] < size)
                guards += [Guard(simplify(e), False, axis, inside_region=True) for e in edges if not prove(e)]
        formulas = {} if extents else self._spelt_indices
        spelt = {formula: indices.values[key] for key, formula in formulas.items()}
        return IterationDomain(
            variables, values, [guard for guard in guards if guard.condition is not TRUE], spelt
        )
