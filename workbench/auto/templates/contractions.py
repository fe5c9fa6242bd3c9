"""Recognises contractions, and chooses the block tiling that register_tiles.py and tensor_cores.py share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from workbench import ir
from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.ir import Apply, Cast, Element, Reduce, Var, loads, postorder

_LEAST_REUSE = 8  # below this, tiles save too little to pay for themselves
_MOST_INNER_TERMS = 49  # of a convolution's window, which is staged whole
_LEAST_TILE, _USUAL_TILE, _LARGEST_TILE = 16, 128, 256  # the rows or columns of a block's results
_MOST_RESULTS = 32768  # of a block: their accumulators take half of a multiprocessor's registers
_LONG_DEPTH = 1024  # from this many terms on, the shallowest tile would only add barriers
_MOST_BUFFERS = 4  # stages of the software pipeline
RESULT_PAD = 8  # elements after each row of results in shared memory, against bank conflicts


@dataclass(frozen=True, eq=False)
class Contraction:
    """A matmul-like reduction, in which each operand's element serves a row or a column of results."""

    computation: Computation
    reductions: list[Reduce]  # each needs an accumulator for every result
    operands: tuple[Element, ...]
    row: Var
    column: Var
    depth: Var  # the reduction axis that tiles advance along
    window: tuple[Var, ...]  # short reduction axes, which a tile holds whole

    @staticmethod
    def of(comp: Computation) -> Contraction | None:
        """Find the computation's M, N and K axes (`row`, `column`, `depth`), or None if it has none."""
        reductions = [n for n in postorder(comp.body) if isinstance(n, Reduce)] if comp.reducing else []
        operands = tuple(dict.fromkeys(load for node in reductions for load in loads(node.value)))
        if not 2 <= len(operands) <= 3 or len({read.buffer for read in operands}) < len(operands):
            return None

        def lacking(axis: Var) -> frozenset[Element]:
            return frozenset(read for read in operands if axis not in read.variables)

        reused = [axis for axis in comp.spatial if lacking(axis) and volume([axis]) >= _LEAST_REUSE]
        rows = [axis for axis in reused if not lacking(axis) & lacking(reused[-1])]
        if not rows or not all(comp.pattern(read.buffer) for read in operands):
            return None
        depth = max(comp.reducing, key=lambda axis: (_is_plain(axis, operands), volume([axis])))
        window = tuple(axis for axis in comp.reducing if axis is not depth)
        short = volume(window) <= _MOST_INNER_TERMS and not is_symbolic(window)
        row = max(reversed(rows), key=lambda axis: volume([axis]))
        return Contraction(comp, reductions, operands, row, reused[-1], depth, window if short else ())

    def matrix_instruction(self, capability: int) -> ir.MatrixInstruction | None:
        """The tensor-core instruction to use, if this sums products of operands contiguous in M, N or K."""

        def is_product(node: Reduce) -> bool:
            match node.value:
                case Apply("mul", (Cast(Element() as a), Cast(Element() as b))) if node.reducer.name == "sum":
                    return a.dtype is b.dtype is self.operands[0].dtype
            return False

        contiguous = all(read.indices[-1] in (self.row, self.column, self.depth) for read in self.operands)
        suits = all(map(is_product, self.reductions)) and _is_plain(self.depth, self.operands) and contiguous
        return ir.matrix_instruction(self.operands[0].dtype, capability) if suits else None

    def tile_bytes(self, rows: int, columns: int, depth: int) -> int:
        """The shared memory for one tile of every operand."""
        tile = {self.row: rows, self.column: columns, self.depth: depth}
        tile |= {axis: volume([axis]) for axis in self.window}
        boxes = [(self.computation.tile_of(read.buffer, tile), read.dtype.itemsize) for read in self.operands]
        slack = 8 if self.window else 0  # a halo is loaded in whole vectors
        return sum(math.prod(box[:-1]) * (box[-1] + slack * (box[-1] > 8)) * size for box, size in boxes)


def _is_plain(axis: Var, operands: tuple[Element, ...]) -> bool:
    """Whether the axis is an index by itself in every operand."""
    return all(axis in read.indices for read in operands)


@dataclass(frozen=True, slots=True)
class Tiling:
    """The M, N and K sizes of a block's tile, and how the loop over K runs."""

    rows: int
    columns: int
    depth: int
    buffers: int  # stages of the software pipeline
    parts: int  # the split-K factor


def choose_tiling(
    build: ScheduleBuilder, contraction: Contraction, depths: list[int], deepest: int, result_bytes: int = 0
) -> Tiling:
    """Choose the tiles, the depth of software pipelining and the split-K factor.

    The default is the largest tiles that give every multiprocessor work, no deeper than `deepest`.
    `result_bytes` is the size of a result, if results pass through shared memory too.
    """
    target, axes = build.target, (contraction.row, contraction.column)
    limits = [min(max(ceil_pow2(volume([axis])), _LEAST_TILE), _LARGEST_TILE) for axis in axes]
    batch = volume(axis for axis in contraction.computation.spatial if axis not in axes)

    def blocks(*tile: int) -> int:
        return batch * math.prod(math.ceil(volume([axis]) / size) for axis, size in zip(axes, tile))

    usual = [min(limit, _USUAL_TILE) for limit in limits]
    while blocks(*usual) < 0.9 * target.multiprocessors and max(usual) > _USUAL_TILE // 2:
        usual[usual.index(max(usual))] //= 2
    rows = build.choose("tile_rows", powers_of_two(max(usual[0] // 2, _LEAST_TILE), limits[0]), usual[0])
    widths = powers_of_two(max(usual[1] // 2, _LEAST_TILE), min(limits[1], _MOST_RESULTS // rows))
    columns = build.choose("tile_columns", widths, usual[1])

    def buffers_in(room: float, depth: int) -> int:
        results = result_bytes * rows * (columns + RESULT_PAD)
        return int((room - results) // contraction.tile_bytes(rows, columns, depth))

    # Where it can, the default leaves room for a second block, whose work then covers this one's waits.
    room, half_room = target.max_shared_bytes, target.max_shared_bytes / 2.05
    length, window = volume([contraction.depth]), contraction.window
    depths = [depth for depth in depths if depth < 2 * length and buffers_in(room, depth) >= 1] or depths[:1]
    depths = depths[1:] if length >= _LONG_DEPTH and not window and len(depths) > 2 else depths
    wanted = 1 + target.has_async_copy + bool(result_bytes)
    modest = [depth for depth in depths if depth <= deepest and buffers_in(half_room, depth) >= wanted]
    depth = build.choose("tile_depth", depths, (modest or depths[:1])[-1])

    # Software pipelining needs asynchronous copies. A long loop always gains, so it gets 2 stages or more.
    steps = math.ceil(length / depth)
    most = max(min(buffers_in(room, depth), steps, _MOST_BUFFERS), 1) if target.has_async_copy else 1
    ahead = min(max(buffers_in(half_room, depth), 2), 2 if window else _MOST_BUFFERS, most)
    buffers = build.choose("buffers", range(1 if steps < 8 or window else 2, most + 1), ahead)

    # Split-K gives work to idle multiprocessors. A part keeps at least 4 steps, and by default 16.
    idle = target.multiprocessors // blocks(rows, columns)
    most_parts = 1 if is_symbolic([contraction.depth]) else max(min(2 * idle, steps // 4), 1)
    usual_parts = powers_of_two(1, max(min(idle, steps // 16, most_parts), 1))[-1]
    parts = build.choose("parts", powers_of_two(1, most_parts), usual_parts)
    return Tiling(rows, columns, depth, buffers, parts)


def outer_loops(
    build: ScheduleBuilder, contraction: Contraction, tiling: Tiling
) -> tuple[list[str], list[str], list[str], list[str]]:
    """Apply split-K. Return the loops over result tiles, split-K parts, K tiles and the `window` axes."""
    comp, depth, window = contraction.computation, contraction.depth, contraction.window
    [step], part = build.loops(comp.name, [depth]), []
    if tiling.parts > 1:
        steps_in_part = math.ceil(volume([depth]) / tiling.depth / tiling.parts)
        part, step = [step], build.split(step, steps_in_part, "step")
        build.take("bind", part[0], "blockIdx.y")
    long = build.loops(comp.name, [axis for axis in comp.reducing if axis not in (depth, *window)])
    return build.loops(comp.name, comp.spatial), part, [*long, step], build.loops(comp.name, window)
