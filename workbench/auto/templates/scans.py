"""The template for scans, along rows or down columns."""

import math

from workbench import ir
from workbench.auto.analysis import Computation, fastest_axis, is_symbolic, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.schedule.reductions import non_unit
from workbench.schedule.scans import scans_in
from workbench.targets import WARP

_BLOCK, _SMALL_BLOCK = 256, 128
_HELD_BYTES = 128  # of one thread's items: enough loads in flight, and few enough registers
# For each multiprocessor. If a thread for each line gives fewer, several threads or blocks share a line.
_FULL_THREADS = 1024
_LINE_VECTORS = 8  # threads whose 16-byte loads cover one cache line


def schedule_scan(build: ScheduleBuilder, comp: Computation) -> None:
    scan = scans_in(comp.body)[0]
    others = [axis for axis in comp.spatial if axis is not scan.axis]
    accesses = [access for access in comp.main_accesses if scan.axis in access.variables]
    state_bytes = sum(part.dtype.itemsize for part in scan.reducer.old if part.dtype is not ir.BOOL) or 1
    most_items = powers_of_two(1, max(_HELD_BYTES // max(state_bytes, 4), 1))[-1]
    if non_unit(others) and fastest_axis(accesses[0]) is not scan.axis:
        _down_columns(build, comp, scan.axis, others, vector_lanes(accesses, others), most_items)
    else:  # a reversed scan's reads run downwards, and lowering turns its vectors round
        mirrored = {scan.axis: _mirror(scan.axis)}
        upwards = [x.buffer[tuple([ir.substitute(i, mirrored) for i in x.indices])] for x in accesses]
        lanes = min(max(vector_lanes([x], [scan.axis]) for x in pair) for pair in zip(accesses, upwards))
        if lanes == 1 and state_bytes > 4 and most_items >= 4:
            lanes, most_items = 2, most_items // 2  # half the exchanges are worth loads that lie apart
        divides = not scan.is_reversed or volume([scan.axis]) % lanes == 0
        _along_rows(build, comp, scan.axis, others, lanes if divides else 1, most_items)


def _mirror(axis: ir.Var) -> ir.Expr:
    assert axis.stop is not None
    return axis.stop - 1 - axis


def _along_rows(
    build: ScheduleBuilder,
    comp: Computation,
    axis: ir.Var,
    others: list[ir.Var],
    widest: int,
    most_items: int,
) -> None:
    """A group of threads takes a row, a tile at a time. With few rows, each tile gets a block."""
    lanes = build.choose("lanes", powers_of_two(1, widest), min(widest, most_items))
    loads, rows = math.ceil(volume([axis]) / lanes), volume(others)
    to_fill = _FULL_THREADS * build.target.multiprocessors / rows
    most = min(ceil_pow2(loads), 2 * _BLOCK)
    in_a_warp = min(ceil_pow2(loads / 2), WARP)  # which needs no barrier
    usual = min(max(in_a_warp, ceil_pow2(to_fill)), _BLOCK, most)
    threads = build.choose("threads", powers_of_two(max(usual // 4, 1), most), usual)
    most = min(ceil_pow2(loads / threads), max(2 * most_items // lanes, 1), 16)
    turns = build.choose("turns", powers_of_two(1, most), min(most, max(most_items // lanes, 1), 8))
    tiles = math.ceil(loads / threads / turns)
    may_share = (
        (tiles > 1 or is_symbolic([axis])) and rows <= build.target.max_grid[1] and not is_symbolic(others)
    )
    shares = may_share and build.choose("look_back", (False, True), tiles > 2 and to_fill > 2 * threads)

    [loop] = build.loops(comp.name, [axis])
    lane = build.split_as(loop, lanes, "lane", "vectorize")
    thread = build.split_as(loop, threads, "thread", "threadIdx.x")
    turn = build.split_as(loop, turns, "turn", "unroll")
    row = build.loops(comp.name, others)
    build.reorder(*row, loop, *turn, *thread, *lane)
    if row:
        block = build.fuse(row, "row")
        build.split_as(
            block,
            1 if shares else min(max(_SMALL_BLOCK // threads, 1), ceil_pow2(rows)),
            "team",
            "threadIdx.y",
        )
        build.take("bind", block, "blockIdx.y" if shares else "blockIdx.x")
    if shares:
        build.take("bind", loop, "blockIdx.x")
    build.note(
        f"{comp.name} is a scan along rows: {threads} threads take {lanes * turns} elements each at a time"
        + _sharing(shares)
    )


def _down_columns(
    build: ScheduleBuilder,
    comp: Computation,
    axis: ir.Var,
    others: list[ir.Var],
    widest: int,
    most_items: int,
) -> None:
    """Neighbouring threads take neighbouring columns. Few columns are shared by threads and blocks."""
    lanes = build.choose("lanes", powers_of_two(1, widest), min(widest, most_items))
    length, vectors = volume([axis]), math.ceil(volume(others) / lanes)
    most = min(ceil_pow2(length), max(2 * most_items // lanes, 1), 16)
    items = build.choose("items", powers_of_two(1, most), min(most, max(most_items // lanes, 1), 8))
    to_fill = ceil_pow2(_FULL_THREADS * build.target.multiprocessors / vectors / 2)
    across = min(ceil_pow2(vectors), _LINE_VECTORS if lanes > 1 else WARP)
    most = min(ceil_pow2(length / items), 2 * _BLOCK // across)
    threads = build.choose("threads", powers_of_two(1, most), min(to_fill, _BLOCK // across, most))
    columns = min(max(_BLOCK // threads, across), ceil_pow2(vectors))
    tiles = math.ceil(length / items / threads)
    is_tall = tiles > build.target.max_grid[1] or is_symbolic([axis])
    may_share = tiles > 1 and not (
        is_tall and (is_symbolic(others) or vectors > columns * build.target.max_grid[1])
    )
    shares = may_share and build.choose("look_back", (False, True), tiles > 2 and to_fill > threads)

    [loop], column = build.loops(comp.name, [axis]), build.loops(comp.name, others)
    build.reorder(*column, loop)
    block = build.fuse(column, "column")
    lane = build.split_as(block, lanes, "lane", "vectorize")
    beside = build.split_as(block, columns, "neighbour", "threadIdx.x")
    item = build.split_as(loop, items, "item", "unroll")
    thread = build.split_as(loop, threads, "thread", "threadIdx.y")
    build.reorder(block, *beside, loop, *thread, *item, *lane)
    build.take("bind", block, "blockIdx.y" if shares and is_tall else "blockIdx.x")
    if shares:
        build.take("bind", loop, "blockIdx.x" if is_tall else "blockIdx.y")
    build.note(
        f"{comp.name} is a scan down columns: {threads} threads take {items} elements of each at a time"
        + _sharing(shares)
    )


def _sharing(shares: bool) -> str:
    return ", and blocks share it by looking back, to fill the GPU." if shares else "."
