"""The template for contractions on the ordinary cores: each thread keeps a tile of results in registers."""

import math
from typing import Any

from workbench.auto.analysis import most_lanes
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.contractions import Contraction, Tiling, choose_tiling, outer_loops
from workbench.ir import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    UINT8,
    Apply,
    Element,
    Reduce,
    Var,
    is_tf32,
    matrix_instruction,
)


def _choose_thread_tile(
    build: ScheduleBuilder, contraction: Contraction, tiling: Tiling, transposed: bool
) -> tuple[int, int]:
    """The rows and columns of one thread's results. A warp covers 4 x 8 such tiles."""
    # Accumulators must fit in registers. A block has 128 or 256 threads by default, and at most 512.
    results = tiling.rows * tiling.columns
    is_light = len(contraction.reductions) == 1 and contraction.computation.buffer.dtype.itemsize <= 4
    most = 128 if is_light else 32
    usual = min(max(results // (128 if transposed else 256), 16), most)
    heights = powers_of_two(4, min(tiling.rows // 4, 16, most // 4))
    height = build.choose("thread_rows", heights, min(ceil_pow2(math.sqrt(usual)), heights[-1]))
    widths = powers_of_two(4, min(tiling.columns // 8, 16))
    widths = [w for w in widths if max(results / 512, usual / 2) <= w * height <= most] or widths[-1:]
    return height, build.choose("thread_columns", widths, min(widths, key=lambda w: abs(w * height - usual)))


def _why_not_tensor_cores(build: ScheduleBuilder, contraction: Contraction) -> str:
    terms = [total.term[-1] for total in contraction.reductions]
    is_rounded = any(is_tf32(factor) for term in terms for factor in term.operands)
    narrow = [read.dtype for read in contraction.operands if read.dtype in (FLOAT16, BFLOAT16)]
    if all(read.dtype in (INT8, UINT8) for read in contraction.operands) and terms[0].dtype.is_integer:
        narrow = [contraction.operands[0].dtype]
    if not (narrow or is_rounded):
        return ""
    if not matrix_instruction(narrow[0] if narrow else FLOAT32, build.target.capability):
        return f", as the {build.target.name} has no tensor-core instruction for it"
    if narrow and narrow[0].is_integer:
        return ", as tensor cores only sum plain products of 8-bit integers, and in int32"
    if not narrow:
        return ", as TF32 needs each term to be the product of two results of wb.tf32, and no more"
    return f", as tensor cores only sum plain products of a row's and a column's {narrow[0]} value"


def _is_sum_of_products(total: Reduce) -> bool:
    match total.term:
        case (Apply("mul", factors),) if total.reducer.name == "sum":
            return any(isinstance(factor, Apply) and factor.op == "mul" for factor in factors)
    return False


def schedule_register_tiles(build: ScheduleBuilder, contraction: Contraction) -> None:
    """Tile for the block, the warp and the thread, and stage operands in shared memory, then in registers."""
    operands = contraction.operands
    lanes = min(most_lanes(operands), 4)
    why = _why_not_tensor_cores(build, contraction)
    build.note(f"{contraction.describe()}. Each thread keeps a tile of results{why}.")
    if len(operands) > 2 and all(map(_is_sum_of_products, contraction.reductions)):
        build.note(
            f"Its terms multiply {len(operands)} tensors, in the order written. It would be faster with"
            " parentheses around all that a row reads, and around all that a column reads."
        )

    def result_axis(operand: Element) -> Var:
        return contraction.column if contraction.column in operand.variables else contraction.row

    # Transposing a tile on the way in takes narrow copies, but lets threads read vectors along their results.
    crossing = [read for read in operands if result_axis(read) in read.indices[:-1]]
    has_words = all(read.dtype.itemsize == 4 for read in crossing)
    pays = build.target.has_async_copy and has_words
    transposed = crossing if crossing and build.choose("turn_tiles", (False, True), pays) else []
    tiling = choose_tiling(build, contraction, [4, 8, 16, 32], 8 if transposed else 16)
    height, width = _choose_thread_tile(build, contraction, tiling, bool(transposed))

    def vector(axis: Var, count: int) -> int:
        """How many of a thread's results along the axis are adjacent, so that it loads vectors for them."""
        followers = [read for read in operands if axis in read.variables]
        is_contiguous = all(read.indices[-1] is axis or read in transposed for read in followers)
        return min(lanes, count) if is_contiguous else 1

    name = contraction.computation.name
    row, column, depth = build.loops(name, [contraction.row, contraction.column, contraction.depth])
    sides = []
    for loop, letter, gpu_axis, run, count, threads, tile in (
        (row, "i", "threadIdx.y", vector(contraction.row, height), height, 4, tiling.rows),
        (column, "j", "threadIdx.x", vector(contraction.column, width), width, 8, tiling.columns),
    ):
        near = build.split_as(loop, run, f"{letter}_near", "unroll")
        thread = build.split_as(loop, threads, f"{letter}_thread", gpu_axis)
        far = build.split_as(loop, count // run, f"{letter}_far", "unroll")
        sides.append((build.split(loop, tile // (count * threads), f"{letter}_warp"), thread, far + near))
    along_depth = {read for read in operands if read.indices[-1] is contraction.depth} - set(transposed)
    term = build.split_as(depth, lanes if along_depth else 1, "term", "unroll")
    group = build.split(depth, tiling.depth // (lanes if along_depth else 1), "group")
    tiles, part, steps = outer_loops(build, contraction, tiling)
    build.take("unroll", group)

    (row_warp, row_thread, rows), (column_warp, column_thread, columns) = sides
    lane_loops = [*row_thread, *column_thread]
    serial = [*steps, group, *term, *rows, *columns]
    build.grid(tiles, [*part, row_warp, column_warp, *lane_loops, *serial])
    build.take("bind", build.fuse([row_warp, column_warp], "warp"), "threadIdx.z")
    build.take("stage", name, "local", at=lane_loops[-1])
    for read in operands:
        options: dict[str, Any] = {"swizzle": True} if read in along_depth else {}  # read down its columns
        if read in transposed:
            order = sorted(range(len(read.indices)), key=lambda dim: read.indices[dim] is result_axis(read))
            options = {"layout": order, "pad": lanes, "width": 1}
        build.stage_operand(read.buffer.name, steps[-1], buffers=tiling.buffers, **options)
        innermost = [group, *([] if read in along_depth else term)][-1]
        build.take("stage", read.buffer.name, "local", at=innermost)
    # Two blocks of 256 threads leave each thread 128 registers, which is enough for 64 accumulators.
    threads_in_block = tiling.rows * tiling.columns // (height * width)
    if height * width <= 64 and threads_in_block == 256 and build.choose("two_blocks", (False, True), True):
        build.take("min_blocks", 2, name)
