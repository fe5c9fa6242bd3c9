"""The template for contractions that run on the tensor cores, a warp at a time, with `mma.sync`."""

from workbench.auto.analysis import volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.contractions import (
    RESULT_PAD,
    USUAL_TILE,
    Contraction,
    choose_tiling,
    outer_loops,
)
from workbench.ir import MatrixInstruction

_FEW_ROWS = 32


def schedule_tensor_cores(build: ScheduleBuilder, contraction: Contraction, mma: MatrixInstruction) -> None:
    """Each warp keeps its results in mma fragments. Operand tiles are swizzled to avoid bank conflicts."""
    comp, (m, n, k) = contraction.computation, mma.shape
    n *= 2  # one ldmatrix loads the second operand of two instructions
    narrow = comp.buffer.dtype.itemsize < 4 or contraction.column is not comp.spatial[-1]
    build.note(f"{contraction.describe()}. It runs on tensor cores, as its operands are {mma.operand_text}.")
    # With few rows, computing an operand is most of the work: it needs many warps, and long runs to read.
    is_unpacking = contraction.computes_operand(build) and volume([contraction.row]) <= _FEW_ROWS
    deepest, widest = (8 * k, USUAL_TILE // 2) if is_unpacking else (4 * k, USUAL_TILE)
    tiling = choose_tiling(
        build, contraction, powers_of_two(k, deepest), deepest, comp.buffer.dtype.itemsize, widest
    )
    # By default 2 x 2 warps share the tile. A warp's 64 x 64 accumulators take 128 registers of each thread.
    most = min(tiling.rows, 64)
    height = build.choose("warp_rows", powers_of_two(32, most), min(max(tiling.rows // 2, m), most))
    most = min(tiling.columns, 64 // ceil_pow2(len(contraction.reductions)))
    width = build.choose(
        "warp_columns", powers_of_two(32, most), n if is_unpacking else min(max(tiling.columns // 2, n), most)
    )

    row, column, depth = build.loops(comp.name, [contraction.row, contraction.column, contraction.depth])
    fragment = [build.split(row, m, "m"), build.split(column, n, "n"), build.split(depth, k, f"k{k}")]
    fragments = build.split_as(row, height // m, "i_fragment", "unroll")
    fragments += build.split_as(column, width // n, "j_fragment", "unroll")
    warps = build.split_as(row, tiling.rows // height, "i_warp", "threadIdx.z")
    warps += build.split_as(column, tiling.columns // width, "j_warp", "threadIdx.y")
    group = build.split_as(depth, tiling.depth // k, "group", "unroll")
    tiles, part, steps = outer_loops(build, contraction, tiling)
    block = build.grid(tiles, [*part, *warps, *steps, *group, *fragments, *fragment])
    build.take("tensorize", *fragment)
    for read in contraction.operands:
        # Lanes load a float32 operand that runs across the depth one by one, 8 neighbours from each row.
        swizzle = 8 if read.dtype.itemsize == 4 and read.indices[-1] is not contraction.depth else True
        build.stage_operand(read.buffer.name, steps[-1], swizzle=swizzle, buffers=tiling.buffers)
    if (
        narrow and not part and contraction.results_are_a_box
    ):  # a lane's pair of results is too short for a full sector
        build.take("stage", comp.name, "shared", at=block, pad=RESULT_PAD)
