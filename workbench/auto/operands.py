"""Bringing a contraction to the form that its template takes, however it was written.

Sums are simplified, several row, column or depth axes are fused into one, and each operand that is not a
plain read becomes a tensor. That tensor either runs as a launch, or is computed as its tiles are filled.
"""

import math
from collections.abc import Collection, Sequence

from workbench import ir
from workbench.arith import linear, simplify
from workbench.auto.analysis import Computation, extent, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.sides import LEAST_REUSE, Sides, only_moves
from workbench.auto.templates.attention import inlined_scores
from workbench.auto.templates.contractions import USUAL_TILE, is_plain, main_axes
from workbench.auto.templates.convolutions import Convolution
from workbench.auto.typical_sizes import typical_size
from workbench.ir import Element, Expr, Var
from workbench.ir.names import fresh_name
from workbench.schedule.primitives.precompute import Part, parts_over
from workbench.schedule.reductions import reductions_in
from workbench.targets import Target
from workbench.wording import shortened

_MOST_RECOMPUTATIONS = 3  # of an operand's element, once by each block that reads it
_MOST_GROWTH = 8  # a stored operand may take this many times the memory of what it is computed from
_LEAST_WORK_TO_REPACK = 1 << 26  # terms; with fewer, a launch for a convolution's weights costs too much


class OperandPlanner:
    """Takes those steps for one contraction. `stored` lists the new tensors that run as launches."""

    def __init__(self, build: ScheduleBuilder, comp: Computation) -> None:
        self.build, self.comp = build, comp
        self.stored: list[str] = []
        self.recomputed: list[str] = []

    def simplify(self) -> None:
        build, name = self.build, self.comp.name
        simpler = build.schedule.simplify(name)
        if simpler.state is not build.schedule.state:
            build.schedule = simpler
            build.note(
                f"{name} is summed in int32, which gives the same result."
                if any(
                    total.dtype is ir.INT32 for total in reductions_in(simpler.state.nests[name].tensor.body)
                )
                else f"In {name}, factors and conditions were moved out of the sum, or joined to an operand."
            )
            self.refresh()

    def for_convolution(self, convolution: Convolution) -> None:
        """Make the weights a tensor. A long convolution stores them with the filters last, like its tiles."""
        others = [axis for axis in self.comp.spatial + self.comp.reducing if axis is not convolution.filters]
        side = [axis for axis in others if axis not in convolution.pixel_axes] + [convolution.filters]
        is_long = volume(self.comp.spatial + self.comp.reducing) >= _LEAST_WORK_TO_REPACK
        for part in self._parts(side):
            axes, read = [axis for axis in side if axis in part.value.variables], _bare(part.value)
            is_read = isinstance(read, Element) and all(isinstance(i, Var | ir.Const) for i in read.indices)
            if convolution.filters not in axes or (is_read and read.operands[-1] is convolution.filters):
                continue
            if is_long and convolution.taps:
                self._precompute(part, axes, False, True)
            elif not is_read:
                self._precompute(part, _in_memory_order(axes, part.value, axes), False, False)

    def for_matmul(self, sides: Sides) -> None:
        """Fuse the axes, and make each operand a plain read: for tensor cores, of a type that they take."""
        self._fuse_axes(sides)
        if not (fused := Sides.of(self.comp)) or _is_plain_product(self.comp, fused):
            return
        axes, on_cores = main_axes(self.comp, fused), suits_tensor_cores(fused, self.build.target)
        for other in (fused.columns, fused.rows):
            side = [axis for axis in self.comp.spatial + self.comp.reducing if axis not in other]
            for part in self._parts(side):
                if other is fused.columns and part.value.variables.isdisjoint(fused.rows):
                    continue  # it is on both sides, and may be a piece of one of the other side's parts
                rounded, read = on_cores and isinstance(part.value, ir.Roundable), _bare(part.value)
                is_read = isinstance(read, Element) and is_plain(read, axes) and not rounded
                # Tensor cores cannot transpose 8-bit values, so those are laid out along the depth.
                is_byte = on_cores and ir.narrowest_type(part.value).itemsize == 1
                lasts = axes[2:] if is_byte else axes
                is_stored_so = read.dtype is ir.narrowest_type(part.value)
                if not is_read or (on_cores and (read.operands[-1] not in lasts or not is_stored_so)):
                    used = _in_memory_order([a for a in side if a in part.value.variables], part.value, axes)
                    used.sort(key=lambda axis: is_byte and axis is axes[2])
                    self._precompute(part, used, rounded, self._pays_to_store(part, used, volume(other)))

    def store_unless_plain(self, axes: Sequence[Var], side: Var, depth: Var) -> None:
        """Store the 16-bit operand over these axes, unless it is a plain read along its side or the depth."""
        for part in self._parts(axes):
            read, rounded = _bare(part.value), isinstance(part.value, ir.Roundable)
            is_read = isinstance(read, Element) and is_plain(read, (side, side, depth)) and not rounded
            if not (is_read and read.dtype.itemsize == 2 and read.operands[-1] in (side, depth)):
                self._precompute(part, [a for a in axes if a in part.value.variables], rounded, True)

    def for_tile(
        self,
        side: Sequence[Var],
        tiled: Sequence[Var],
        on_cores: bool,
        reuse: int,
        shared: Collection[ir.Buffer],
    ) -> None:
        """Make the operand over these axes a plain read, whose last index is one of `tiled`.

        A `shared` tensor has other reads too, which must not come from its tile.
        """
        for part in self._parts(side):
            if not part.value.variables.issuperset(axis for axis in tiled if volume([axis]) > 1):
                continue
            rounded, read = on_cores and isinstance(part.value, ir.Roundable), _bare(part.value)
            is_read = isinstance(read, Element) and read.buffer not in shared and not rounded
            if is_read and isinstance(read, Element) and (read.dtype.itemsize == 2 or not on_cores):
                ends = [
                    (i, n)
                    for i, n in zip(read.indices, read.buffer.shape)
                    if not i.variables.isdisjoint(tiled)
                ]
                is_whole = all(isinstance(i, Var) and n is extent(i) for i, n in ends) and len(
                    dict(ends)
                ) == len(ends)
                if is_whole and read.indices[-1] in tiled and not any(i.buffers for i in read.indices):
                    continue
            used = _in_memory_order([a for a in side if a in part.value.variables], part.value, tiled)
            self._precompute(part, used, rounded, self._pays_to_store(part, used, reuse))

    def _fuse_axes(self, sides: Sides) -> None:
        """Fuse the reduction's axes, and those of each side unless one of them fills whole tiles."""
        comp, (row, column, _) = self.comp, (axes := main_axes(self.comp, sides))

        def fills_tiles(axis: Var) -> bool:
            return volume([axis]) % USUAL_TILE == 0 and not is_symbolic([axis])

        if not fills_tiles(row):
            self.fuse(sides.rows, "row")
        if not (fills_tiles(column) and all(is_plain(read, axes) for read in sides.reads)):
            self.fuse(sides.columns, "column")
        leader = max(
            sides.reads, key=lambda read: (len(read.variables & {*comp.reducing}), comp.footprint(read))
        )
        self.fuse(_slowest_first([axis for axis in comp.reducing if volume([axis]) > 1], leader), "term")
        self.refresh()

    def fuse(self, axes: Sequence[Var], name: str) -> None:
        """Move these axes' loops together, to where the innermost is, and fuse them."""
        if len(axes) > 1:
            build, tensor = self.build, self.comp.name
            order, loops = (
                [loop.name for loop in build.schedule.loops if loop.tensor == tensor],
                build.loops(tensor, axes),
            )
            end = max(map(order.index, loops)) + 1
            build.reorder(*(loop for loop in order[:end] if loop not in loops), *loops, *order[end:])
            build.fuse(loops, name)

    def _parts(self, axes: Sequence[Var]) -> list[Part]:
        """The parts of the terms over these axes, in terms of the computation's own variables."""
        state, comp = self.build.schedule.state, self.comp
        nest = state.nests[comp.name]
        names = dict(
            zip(self.build.loops(comp.name, comp.spatial + comp.reducing), comp.spatial + comp.reducing)
        )
        axis_of = {loop: names[f"{comp.name}.{loop.name}"] for loop in nest.loops}
        own = {var: axis_of[loop] for loop, var in zip(nest.loops, nest.domain().variables)}
        parts = parts_over(state, nest, [loop for loop in nest.loops if axis_of[loop] in axes])
        return [part._replace(value=ir.substitute(part.value, own)) for part in parts]

    def _pays_to_store(self, part: Part, axes: Sequence[Var], reuse: int) -> bool:
        """Whether to store an operand: it can be an epilogue, or many blocks would each compute it."""
        nests, size = self.build.schedule.state.nests, volume(axes)
        reads = ir.loads(part.value)
        sizes = [min(self.comp.footprint(read), _elements(read.buffer)) for read in reads]
        reduced = [
            n
            for read, n in zip(reads, sizes)
            if (nest := nests.get(read.buffer.name)) and nest.reduction_axes
        ]
        converts = not only_moves(part.value) or isinstance(part.value, ir.Roundable)
        if converts and size in reduced:
            return True
        # A tile is filled one element at a time if its rows are not runs of memory.
        converts |= any(_is_scattered(read, axes[-1]) for read in reads)
        converts |= not any(axes[-1] in read.operands[-1].variables for read in reads if read.indices)
        source = sum(n * read.dtype.itemsize for read, n in zip(reads, sizes))
        fits = size * part.value.dtype.itemsize <= max(_MOST_GROWTH * source, 4 * volume(self.comp.spatial))
        return converts and fits and reuse > _MOST_RECOMPUTATIONS * USUAL_TILE

    def _precompute(self, part: Part, axes: Sequence[Var], rounded: bool, is_stored: bool) -> None:
        build, comp = self.build, self.comp
        if not axes:
            return
        source = max(ir.loads(part.value), key=comp.footprint).buffer.name
        name = fresh_name(f"{source}_operand", build.schedule.state.names)
        place = [other.written for other in self._parts(axes)].index(part.written)
        options = {key: value for key, value in {"part": place, "rounded": rounded}.items() if value}
        build.take("precompute", name, *build.loops(comp.name, axes), **options)
        (self.stored if is_stored else self.recomputed).append(name)
        what = f"{name} is `{shortened(str(ir.unrounded(part.value)), 60)}`"
        what += f", rounded to {build.schedule.state.buffer('round', name).dtype} as NumPy would" * rounded
        stored = (
            "stored in the order that its tiles need" if only_moves(part.value) and not rounded else "stored"
        )
        how = (
            f"{stored}, as many blocks read each element" if is_stored else "computed as its tiles are filled"
        )
        build.note(f"{what}. It is {how}.")
        self.refresh()

    def refresh(self) -> None:
        self.comp = Computation.of(self.build.schedule.state, self.comp.name)


def suits_tensor_cores(sides: Sides, target: Target) -> bool:
    """Whether each term is a row's value times a column's, in types that tensor cores take."""
    found = {ir.instruction_for(total, target.capability, sides.rows[0]) for total in sides.reductions}
    factors = (factor for total in sides.reductions for factor in total.value.operands)
    return len(found) == 1 and None not in found and all(map(sides.is_operand, factors))


def _is_plain_product(comp: Computation, sides: Sides) -> bool:
    """Whether the terms take their operands straight from memory, with no conversion or other work."""
    nodes = (node for reduction in sides.reductions for term in reduction.term for node in ir.postorder(term))
    operands, axes = (
        [node for node in nodes if node.buffers and sides.is_operand(node)],
        main_axes(comp, sides),
    )
    return all(isinstance(node, Element) and is_plain(node, axes) for node in operands)


def is_tiled(comp: Computation) -> bool:
    """Whether the computation is attention, or has enough reuse for the matmul or convolution templates."""
    if inlined_scores(comp) is not None:
        return True
    sides = Sides.of(comp)
    return sides is not None and (sides.reuse >= LEAST_REUSE or Convolution.direct(comp) is not None)


def _is_scattered(read: Element, along: Var) -> bool:
    """Whether neighbours along an axis are gathered or lie apart, in a tensor's last dimension."""
    last = read.indices[-1] if read.indices else ir.ZERO
    return along in last.variables and (bool(last.buffers) or linear(last).terms.get(along, 1) != 1)


def _elements(tensor: ir.Buffer) -> int:
    return volume(ir.variable("size", 0, size) for size in tensor.shape)


def _bare(value: Expr) -> Expr:
    """The value without the conversions around it."""
    while isinstance(value, ir.Cast | ir.Roundable) or (isinstance(value, ir.Apply) and ir.is_tf32(value)):
        [value] = value.operands
    return value


def _slowest_first(axes: Sequence[Var], read: Element) -> tuple[Var, ...]:
    """The axes by how far their first step moves a read's address, furthest first."""
    indices = (sum(index.variables, ir.ZERO) if index.buffers else index for index in read.indices)
    read = Element(read.buffer, tuple(indices))  # a gather counts as a step to the next cell
    start = {var: 0 if var.role is ir.Role.LOOP else typical_size(var.name) for var in read.variables}
    start |= {var: typical_size(var.name) for size in read.buffer.shape for var in size.variables}

    def stride(axis: Var) -> float:
        step = simplify(ir.substitute(read.offset, start | {axis: 1}) - ir.substitute(read.offset, start))
        return abs(step.value) if isinstance(step, ir.Const) and axis in read.variables else math.inf

    return tuple(sorted(axes, key=stride, reverse=True))


def _in_memory_order(axes: Sequence[Var], value: Expr, tiled: Sequence[Var]) -> list[Var]:
    """An operand's dimensions: the batch, and then the tiled axes in the order of its largest tensor."""
    read = max(ir.loads(value), key=lambda read: _elements(read.buffer))
    return [
        *(axis for axis in axes if axis not in tiled),
        *_slowest_first([a for a in axes if a in tiled], read),
    ]
