"""The template for a reduction of normalised rows, as when a layer norm is pooled or averaged over tokens.

A block takes a tile of rows. It computes their statistics into shared memory, and then reduces the tile,
which it finds in the cache. So the rows come from memory once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.arith import simple_form
from workbench.auto.analysis import Computation, fastest_axis, is_symbolic, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import is_long
from workbench.auto.templates.row_sweeps import result_axes, term_reads
from workbench.ir import Var
from workbench.memory_system import LINE
from workbench.targets import THREAD_AXES, WARP, Target

_USUAL_BYTES, _MOST_BYTES = 32 * 1024, 96 * 1024  # of a tile; all resident blocks' tiles must fit in L2
_BYTES_OF_THREAD = 128
_LEAST_WARPS = 4
_MOST_RESULTS = 32  # of a thread, which it may have to keep from tile to tile
_LOADS = 4  # of a row that one thread takes by itself
_SHORT_WINDOW = 8  # terms along an axis that a tile never cuts
_LEAST_TERMS = 32  # of each result, for a block that shares a reduction


@dataclass(frozen=True, eq=False)
class NestedReductions:
    """A reduction, `root`, whose terms need an `inner` one of the same data. `tile` is a block's share."""

    root: Computation
    inner: Computation
    tile: dict[Var, int]  # for each of the root's axes

    @staticmethod
    def of(root: Computation, inner: Computation, target: Target) -> NestedReductions | None:
        """Cut the axes that select rows, slowest first, until a tile is small. None if no tile will do."""
        axes, reads = root.spatial + root.reducing, root.reads_of[inner.buffer]
        data = inner.main_accesses[0]
        again = next((read for read in root.main_reads if read.buffer is data.buffer), None)
        is_plain = root.pattern(inner.buffer) and len(inner.spatial) == len(inner.buffer.shape)
        if again is None or not is_plain or is_symbolic(axes + inner.spatial + inner.reducing):
            return None
        if not set(reads) <= set(term_reads(root)) or root.pattern(data.buffer) is None:
            return None
        nested = NestedReductions(root, inner, {axis: volume([axis]) for axis in axes})
        strides = simple_form(again.offset).terms
        rows = [axis for axis in axes if axis in reads[0].variables and axis in strides]
        for axis in sorted(rows, key=lambda axis: -abs(strides[axis])):
            if nested.bytes > _USUAL_BYTES and (axis in root.spatial or volume([axis]) > _SHORT_WINDOW):
                nested.tile[axis] = 1
                fitting = powers_of_two(1, max(_USUAL_BYTES // nested.bytes, 1))[-1]
                whole_line = math.ceil(LINE / data.dtype.itemsize / abs(strides[axis]))
                nested.tile[axis] = min(max(fitting, whole_line), volume([axis]))
        repeats = nested.rows * nested.tiles(axes) * volume(result_axes(inner)) / volume(inner.spatial)
        fits = (
            nested.bytes <= min(_MOST_BYTES, target.max_shared_bytes / 2.2)
            and nested.share(root.spatial) <= _MOST_RESULTS * nested.threads
        )
        blocks = nested.tiles(root.spatial) * nested.most_parts
        fills = blocks >= 0.9 * target.multiprocessors and nested.tiles(axes) > 1
        return nested if fits and repeats < 1.5 and fills else None

    @property
    def rows(self) -> int:
        """The inner reduction's rows in a tile."""
        return (
            math.prod(self.root.tile_of(self.inner.buffer, self.tile)) // volume(result_axes(self.inner)) or 1
        )

    @property
    def bytes(self) -> int:
        return self.rows * volume(self.inner.reducing) * self.inner.main_accesses[0].dtype.itemsize

    @property
    def threads(self) -> int:
        """The threads of a block. Where it can, each warp has rows of its own."""
        wanted = min(max(ceil_pow2(self.bytes / _BYTES_OF_THREAD), _LEAST_WARPS * WARP), 1024)
        return wanted if self.rows < _LEAST_WARPS else min(wanted, WARP * powers_of_two(1, self.rows)[-1])

    @property
    def most_parts(self) -> int:
        """The most blocks that may share a result. Their partial results must be few beside their terms."""
        reducing = self.root.reducing
        return max(min(self.tiles(reducing) // 4, volume(reducing) // _LEAST_TERMS), 1)

    def share(self, axes: Sequence[Var]) -> int:
        """The points of these axes in one tile."""
        return math.prod(self.tile[axis] for axis in axes)

    def tiles(self, axes: Sequence[Var]) -> int:
        return math.prod(math.ceil(volume([axis]) / self.tile[axis]) for axis in axes)


def schedule_nested_reductions(build: ScheduleBuilder, nested: NestedReductions) -> None:
    """Give the tiles of results to blocks, which step through the tiles of terms."""
    root, inner, name = nested.root, nested.inner, nested.root.name
    threads = build.choose(
        "threads", powers_of_two(max(nested.threads // 2, _LEAST_WARPS * WARP), 1024), nested.threads
    )
    most = nested.most_parts
    wanted = ceil_pow2(2048 * build.target.multiprocessors / threads / nested.tiles(root.spatial))
    parts = build.choose("parts", powers_of_two(1, most), powers_of_two(1, min(wanted, most))[-1])
    build.note(
        f"{name} is a reduction of rows that {inner.name} reduces first: a block computes both for "
        f"{nested.rows:,} of them at a time, so that it reads them from memory once."
    )

    def cut(axes: Sequence[Var]) -> tuple[list[str], list[str]]:
        """The loops over tiles, and those inside a tile."""
        loops = dict(zip(axes, build.loops(name, axes)))
        over = [axis for axis in axes if nested.tile[axis] < volume([axis])]
        inside = [
            build.split(loops[axis], nested.tile[axis], "in_tile") if axis in over else loops[axis]
            for axis in axes
            if nested.tile[axis] > 1 or axis not in over
        ]
        return [loops[axis] for axis in over], inside

    sharing = result_axes(root)
    own = [axis for axis in root.spatial if axis not in sharing]
    (blocks, results), (steps, terms) = cut(own), cut(root.reducing)
    build.reorder(*blocks, *steps, *results, *terms, *build.loops(name, sharing))
    level = build.fuse(steps, "step") if steps else ""
    part = build.split_as(level, parts, "part", "blockIdx.y")
    block = [build.fuse(blocks, "block")] if blocks else []
    for loop in block:
        build.take("bind", loop, "blockIdx.x")
    build.reorder(*block, *part, *[level] * bool(level))
    whole = [axis for axis in own if nested.tile[axis] == volume([axis])]
    _spread(build, root, threads, results, nested.share(own), terms, nested.share(root.reducing), whole)

    if level:  # a cache is not sure to keep each tile of a long series
        build.take("stage", inner.main_accesses[0].buffer.name, "shared", at=level)
    build.take("compute_at", inner.name, level or block[0])
    rows = build.loops(inner.name, [axis for axis in inner.spatial if axis not in result_axes(inner)])
    row = build.loops(inner.name, inner.reducing)
    _spread(build, inner, threads, rows, nested.rows, row, volume(inner.reducing), [])


def _spread(
    build: ScheduleBuilder,
    comp: Computation,
    threads: int,
    results: list[str],
    result_count: int,
    terms: list[str],
    term_count: int,
    whole: Sequence[Var],
) -> None:
    """Spread one tensor's tile over the block. `whole` has the result axes that a tile does not cut.

    The block is 8 x 4 x warps. Its first axes go to the loop along which memory is contiguous.
    """
    along_rows = fastest_axis(comp.main_accesses[0]) in comp.reducing and term_count > _SHORT_WINDOW
    along_rows &= is_long(comp) or len(comp.reducing) == 1 or not results
    run = comp.reducing[-1:] if along_rows else tuple(axis for axis in comp.spatial[-1:] if axis in whole)
    lanes = vector_lanes([a for a in comp.main_accesses if a.variables.issuperset(run)], run)
    lanes = math.gcd(lanes, volume(run), term_count if along_rows else result_count)
    free = list(zip(THREAD_AXES, (8, 4, threads // WARP)))
    sides = [(results, result_count, "result"), (terms, term_count, "term")][:: -1 if along_rows else 1]
    placed: dict[str, tuple[list[str], list[str]]] = {}
    vector: list[str] = []
    for place, (loops, count, label) in enumerate(sides):
        loop, bound = [build.fuse(loops, label)] if loops else [], list[str]()
        if loop and place == 0:
            vector, count = build.split_as(loop[0], lanes, "lane", "vectorize"), count // lanes
        while loop and free and count > 1:
            others_suffice = result_count >= math.prod(size for _, size in free)
            if along_rows and place == 0 and others_suffice and (bound or count <= _LOADS):
                break  # combining costs more than a thread's longer loop
            if place == 0 and 2 * count <= free[0][1] <= sides[1][1]:
                break  # most of those threads would be idle
            axis, size = free.pop(0)
            bound, count = [*build.split_as(loop[0], size, "thread", axis), *bound], math.ceil(count / size)
        if loop and label == "term" and count <= _MOST_RESULTS:
            build.take("unroll", loop[0])
        placed[label] = loop, bound
    (result, result_threads), (term, term_threads) = placed["result"], placed["term"]
    sharing = build.loops(comp.name, result_axes(comp))
    build.reorder(*result, *result_threads, *term, *term_threads, *sharing, *vector)
