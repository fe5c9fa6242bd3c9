"""The template for contractions on Hopper's `wgmma`.

Each warpgroup keeps 64 or 128 rows of a block's results. A producer warp fills a ring of operand tiles by
bulk copies, and a persistent grid takes the tiles of results in an order that L2 can serve.
"""

import math
from collections.abc import Sequence
from itertools import product

from workbench import ir
from workbench.arith import bounds, simplify
from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.contractions import Contraction, Tiling, outer_loops
from workbench.auto.templates.elementwise import schedule_elementwise
from workbench.auto.templates.transposes import crossing_reads, schedule_transpose
from workbench.schedule.lowering.bulk_staging import fallback_note, view_of, why_no_tensor_map
from workbench.shared_layouts import SWIZZLES
from workbench.targets import WIDEST_ACCESS

ROWS = 64  # of one wgmma
_MOST_ACCUMULATORS = 128  # of a thread
_MOST_BUFFERS, _LEAST_BUFFERS = 6, 3
_BARRIER_BYTES = 2048  # set aside for mbarriers, and for the alignment of tiles
# Storing an operand and reading it back takes about as long as its products with this many results.
_LEAST_REUSE_TO_STORE, _MOST_GROWTH = 512, 4
_LEAST_STEPS = 16  # of a block in split-K
_WAVE_SIDE = 2048  # the rows of results in a band, so that one wave of blocks covers about a square


def chooses_wgmma(
    build: ScheduleBuilder, mma: ir.MatrixInstruction, rows: int, operands: Sequence[ir.Element]
) -> bool:
    """Offer `wgmma` where the GPU has it and there are rows for it.

    Once it is proven, it is the default for operands that come in bulk. Otherwise `mma.sync` is as quick.
    """
    if not build.target.has_wgmma or mma.a.type == "tf32" or 2 * rows <= ROWS:
        return False
    is_proven = {"wgmma", "bulk"} <= set(ir.PROVEN_INSTRUCTIONS)
    usual = "wgmma" if is_proven and not any(_why_no_bulk(build, read.buffer) for read in operands) else "mma"
    return bool(build.choose("instruction", ("mma", "wgmma"), usual) == "wgmma")


def _why_no_bulk(build: ScheduleBuilder, tensor: ir.Buffer) -> str | None:
    state, is_inlined = build.schedule.state, tensor.name in build.recomputed
    if is_inlined and not view_of(state, {**state.nests, **state.inlined}[tensor.name].tensor):
        return "it is computed as its tiles are filled"
    return why_no_tensor_map(tensor, is_view=is_inlined)


def copies_in_bulk(build: ScheduleBuilder, tensor: ir.Buffer) -> bool:
    """Whether bulk copies can move a tensor's tiles. If not, a note says why."""
    if why := _why_no_bulk(build, tensor):
        build.note(fallback_note(tensor, why))
    return not why


def _store_if_reused(build: ScheduleBuilder, contraction: Contraction, operand: ir.Element) -> None:
    """Give a computed operand a launch of its own, where that costs less than to do without bulk copies."""
    tensor, other = (
        operand.buffer,
        contraction.column if contraction.row in operand.variables else contraction.row,
    )
    if tensor.name not in build.recomputed or why_no_tensor_map(tensor) or not _why_no_bulk(build, tensor):
        return
    comp = Computation.of(build.schedule.state, tensor.name)
    sources = sum(volume(ir.variable("size", 0, n) for n in source.shape) for source in comp.reads_of)
    if volume([other]) >= _LEAST_REUSE_TO_STORE and volume(comp.spatial) <= _MOST_GROWTH * sources:
        build.note(f"For bulk copies, {tensor.name} is stored after all.")
        build.recomputed = set(build.recomputed) - {tensor.name}
        if crossing := crossing_reads(comp):
            schedule_transpose(build.without_knobs(), comp, crossing)
        else:
            schedule_elementwise(build.without_knobs(), comp)


def schedule_warpgroups(build: ScheduleBuilder, contraction: Contraction, mma: ir.MatrixInstruction) -> None:
    comp, k, target = contraction.computation, mma.shape[2], build.target
    build.note(f"{contraction.describe()}. It runs on wgmma, as its operands are {mma.operand_text}.")
    for read in contraction.operands:
        _store_if_reused(build, contraction, read)
    bulk = [read for read in contraction.operands if copies_in_bulk(build, read.buffer)]
    # Threads that fill tiles stop computing meanwhile, so a second block should cover for them.
    resident = 1 if len(bulk) == len(contraction.operands) else 2
    rows, columns = _choose_tile(build, contraction, resident)
    resident = 2 if rows == ROWS else resident  # and so should one for a warpgroup that is alone
    deepest = max(SWIZZLES) // mma.a.dtype.itemsize
    length = volume([contraction.depth])
    depths = [depth for depth in powers_of_two(k, 2 * deepest) if depth < 2 * length] or [k]

    # A lane's pair of 16-bit results is too short for a full sector, so those go through shared memory.
    is_narrow = comp.buffer.dtype.itemsize < 4 or contraction.column is not comp.spatial[-1]
    result_bytes = rows * (columns + WIDEST_ACCESS) * comp.buffer.dtype.itemsize
    room = target.max_shared_bytes - _BARRIER_BYTES
    is_staged = is_narrow and contraction.results_are_a_box and 3 * result_bytes < room

    def buffers_in(share: int, depth: int) -> int:
        return (room // share - result_bytes * is_staged) // contraction.tile_bytes(rows, columns, depth)

    depths = [depth for depth in depths if buffers_in(1, depth) >= 2] or depths[:1]
    wanted = _LEAST_BUFFERS if resident == 1 else 2
    modest = [depth for depth in depths if depth <= deepest and buffers_in(resident, depth) >= wanted]
    depth = build.choose("tile_depth", depths[-3:], (modest or depths[:1])[-1])
    most = max(min(buffers_in(1, depth), _MOST_BUFFERS), 1)
    usual = min(max(buffers_in(resident, depth), 2), most, 2 if contraction.computes_operand(build) else most)
    buffers = build.choose("buffers", range(min(2, most), most + 1), usual)
    tiles = contraction.tile_count(rows, columns)
    spare = min(target.multiprocessors // tiles, math.ceil(length / depth) // _LEAST_STEPS)
    splits = powers_of_two(1, max(spare, 1) if contraction.may_split else 1)
    tiling = Tiling(rows, columns, depth, buffers, build.choose("parts", splits, splits[-1]))

    row, column, step = build.loops(comp.name, [contraction.row, contraction.column, contraction.depth])
    fragment = [build.split(row, ROWS, "m"), build.split(column, columns, "n"), build.split(step, k, f"k{k}")]
    fragments = build.split_as(row, max(rows // (2 * ROWS), 1), "i_fragment", "unroll")
    groups = build.split_as(row, min(rows // ROWS, 2), "warpgroup", "threadIdx.y")
    within = build.split_as(step, depth // k, "group", "unroll")
    outer, part, steps = outer_loops(build, contraction, tiling)
    inner = [*part, *groups, *steps, *within, *fragments, *fragment]
    blocks = target.multiprocessors * (2 if buffers_in(2, depth) >= buffers and resident == 2 else 1)
    batch = [loop for loop in outer if loop not in (row, column)]
    build.reorder(*batch, row, column, *inner)
    tile = _lay_out_grid(build, contraction, tiling, batch, (row, column), blocks)

    build.take("tensorize", *fragment, instruction="wgmma")
    for read in contraction.operands:
        options = {"bulk": True} if read in bulk else {}
        build.stage_operand(read.buffer.name, steps[-1], swizzle=True, buffers=buffers, **options)
    if is_staged and not part:
        options = {"bulk": True} if copies_in_bulk(build, comp.buffer) else {}
        if ir.strip_bytes(_result_row(contraction, tiling) * comp.buffer.dtype.itemsize):
            options["swizzle"] = True
        build.take("stage", comp.name, "shared", at=tile, **options)
    if bulk and build.choose("producer", (False, True), True):
        build.take("specialize", comp.name)


def _result_row(contraction: Contraction, tiling: Tiling) -> int:
    """The length of the rows of a tile of results."""
    last, sides = (
        contraction.computation.store.indices[-1],
        {contraction.row: tiling.rows, contraction.column: tiling.columns},
    )
    tile = {
        var: ir.variable(var.name, 0, sides.get(var, 1)) for var in last.variables if var.role is ir.Role.LOOP
    }
    low, high = bounds(simplify(ir.substitute(last, tile)))
    return int(high - low + 1)


def _choose_tile(build: ScheduleBuilder, contraction: Contraction, resident: int) -> tuple[int, int]:
    """The rows and columns of a block's results. By default, those that end the last wave soonest."""
    most = _MOST_ACCUMULATORS * 4 * ROWS // ceil_pow2(len(contraction.reductions))  # for two warpgroups
    m, n = (ceil_pow2(volume([axis])) for axis in (contraction.row, contraction.column))
    widths = powers_of_two(min(max(n, 16), ROWS), min(max(n, 16), 256, most // (2 * ROWS)))
    heights = powers_of_two(ROWS, min(max(m, ROWS), 256, most // widths[0]))

    def cost(tile: tuple[int, int]) -> float:
        """Its products, and the loads of its operands, each of which takes about as long as 64 of those."""
        rows, columns = tile
        waves = math.ceil(contraction.tile_count(rows, columns) / build.target.multiprocessors)
        return waves * (rows * columns + ROWS * (rows + columns)) - columns / rows

    usual = min((tile for tile in product(heights, widths) if math.prod(tile) * resident <= most), key=cost)
    rows = build.choose("tile_rows", heights, usual[0])
    widths = [width for width in widths if rows * width <= most]
    return rows, build.choose("tile_columns", widths, min(usual[1], widths[-1]))


def _lay_out_grid(
    build: ScheduleBuilder,
    contraction: Contraction,
    tiling: Tiling,
    batch: list[str],
    sides: tuple[str, str],
    blocks: int,
) -> str:
    """Order the tiles and give them to blocks. Returns the loop whose body is one tile."""
    down, across = (
        math.ceil(volume([axis]) / side)
        for axis, side in ((contraction.row, tiling.rows), (contraction.column, tiling.columns))
    )
    has_waves = down * across > blocks and min(down, across) > 1
    bands = powers_of_two(1, min(down, 2 * _WAVE_SIDE // tiling.rows) if has_waves else 1)
    band = build.choose("band", [bands[0], *bands[-3:]], min(_WAVE_SIDE // tiling.rows, bands[-1]))
    tile = build.fuse([*batch, *([build.raster(*sides, band, "band")] if band > 1 else sides)], "tile")
    is_many = contraction.tile_count(tiling.rows, tiling.columns) > blocks
    is_many |= is_symbolic(contraction.computation.spatial)
    if tiling.parts == 1 and is_many and build.choose("persistent", (False, True), True):
        build.persistent(tile, blocks, "block")
    else:
        build.take("bind", tile, "blockIdx.x")
    return tile
