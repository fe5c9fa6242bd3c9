"""The schedule for contractions in which each thread keeps a tile of results in registers."""

from __future__ import annotations

from typing import Any

from workbench.auto.contractions import Contraction, choose_tiling, outer_loops
from workbench.auto.editor import Editor
from workbench.auto.structure import most_lanes, powers
from workbench.ir import Element, Var
from workbench.targets import Target


def schedule_register_tiles(edit: Editor, job: Contraction, target: Target) -> None:
    """A value that a thread loads serves a whole row or column of its results."""
    lanes = min(most_lanes(job.operands), 4)
    tiling = choose_tiling(edit, job, target, [4, 8, 16, 32], 0)
    states = job.accumulators
    most = 8 if states == 1 and job.shape.buffer.dtype.itemsize <= 4 else 4

    # A warp covers 4 x 8 threads' tiles: the squarer it is, the fewer distinct values it loads.
    heights = powers(4, min(tiling.rows // 4, 2 * most))
    high = edit.choose("thread_rows", heights, min(max(tiling.rows // 16, 4), most))
    results = tiling.rows * tiling.columns
    widths = powers(4, min(tiling.columns // 8, 2 * most))
    widths = [each for each in widths if results / 512 <= each * high <= 128] or widths[-1:]
    usual = min(max(tiling.columns // 16, 4), 8)
    wide = edit.choose("thread_columns", widths, min(widths, key=lambda each: abs(each - usual)))

    # Turning a tile as it is filled costs narrow copies, and lets threads read vectors of results' operands.
    def side(operand: Element) -> Var:
        return job.column if job.column in operand.variables else job.row

    crossing = [each for each in job.operands if side(each) in each.indices[:-1]]
    turned = crossing if crossing and edit.choose("turn_tiles", (False, True), False) else []

    def vector(axis: Var, count: int) -> int:
        """Neighbouring results for one thread, if the operands can be loaded as vectors along that axis."""
        followers = [each for each in job.operands if axis in each.variables]
        return (
            min(lanes, count) if all(each.indices[-1] is axis or each in turned for each in followers) else 1
        )

    name = job.shape.name
    row, column, depth = edit.loops(name, [job.row, job.column, job.depth])
    vectors = vector(job.row, high), vector(job.column, wide)
    sides = []
    for loop, letter, run, count, threads, tile in (
        (row, "i", vectors[0], high, 4, tiling.rows),
        (column, "j", vectors[1], wide, 8, tiling.columns),
    ):
        near = edit.maybe_peel(loop, run, f"{letter}_near", "unroll")
        thread = edit.maybe_peel(
            loop, threads, f"{letter}_thread", "threadIdx.y" if letter == "i" else "threadIdx.x"
        )
        far = edit.maybe_peel(loop, count // run, f"{letter}_far", "unroll")
        sides.append((edit.peel(loop, tile // (count * threads), f"{letter}_warp"), thread, far + near))
    along_depth = [each for each in job.operands if each.indices[-1] is job.depth and each not in turned]
    term = edit.maybe_peel(depth, lanes if along_depth else 1, "term", "unroll")
    group = edit.peel(depth, tiling.depth // (lanes if along_depth else 1), "group")
    tiles, part, steps, window = outer_loops(edit, job, tiling)
    for loop in [*window[-2:], *([] if window else [group])]:
        edit.take("unroll", loop)

    (row_warp, row_thread, rows), (column_warp, column_thread, columns) = sides
    lane_loops = [*row_thread, *column_thread]
    edit.grid(
        tiles, [*part, row_warp, column_warp, *lane_loops, *steps, group, *window, *term, *rows, *columns]
    )
    edit.take("bind", edit.fuse([row_warp, column_warp], "warp"), "threadIdx.z")
    edit.take("stage", name, "local", at=lane_loops[-1])
    for each in job.operands:
        options: dict[str, Any] = {"swizzle": True} if each in along_depth else {}  # read down its columns
        if each in turned:
            order = sorted(
                range(len(each.indices)), key=[index is side(each) for index in each.indices].__getitem__
            )
            options = {"layout": order, "pad": lanes, "width": 1}
        edit.take("stage", each.buffer.name, "shared", at=steps[-1], buffers=tiling.buffers, **options)
        innermost = [group, *window, *([] if each in along_depth else term)][-1]
        edit.take("stage", each.buffer.name, "local", at=innermost)
    if high * wide <= 64 and results == 256 * high * wide and edit.choose("two_blocks", (False, True), True):
        edit.take("min_blocks", 2, name)
