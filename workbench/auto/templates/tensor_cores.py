"""The schedule for contractions of 16-bit floats."""

from __future__ import annotations

from workbench.auto.analysis import power_above, powers
from workbench.auto.editor import Editor
from workbench.auto.templates.contractions import Contraction, choose_tiling, outer_loops
from workbench.targets import Target


def schedule_tensor_cores(edit: Editor, job: Contraction, target: Target) -> None:
    """Each warp keeps a tile of results as fragments. Swizzled tiles spare ldmatrix bank conflicts."""
    shape = job.shape
    narrow = shape.buffer.dtype.itemsize < 4 or job.column is not shape.spatial[-1]
    tiling = choose_tiling(edit, job, target, [16, 32, 64], 64, shape.buffer.dtype.itemsize)
    states = job.accumulators
    high = edit.choose("warp_rows", powers(32, min(tiling.rows, 64)), min(max(tiling.rows // 2, 16), 64))
    most = min(tiling.columns, 64 // power_above(states))
    wide = edit.choose("warp_columns", powers(32, most), min(max(tiling.columns // 2, 16), most))

    row, column, depth = edit.loops(shape.name, [job.row, job.column, job.depth])
    fragment = [edit.peel(loop, 16, letter) for loop, letter in ((row, "m"), (column, "n"), (depth, "k16"))]
    fragments = [*edit.maybe_peel(row, high // 16, "i_fragment", "unroll")]
    fragments += edit.maybe_peel(column, wide // 16, "j_fragment", "unroll")
    warps = edit.maybe_peel(row, tiling.rows // high, "i_warp", "threadIdx.z")
    warps += edit.maybe_peel(column, tiling.columns // wide, "j_warp", "threadIdx.y")
    group = edit.maybe_peel(depth, tiling.depth // 16, "group", "unroll")
    tiles, part, steps, window = outer_loops(edit, job, tiling)
    block = edit.grid(tiles, [*part, *warps, *steps, *window, *group, *fragments, *fragment])
    edit.take("tensorize", *fragment)
    for each in job.operands:
        edit.take("stage", each.buffer.name, "shared", at=steps[-1], swizzle=True, buffers=tiling.buffers)
    if narrow and not part:  # a lane's pair of results is too short for a full sector
        edit.take("stage", shape.name, "shared", at=block, pad=8)
