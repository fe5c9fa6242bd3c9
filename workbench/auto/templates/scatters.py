"""The template for a scatter's updates: plain stores, global atomics, or a private copy in shared memory."""

import math

from workbench import ir
from workbench.auto.analysis import Computation, is_symbolic, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import schedule_elementwise
from workbench.targets import WARP

_COPIES_BYTES = 32 * 1024  # of all a block's copies, which leaves room for several blocks
_LEAST_UPDATES = 4  # for each cell that a block clears and adds up
_THREADS, _TURNS = 512, 4


def schedule_scatter(build: ScheduleBuilder, comp: Computation, update: ir.Update) -> None:
    cells = math.prod(comp.buffer.static_shape or (math.inf,))
    fits = 0 < cells * comp.buffer.dtype.itemsize <= build.target.max_shared_bytes // 2
    may_privatize = (
        fits and build.may_stage and update.op != "set" and not update.is_distinct and comp.spatial
    )
    pays = (
        is_symbolic(comp.spatial)
        or volume(comp.spatial) >= _LEAST_UPDATES * cells * build.target.multiprocessors / 4
    )
    if may_privatize and build.choose("private", (False, True), pays):
        return _with_private_copies(build, comp, int(cells))
    if update.is_distinct:
        build.note(f"{comp.name} is updated by plain stores, as no two of its updates have one cell.")
    else:
        why = "its cells are too many for shared memory" if not fits else "each cell gets few updates"
        build.note(f"{comp.name} is updated by global atomics" + f", as {why}" * (update.op != "set") + ".")
    if comp.spatial:
        # Atomics are made one by one, so a warp's must lie side by side, and not a vector apart.
        is_run = not update.is_distinct and bool(update.cell) and not update.cell[-1].buffers
        schedule_elementwise(build, comp, 1 if is_run else vector_lanes(comp.main_reads, comp.spatial))


def _with_private_copies(build: ScheduleBuilder, comp: Computation, cells: int) -> None:
    """A fixed number of blocks stride over the updates, and each adds in its copy at the end."""
    widest, size = vector_lanes(comp.main_reads, comp.spatial), cells * comp.buffer.dtype.itemsize
    lanes = build.choose("lanes", powers_of_two(1, widest), widest)
    threads = build.choose("threads", powers_of_two(_THREADS // 4, 2 * _THREADS), _THREADS)
    most = powers_of_two(1, max(min(2 * _COPIES_BYTES // size, WARP), 1))[-1]
    copies = build.choose(
        "copies", powers_of_two(1, most), max(min(most, ceil_pow2(_COPIES_BYTES / size + 1) // 2), 1)
    )
    target, updates = build.target, math.inf if is_symbolic(comp.spatial) else volume(comp.spatial)
    resident = max(
        min(target.threads_per_multiprocessor // threads, target.max_shared_bytes // (size * copies)), 1
    )
    worthwhile = updates / max(_LEAST_UPDATES * cells, threads * lanes)
    waves = build.choose("resident", powers_of_two(1, resident), min(powers_of_two(1, resident)[-1], 2))
    blocks = max(int(min(waves * target.multiprocessors, worthwhile)), 1)
    turns = _TURNS if updates >= _TURNS * blocks * threads * lanes else 1

    loop = build.fuse(build.loops(comp.name, comp.spatial), "update")
    lane = build.split_as(loop, lanes, "lane", "vectorize")
    thread = build.split_as(loop, threads, "thread", "threadIdx.x")
    turn = build.split_as(loop, turns, "turn", "unroll")
    block = build.split(loop, blocks, "block")
    build.take("bind", block, "blockIdx.x")
    build.reorder(block, *thread, loop, *turn, *lane)
    build.take("scatter", comp.name, "shared", at=block, copies=copies)
    spread = f", {copies} times over so that a warp's lanes seldom meet" * (copies > 1)
    build.note(
        f"{comp.name} has few cells, so each of {blocks} blocks updates its own in shared memory{spread}."
    )
