"""Matmuls, and the block tiling that register_tiles.py and tensor_cores.py share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workbench import ir
from workbench.auto.analysis import Computation, extent, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.sides import LEAST_REUSE, Sides, only_moves
from workbench.auto.typical_sizes import expected_sizes
from workbench.ir import Element, Reduce, Var
from workbench.schedule.reductions import reductions_in

MOST_OPERANDS = 4
USUAL_TILE = 128  # the rows or columns of a block's results
_LEAST_TILE, _LARGEST_TILE = 16, 256
_MOST_RESULTS = 32768  # of a block: their accumulators take half of a multiprocessor's registers
_LONG_DEPTH = 1024  # from this many terms on, the shallowest tile would only add barriers
_LEAST_PART = 128  # terms of one block in split-K
_VERY_DEEP = 4096  # terms; from here on, split-K's second launch costs next to nothing
_FEW_BLOCKS = 0.225  # of those that would fill the GPU
_MOST_BUFFERS = 4  # stages of the software pipeline
RESULT_PAD = 8  # elements after each row of results in shared memory, against bank conflicts


@dataclass(frozen=True, eq=False)
class Contraction:
    """A contraction in the form of a matmul: its operands are tensors with M, N and K as plain indices.

    auto/operands.py brings the others to this form.
    """

    computation: Computation
    reductions: tuple[Reduce, ...]  # each needs an accumulator for every result
    operands: tuple[Element, ...]
    row: Var
    column: Var
    depth: Var  # the reduction axis that tiles advance along
    is_convolution: bool = False  # whether one side is a box of a convolution's pixels, shifted by its taps

    @staticmethod
    def of(comp: Computation) -> Contraction | None:
        """Find the computation's M, N and K axes (`row`, `column`, `depth`), or None if it has none."""
        sides = Sides.of(comp)
        if not sides or len({read.buffer for read in sides.reads}) < len(sides.reads):
            return None
        axes = main_axes(comp, sides)
        is_matmul = len(sides.reads) <= MOST_OPERANDS and all(is_plain(read, axes) for read in sides.reads)
        reused = min(volume([axis]) for axis in axes[:2]) >= LEAST_REUSE
        return Contraction(comp, sides.reductions, sides.reads, *axes) if is_matmul and reused else None

    @staticmethod
    def on_boxes(comp: Computation, names: Sequence[str]) -> Contraction | None:
        """The convolution that auto/implicit_gemm.py has prepared, if it has named a matmul's axes."""
        if not names:
            return None
        [total], axes = reductions_in(comp.body), {axis.name: axis for axis in comp.spatial + comp.reducing}
        row, column, depth = (axes[name] for name in names)
        return Contraction(comp, (total,), tuple(ir.loads(total.value)), row, column, depth, True)

    def matrix_instruction(self, capability: int) -> ir.MatrixInstruction | None:
        """The tensor-core instruction to use, if this sums products of operands contiguous in M, N or K."""
        found = {ir.instruction_for(node, capability, self.row) for node in self.reductions}
        if self.is_convolution:
            return found.pop()
        factors = (factor for node in self.reductions for factor in node.value.operands)
        axes = (self.row, self.column, self.depth)
        fits = all(self.depth in read.indices and read.indices[-1] in axes for read in self.operands)
        return (
            found.pop() if len(found) == 1 and fits and None not in map(ir.converted_read, factors) else None
        )

    @property
    def results_are_a_box(self) -> bool:
        """Whether a tile of results is a box in the tensor, as that of fused loops is not."""
        store, sides = self.computation.store, {self.row, self.column}
        return (self.is_convolution or not store.divisions) and all(
            len(index.variables & sides) < 2 for index in store.indices
        )

    @property
    def suits_wgmma(self) -> bool:
        """Whether each operand's tile has a layout that `wgmma` reads. It transposes only 16-bit values."""
        return all(read.dtype.itemsize == 2 or read.indices[-1] is self.depth for read in self.operands)

    @property
    def may_split(self) -> bool:
        """Whether enough is known of the depth to share it among blocks."""
        return not self.is_convolution and all(
            size.name in expected_sizes() for size in extent(self.depth).variables
        )

    def tile_count(self, rows: int, columns: int) -> int:
        sides = {self.row: rows, self.column: columns}
        return math.prod(math.ceil(volume([axis]) / sides.get(axis, 1)) for axis in self.computation.spatial)

    def computes_operand(self, build: ScheduleBuilder) -> bool:
        """Whether an operand is computed as its tiles are filled, rather than copied."""
        nests, names = build.schedule.state.nests, [read.buffer.name for read in self.operands]
        return not all(only_moves(nests[name].tensor.body) for name in names if name in build.recomputed)

    def tile_bytes(self, rows: int, columns: int, depth: int) -> int:
        """The shared memory for one tile of every operand."""
        tile = {self.row: rows, self.column: columns, self.depth: depth}
        cells = (math.prod(tile.get(axis, 1) for axis in read.variables) for read in self.operands)
        return sum(count * read.dtype.itemsize for count, read in zip(cells, self.operands))

    def steps(self, depth: int) -> int:
        """How many tiles of this depth make one pass of the pipeline."""
        taps = [axis for axis in self.computation.reducing if self.is_convolution and axis is not self.depth]
        return math.ceil(volume([self.depth]) / depth) * volume(taps)

    def describe(self) -> str:
        m, n, k = (f"{axis.name} ({axis.stop})" for axis in (self.row, self.column, self.depth))
        return f"{self.computation.name} is a matmul with rows {m}, columns {n} and depth {k}"


def main_axes(comp: Computation, sides: Sides) -> tuple[Var, Var, Var]:
    """The row, column and depth axes to tile. Other result axes count as a batch."""
    row, depth = (
        max(reversed(axes), key=lambda axis: volume([axis])) for axes in (sides.rows, comp.reducing)
    )
    return row, sides.columns[-1], depth


def is_plain(read: Element, axes: tuple[Var, Var, Var]) -> bool:
    """Whether each tiled axis is an index by itself, once, and the depth runs to the tensor's edge."""
    tiled = [
        (i, size) for i, size in zip(read.indices, read.buffer.shape) if not i.variables.isdisjoint(axes)
    ]
    is_whole = all(index in axes and (index is not axes[2] or size is axes[2].stop) for index, size in tiled)
    return is_whole and len(dict(tiled)) == len(tiled) and not any(index.buffers for index in read.indices)


@dataclass(frozen=True, slots=True)
class Tiling:
    """The M, N and K sizes of a block's tile, and how the loop over K runs."""

    rows: int
    columns: int
    depth: int
    buffers: int  # stages of the software pipeline
    parts: int  # the split-K factor


def choose_tiling(
    build: ScheduleBuilder,
    contraction: Contraction,
    depths: list[int],
    deepest: int,
    result_bytes: int = 0,
    widest: int = USUAL_TILE,
) -> Tiling:
    """Choose the tiles, the depth of software pipelining and the split-K factor.

    The default is the largest tiles that give every multiprocessor work, within `deepest` and `widest`.
    `result_bytes` is the size of a result, if results pass through shared memory too.
    """
    target, axes = build.target, (contraction.row, contraction.column)
    limits = [min(max(ceil_pow2(volume([axis])), _LEAST_TILE), _LARGEST_TILE) for axis in axes]
    blocks, may_split = contraction.tile_count, contraction.may_split
    usual = [min(limit, widest) for limit in limits]
    length = volume([contraction.depth])
    long_parts = max(length // max(_LEAST_PART, 8 * deepest), 1) if may_split else 1

    def to_fill(*tile: int) -> int:
        """The blocks that keep the GPU busy. A thin tile has few threads, so it takes more of them."""
        return target.multiprocessors * min(max(USUAL_TILE**2 // math.prod(tile), 2), 8)

    # With very few tiles, split-K fills the GPU. With a few more, smaller tiles do, and save a launch.
    splits = long_parts > 1 and blocks(*usual) < (0.5 if length >= _VERY_DEEP else _FEW_BLOCKS) * to_fill(
        *usual
    )
    while (
        blocks(*usual) * (long_parts if splits else 1) < 0.9 * target.multiprocessors
        and max(usual) > USUAL_TILE // 2
    ):
        usual[usual.index(max(usual))] //= 2
    rows = build.choose("tile_rows", powers_of_two(max(usual[0] // 2, _LEAST_TILE), limits[0]), usual[0])
    widths = powers_of_two(max(usual[1] // 2, _LEAST_TILE), min(limits[1], _MOST_RESULTS // rows))
    columns = build.choose("tile_columns", widths, usual[1])

    def buffers_in(room: float, depth: int) -> int:
        results = result_bytes * rows * (columns + RESULT_PAD)
        return int((room - results) // contraction.tile_bytes(rows, columns, depth))

    # Where it can, the default leaves room for a second block, whose work then covers this one's waits.
    room, half_room = target.max_shared_bytes, target.max_shared_bytes / 2.05
    depths = [depth for depth in depths if depth < 2 * length and buffers_in(room, depth) >= 1] or depths[:1]
    depths = depths[1:] if length >= _LONG_DEPTH and len(depths) > 2 else depths
    wanted = 1 + target.has_async_copy + bool(result_bytes)
    modest = [depth for depth in depths if depth <= deepest and buffers_in(half_room, depth) >= wanted]
    depth = build.choose("tile_depth", depths, (modest or depths[:1])[-1])

    # Software pipelining needs asynchronous copies. A long loop always gains, so it gets 2 stages or more.
    steps = contraction.steps(depth)
    most = max(min(buffers_in(room, depth), steps, _MOST_BUFFERS), 1) if target.has_async_copy else 1
    # A computed tile is filled by ordinary loads, and more blocks hide those better than more stages do.
    ahead = min(
        max(buffers_in(half_room, depth), 2),
        2 if contraction.computes_operand(build) else _MOST_BUFFERS,
        most,
    )
    buffers = build.choose("buffers", range(1 if steps < 8 else 2, most + 1), ahead)

    # A part keeps at least 4 steps.
    idle = to_fill(rows, columns) // blocks(rows, columns)
    most_parts = max(min(idle, steps // 4), 1) if may_split else 1
    usual_parts = min(most_parts, long_parts) if splits else 1
    parts = build.choose("parts", powers_of_two(1, most_parts), usual_parts)
    return Tiling(rows, columns, depth, buffers, parts)


def outer_loops(
    build: ScheduleBuilder, contraction: Contraction, tiling: Tiling
) -> tuple[list[str], list[str], list[str]]:
    """Apply split-K. Return the loops over result tiles, split-K parts and K tiles."""
    comp, depth = contraction.computation, contraction.depth
    [step], part = build.loops(comp.name, [depth]), []
    if tiling.parts > 1:
        steps_in_part = math.ceil(volume([depth]) / tiling.depth / tiling.parts)
        if extent(depth).variables:  # the parts take turns, so that their number is the same at every size
            part = [build.split(step, tiling.parts, "part")]
        else:
            part, step = [step], build.split(step, steps_in_part, "step")
        build.take("bind", part[0], "blockIdx.y")
        build.note(
            f"{comp.name} has too few tiles to fill the GPU, so {tiling.parts} blocks share each (split-K)."
        )
    long = build.loops(comp.name, [axis for axis in comp.reducing if axis is not depth])
    if contraction.is_convolution:  # one pipeline runs through all the taps
        long, step = [], build.fuse([*long, step], "step")
    return build.loops(comp.name, comp.spatial), part, [*long, step]
