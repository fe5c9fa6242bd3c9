"""The template for reductions over all pairs, as in N-body forces: every result takes the same terms.

A block loads a tile of the terms' inputs into shared memory, and each thread uses it for several results.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from workbench import ir
from workbench.arith import bounds, linear
from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import is_long
from workbench.auto.templates.row_sweeps import MOST_SHARING, term_reads
from workbench.ir import Buffer, Element, Var
from workbench.ir.names import fresh_name

_LEAST_POINTS = 256  # with fewer, the threads of a block had better share each reduction
_THREADS, _TILE = 128, 256  # the usual block, and the terms in its tile
_MOST_TILE_BYTES = 16 * 1024
_MOST_HELD = 48  # registers for a thread's results and the values that go with them
_MOST_SPREAD = 32  # cells of a dimension that one term may span, for its tensor to be staged
_MOST_UNROLLED_NODES = 1500
_BLOCKS_TO_FILL = 24  # for each multiprocessor: enough that an uneven share of them costs little


@dataclass(frozen=True, eq=False)
class AllPairs:
    """A long reduction in which no read depends on both a result's point and a term."""

    comp: Computation
    points: tuple[Var, ...]  # the result axes that the terms' inputs do not depend on
    sharing: tuple[Var, ...]  # other short ones, such as x, y and z, which a thread keeps together
    depth: Var  # the reduction axis that tiles advance along
    streamed: tuple[Element, ...]  # the reads that change with the term

    @staticmethod
    def of(comp: Computation) -> AllPairs | None:
        if not is_long(comp):
            return None
        streamed = tuple(read for read in term_reads(comp) if not read.variables.isdisjoint(comp.reducing))
        used = {var for read in streamed for var in read.variables}
        short = tuple(a for a in comp.spatial if 1 < volume([a]) <= MOST_SHARING and not is_symbolic([a]))
        sharing = short if volume(short) <= MOST_SHARING else ()
        points = tuple(axis for axis in comp.spatial if axis not in used and axis not in sharing)
        depth = max(reversed(comp.reducing), key=lambda axis: volume([axis]))
        return AllPairs(comp, points, sharing, depth, streamed) if volume(points) >= _LEAST_POINTS else None

    def cells(self, reads: list[Element], loop: Var | None) -> int:
        """How many cells of one tensor these reads span at a step of `loop`. 0 if they do not fit a tile."""
        long = set(self.comp.spatial + self.comp.reducing) - set(self.sharing)
        cells = 1
        for indices in zip(*(read.indices for read in reads)):
            forms = [linear(index) for index in indices]
            moving = [form.involving(long) for form in forms]
            ends = [end for form, part in zip(forms, moving) for end in bounds((form - part).expr())]
            is_linear = all(isinstance(atom, Var) for form in forms for atom in form.terms)
            if (
                not is_linear
                or any(part != moving[0] for part in moving)
                or max(ends) - min(ends) > _MOST_SPREAD
            ):
                return 0
            step = abs(moving[0].terms.get(loop, 0)) if loop is not None else 0
            cells *= max(int(max(ends) - min(ends)) + 1, step)
        return cells


def schedule_all_pairs(build: ScheduleBuilder, pairs: AllPairs) -> None:
    """Give each thread several points, and step through the terms a shared tile at a time."""
    comp, name = pairs.comp, pairs.comp.name
    tiles, held = _staged_tensors(build, pairs)
    points, length = volume(pairs.points), volume([pairs.depth])
    batch = [axis for axis in comp.spatial if axis not in pairs.points + pairs.sharing]
    point = max(reversed(pairs.points), key=lambda axis: volume([axis]))

    # A thread's points share its loads from the tile, if they fit its registers and leave enough blocks.
    row_bytes = max(sum(tiles.values()), 1)
    most_tile = min(powers_of_two(1, _MOST_TILE_BYTES // row_bytes)[-1], ceil_pow2(length))
    tile = build.choose("tile", powers_of_two(32, min(most_tile, 1024)), min(_TILE, most_tile))
    steps = math.ceil(length / tile)
    fitting = _MOST_HELD // (volume(pairs.sharing) + sum(held.values()) // 4)
    spare = volume(batch) * points * steps // (_THREADS * 4 * build.target.multiprocessors)
    most = max(min(fitting, 8, points // _THREADS, volume([point])), 1)
    items = build.choose("items", powers_of_two(1, most), powers_of_two(1, max(min(most, spare, 4), 1))[-1])
    threads = build.choose("threads", (64, 128, 256), _THREADS)
    blocks = volume(batch) * math.ceil(points / items / threads)
    wanted = min(ceil_pow2(_BLOCKS_TO_FILL * build.target.multiprocessors / blocks), steps)
    parts = build.choose("parts", powers_of_two(1, min(2 * wanted, steps)), powers_of_two(1, wanted)[-1])
    size = len(ir.postorder(comp.body)) * items * volume(pairs.sharing)
    unroll = min(powers_of_two(1, max(min(_MOST_UNROLLED_NODES // size, 4), 1))[-1], tile)
    build.note(
        f"{name} is a reduction over all pairs, as every result takes the same {volume(comp.reducing):,} "
        f"terms: a block loads {tile} at a time, and each thread uses them for {items} of the points."
    )

    [point_loop, depth], sharing = build.loops(name, [point, pairs.depth]), build.loops(name, pairs.sharing)
    others = build.loops(name, [axis for axis in comp.reducing if axis is not pairs.depth])
    item = build.split_as(point_loop, items, "item", "unroll")
    turn = build.split_as(depth, unroll, "turn", "unroll")
    term = build.split(depth, tile // unroll, "term")
    part = build.split_as(depth, parts, "part", "blockIdx.y")
    outer, own = build.loops(name, batch), build.loops(name, pairs.points)
    inner = [*others, depth, term, *turn, *item, *sharing]
    build.reorder(*outer, *own, *part, *inner)
    block = build.fuse(own, "point")
    [thread] = build.split_as(block, threads, "thread", "threadIdx.x")
    build.grid([*outer, block], [*part, thread, *inner])
    for loop in sharing:
        build.take("unroll", loop)
    for tensor in tiles:
        build.take("stage", tensor, "shared", at=depth)
    for tensor in held:
        build.take("stage", tensor, "local", at=thread)


def _staged_tensors(build: ScheduleBuilder, pairs: AllPairs) -> tuple[dict[str, int], dict[str, int]]:
    """The tensors for shared tiles and for registers, with their bytes for one term or point.

    Where points and terms come from one tensor, the terms' reads get an alias.
    """
    comp, in_terms = pairs.comp, {read.buffer for read in term_reads(pairs.comp)}
    tiles, held = {}, {}
    for tensor, reads in comp.reads_of.items():
        streamed = [read for read in reads if read in pairs.streamed]
        fixed = [read for read in reads if read not in pairs.streamed]
        cells = pairs.cells(streamed, pairs.depth) if streamed else 0
        if cells and all(pairs.depth in read.variables for read in streamed):
            tiles[_aliased(build, comp, tensor) if fixed else tensor.name] = cells * tensor.dtype.itemsize
        elif streamed:
            continue
        if fixed and tensor in in_terms and (cells := pairs.cells(fixed, None)):
            held[tensor.name] = cells * max(tensor.dtype.itemsize, 4)
    return tiles, held


def _aliased(build: ScheduleBuilder, comp: Computation, tensor: Buffer) -> str:
    """Give one new name to the reads of a tensor that change with the term."""
    state = build.schedule.state
    nest, name = state.nests[comp.name], fresh_name(f"{tensor.name}_terms", state.names)
    [body] = state.expanded([nest.tensor.body])
    reads = [read for read in ir.loads(body) if read.buffer is tensor]
    for place, read in reversed(list(enumerate(reads))):
        if not read.variables.isdisjoint(nest.reduction_axes):
            build.take("alias", tensor.name, name, place, comp.name)
    return name
