"""The schedule for contractions in which each thread keeps a tile of results in registers."""

from __future__ import annotations

import math
from typing import Any

from workbench.auto.analysis import most_lanes, power_above, powers
from workbench.auto.editor import Editor
from workbench.auto.templates.contractions import Contraction, Tiling, choose_tiling, outer_loops
from workbench.ir import Element, Var
from workbench.targets import Target


def _choose_thread_tile(edit: Editor, job: Contraction, tiling: Tiling, turned: bool) -> tuple[int, int]:
    """The rows and columns of one thread's results. A warp covers 4 x 8 such tiles."""
    results = tiling.rows * tiling.columns
    most = 128 if job.accumulators == 1 and job.shape.buffer.dtype.itemsize <= 4 else 32
    usual = min(max(results // (128 if turned else 256), 16), most)
    heights = powers(4, min(tiling.rows // 4, 16, most // 4))
    high = edit.choose("thread_rows", heights, min(power_above(math.sqrt(usual)), heights[-1]))
    widths = powers(4, min(tiling.columns // 8, 16))
    widths = [each for each in widths if max(results / 512, usual / 2) <= each * high <= most] or widths[-1:]
    return high, edit.choose("thread_columns", widths, min(widths, key=lambda each: abs(each * high - usual)))


def schedule_register_tiles(edit: Editor, job: Contraction, target: Target) -> None:
    """A value that a thread loads serves a whole row or column of its results."""
    lanes = min(most_lanes(job.operands), 4)

    def side(operand: Element) -> Var:
        return job.column if job.column in operand.variables else job.row

    # Turning a tile as it is filled takes narrow copies, but threads then read vectors along their results.
    crossing = [each for each in job.operands if side(each) in each.indices[:-1]]
    pays = target.has_async_copy and not job.window and all(each.dtype.itemsize == 4 for each in crossing)
    turned = crossing if crossing and edit.choose("turn_tiles", (False, True), pays) else []
    tiling = choose_tiling(edit, job, target, [4, 8, 16, 32], 8 if turned or job.window else 16)
    high, wide = _choose_thread_tile(edit, job, tiling, bool(turned))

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
    threads_in_block = tiling.rows * tiling.columns // (high * wide)
    if high * wide <= 64 and threads_in_block == 256 and edit.choose("two_blocks", (False, True), True):
        edit.take("min_blocks", 2, name)
