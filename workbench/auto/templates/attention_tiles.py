"""The template for attention, as FlashAttention-2 tiles it.

A block keeps a tile of queries, and steps through tiles of keys and values. In each step it computes the
scores, and adds their exponentials times the values to its results. With few queries, as in decoding, several
blocks share the keys (split-K).
"""

import math
from dataclasses import dataclass
from typing import TypeGuard

from workbench import ir
from workbench.auto.analysis import Computation, is_symbolic, most_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.attention import Attention
from workbench.auto.templates.warpgroup_tiles import ROWS, chooses_wgmma, copies_in_bulk
from workbench.auto.typical_sizes import expected_sizes
from workbench.targets import WIDEST_ACCESS

_WARPS, _ACCUMULATORS = 4, 128  # of a block, and of a thread on tensor cores
_LANES, _THREADS = 8, 128  # on ordinary cores: along a row of results, and in a block
_TOGETHER = 8  # keys for which such a thread rescales its results once
_WIDEST_WGMMA = 256
_LEAST_STEPS = 4  # of a block in split-K
_BLOCKS_EACH = 16  # for a multiprocessor, when blocks with few queries have unequal numbers of keys


@dataclass(frozen=True, slots=True)
class _Tiles:
    rows: int
    keys: int
    buffers: int


def schedule_attention(build: ScheduleBuilder, attention: Attention, scores: Computation) -> None:
    comp = attention.computation
    on_cores = attention.suits_tensor_cores(build.target)
    where = (
        "Both products run on tensor cores, and the scores pass between them in registers"
        if on_cores
        else "The products run on ordinary cores, and the scores pass between them in shared memory"
    )
    why = "" if on_cores else f", as {_why_not_tensor_cores(build, attention)}"
    build.note(f"{comp.name} is attention over {attention.key.stop} keys. {where}{why}.")
    mma = ir.matrix_instruction(attention.rounds_to) if on_cores and attention.rounds_to else None
    if (
        mma
        and volume([attention.column]) <= _WIDEST_WGMMA
        and chooses_wgmma(build, mma, volume(attention.row), list(filter(_is_read, attention.operands)))
    ):
        _on_warpgroups(build, attention, scores)
    else:
        (_on_tensor_cores if on_cores else _on_ordinary_cores)(build, attention, scores)


def _why_not_tensor_cores(build: ScheduleBuilder, attention: Attention) -> str:
    if not attention.row:
        return "each query has keys of its own"
    if attention.rounds_to and not ir.matrix_instruction(attention.rounds_to, build.target.capability):
        return f"the {build.target.name} has no tensor-core instruction for {attention.rounds_to}"
    if attention.values.dtype is ir.FLOAT64 and attention.product.dtype is not ir.FLOAT64:
        return "the scores become float64. A NumPy number such as np.sqrt(d) does that, and d ** 0.5 does not"
    return "the queries, keys, weights and values are not all float16, or all bfloat16"


def _on_tensor_cores(build: ScheduleBuilder, attention: Attention, scores: Computation) -> None:
    """Each warp has rows of its own. With too few rows for that, each has columns, and repeats the scores."""
    name, size, queries = attention.computation.name, 16, volume(attention.row)
    panels = math.ceil(volume([attention.column]) / size)
    tallest = max(
        min(_ACCUMULATORS * 2 // ceil_pow2(panels * size) * size, 32, ceil_pow2(queries / _WARPS)), size
    )
    fills = _tile_count(attention, tallest * _WARPS) >= 2 * build.target.multiprocessors
    height = build.choose("warp_rows", powers_of_two(size, tallest), tallest if fills else size)
    most = min(ceil_pow2(queries / height), 2 * _WARPS)
    warps = build.choose("warps", powers_of_two(min(most, 2), most), min(most, _WARPS))
    spare = (_WARPS + 1) // warps if warps * height >= queries else 1
    across = max(count for count in range(1, max(spare, 1) + 1) if panels % count == 0)
    tiles = _choose_tiles(build, attention, height * warps, 64, size)

    row, column, key = build.loops(name, [*attention.row, attention.column, attention.key])
    fragment = [build.split(row, size, "m"), build.split(column, size, "n"), build.split(key, size, "k16")]
    fragments = build.split_as(row, height // size, "i_fragment", "unroll")
    fragments += build.split_as(column, panels // across, "j_fragment", "unroll")
    own = build.split_as(row, warps, "i_warp", "threadIdx.y")
    if across > 1:
        build.take("bind", column, "threadIdx.z")
    group = build.split_as(key, tiles.keys // size, "group", "unroll")
    part = _split_keys(build, attention, tiles, key)
    outer = [*build.loops(name, attention.batch), row]
    block = build.grid(outer, [*part, *own, column, key, *group, *fragments, *fragment])
    build.take("tensorize", *fragment)

    build.take("compute_at", scores.name, key)
    *batch, row, column = build.loops(scores.name, scores.spatial)
    [depth] = build.loops(scores.name, scores.reducing)
    fragment = [build.split(row, size, "m"), build.split(column, size, "n"), build.split(depth, size, "k16")]
    build.reorder(*batch, depth, row, column, *fragment)
    for loop in (depth, row, column):
        build.take("unroll", loop)
    build.take("tensorize", *fragment)
    _stage_operands(build, attention, tiles, block, key)


def _on_warpgroups(build: ScheduleBuilder, attention: Attention, scores: Computation) -> None:
    """Each warpgroup has 64 rows of its own. While one takes exponentials, the other has the tensor cores."""
    name, size, queries = attention.computation.name, 16, volume(attention.row)
    build.note(f"{name} uses wgmma, with {ROWS} queries for each warpgroup.")
    width = math.ceil(volume([attention.column]) / size) * size
    most = min(math.ceil(queries / ROWS), 2 if width > ROWS else 3)
    fills = _tile_count(attention, 2 * ROWS) >= build.target.multiprocessors
    groups = build.choose("warpgroups", range(1, most + 1), min(most, 2 if fills else 1))
    # Scores, their rounded copies and the results all take registers.
    longest = 2 * ROWS if width <= _ACCUMULATORS else ROWS
    length, room = volume([attention.key]), build.target.max_shared_bytes

    def fits(keys: int, buffers: int) -> bool:
        return _shared_bytes(attention, _Tiles(groups * ROWS, keys, buffers)) <= room

    sizes = [keys for keys in powers_of_two(size, longest) if keys < 2 * length and fits(keys, 2)] or [size]
    keys = build.choose("tile_keys", sizes[-2:], sizes[-1])
    depths = [buffers for buffers in (2, 3, 4) if fits(keys, buffers)] or [1]
    tiles = _Tiles(groups * ROWS, keys, build.choose("buffers", depths, depths[0]))

    row, column, key = build.loops(name, [*attention.row, attention.column, attention.key])
    fragment = [build.split(row, ROWS, "m"), build.split(column, width, "n"), build.split(key, size, "k16")]
    own = build.split_as(row, groups, "warpgroup", "threadIdx.y")
    group = build.split_as(key, keys // size, "group", "unroll")
    part = _split_keys(build, attention, tiles, key)
    outer = [*build.loops(name, attention.batch), row]
    block = build.grid(outer, [*part, *own, column, key, *group, *fragment])
    build.take("tensorize", *fragment, instruction="wgmma")

    build.take("compute_at", scores.name, key)
    *batch, row, column = build.loops(scores.name, scores.spatial)
    [depth] = build.loops(scores.name, scores.reducing)
    fragment = [build.split(row, ROWS, "m"), build.split(column, keys, "n"), build.split(depth, size, "k16")]
    build.reorder(*batch, row, column, depth, *fragment)
    build.take("unroll", depth)
    build.take("tensorize", *fragment, instruction="wgmma")

    has_bulk = False
    for read, level in zip(attention.operands, (block, key, key)):
        if _is_read(read):
            options: dict[str, int] = {"buffers": tiles.buffers} if level == key else {}
            if copies_in_bulk(build, read.buffer):
                has_bulk = options["bulk"] = True
            build.stage_operand(read.buffer.name, level, swizzle=True, **options)
    if has_bulk and build.choose("producer", (False, True), True):
        build.take("specialize", name)


def _on_ordinary_cores(build: ScheduleBuilder, attention: Attention, scores: Computation) -> None:
    """A thread has a few rows of results. With too few rows for all threads, the others share the keys."""
    name, width, queries = attention.computation.name, volume([attention.column]), volume(attention.row)
    _, keys, values = attention.operands
    lanes = (
        min(most_lanes([values]), ceil_pow2(width / _LANES)) if _runs_along(values, attention.column) else 1
    )
    runs = math.ceil(width / _LANES / lanes)
    accumulators = _ACCUMULATORS * 2 // max(attention.product.dtype.itemsize, 4)
    tallest = min(max(accumulators // ceil_pow2(runs * lanes), 1), 4, ceil_pow2(queries))
    height = build.choose("thread_rows", powers_of_two(1, tallest), tallest)
    down = min(ceil_pow2(queries / height), _THREADS // _LANES)
    while down > 1 and _shared_bytes(attention, _Tiles(height * down, 16, 1)) > build.target.max_shared_bytes:
        down //= 2
    sharing = _THREADS // _LANES // down
    tiles = _choose_tiles(build, attention, height * down, 32 if sharing == 1 else 64, 16)

    *row, column, key = build.loops(name, [*attention.row, attention.column, attention.key])
    columns = build.split_as(column, lanes, "lane", "vectorize")
    threads = build.split_as(column, _LANES, "j_thread", "threadIdx.x")
    build.take("unroll", column)
    threads += [loop for own in row for loop in build.split_as(own, down, "i_thread", "threadIdx.y")]
    rows = [loop for own in row for loop in build.split_as(own, height, "i_far", "unroll")]
    together = min(tiles.keys // sharing, _TOGETHER)
    near = build.split_as(key, min(together, 4), "k_near", "vectorize")
    terms = build.split_as(key, together // min(together, 4), "term", "unroll")
    threads += build.split_as(key, sharing, "k_thread", "threadIdx.z")
    groups = tiles.keys // sharing // together
    group = [build.split(key, groups, "group")] if groups > 1 else []
    part = _split_keys(build, attention, tiles, key)
    outer = [*build.loops(name, attention.batch), *row]
    inner = [*part, *threads, key, *group, *terms, *rows, column, *near, *columns]
    if outer:
        block = build.grid(outer, inner)
    else:  # one query
        build.reorder(*inner)
        block = inner[0]
    build.take("stage", name, "local", at=threads[-1] if sharing == 1 else threads[-2])

    # The lanes take different keys. If the other threads do that, the lanes share each score's terms.
    build.take("compute_at", scores.name, key)
    *batch, column = build.loops(scores.name, scores.spatial)
    row = [batch.pop() for _ in attention.row]
    [depth] = build.loops(scores.name, scores.reducing)
    lanes = (
        min(most_lanes([keys]), ceil_pow2(volume([attention.depth]) / _LANES))
        if _runs_along(keys, attention.depth)
        else 1
    )
    terms = build.split_as(depth, lanes, "term", "unroll")
    threads = [loop for own in row for loop in build.split_as(own, down, "i_thread", "threadIdx.y")]
    threads += build.split_as(column, sharing, "k_thread", "threadIdx.z")
    threads += build.split_as(depth if sharing > 1 else column, _LANES, "lane", "threadIdx.x")
    build.reorder(*batch, *threads, depth, *row, column, *terms)
    for loop in (*row, column):
        build.take("unroll", loop)
    build.take("stage", scores.name, "shared", at=threads[0], pad=_LANES)
    _stage_operands(build, attention, tiles, block, key)
    for read in filter(_is_read, attention.operands[:2]):
        build.take("stage", read.buffer.name, "local", at=depth)


def _is_read(operand: ir.Element | None) -> TypeGuard[ir.Element]:
    return operand is not None


def _runs_along(operand: ir.Element | None, axis: ir.Var) -> TypeGuard[ir.Element]:
    return operand is not None and operand.indices[-1] is axis


def _tile_count(attention: Attention, rows: int) -> int:
    return volume(attention.batch) * math.ceil(volume(attention.row) / rows)


def _shared_bytes(attention: Attention, tiles: _Tiles) -> int:
    """About what the operands' tiles take, with their padding."""
    widths = [
        math.ceil(volume([axis]) / 32) * 32 for axis in (attention.depth, attention.depth, attention.column)
    ]
    query, key, value = (
        n * read.dtype.itemsize + WIDEST_ACCESS if _is_read(read) else 0
        for read, n in zip(attention.operands, widths)
    )
    return tiles.rows * query + tiles.keys * tiles.buffers * (key + value)


def _choose_tiles(build: ScheduleBuilder, attention: Attention, rows: int, usual: int, least: int) -> _Tiles:
    """The keys in a step, and the pipeline's depth. Where it can, the default leaves room for two blocks."""
    room, length = build.target.max_shared_bytes, volume([attention.key])
    has_scores = not attention.suits_tensor_cores(build.target)

    def fits(keys: int, buffers: int, share: float = 1) -> bool:
        scores = rows * (keys + _LANES) * attention.product.dtype.itemsize * has_scores
        return _shared_bytes(attention, _Tiles(rows, keys, buffers)) + scores <= room * share

    ahead = 1 + build.target.has_async_copy
    sizes = [n for n in powers_of_two(least, 2 * usual) if n < 2 * length and fits(n, 1)] or [least]
    modest = [n for n in sizes if n <= usual and fits(n, ahead, 1 / 2.05)]
    modest = (
        modest if modest and 2 * modest[-1] >= usual else [n for n in sizes if n <= usual and fits(n, ahead)]
    )
    keys = build.choose("tile_keys", sizes, (modest or sizes[:1])[-1])
    deepest = min(2 * ahead - 1, math.ceil(length / keys))
    depths = [n for n in range(1, deepest + 1) if fits(keys, n)] or [1]
    return _Tiles(rows, keys, build.choose("buffers", depths, min(ahead, depths[-1])))


def _split_keys(build: ScheduleBuilder, attention: Attention, tiles: _Tiles, key: str) -> list[str]:
    """Split-K. The parts take turns at the tiles, so that they share the live keys whatever the mask is."""
    blocks, steps = _tile_count(attention, tiles.rows), math.ceil(volume([attention.key]) / tiles.keys)
    is_known = not is_symbolic([attention.key]) or all(
        size.name in expected_sizes()
        for size in attention.key.stop.variables  # type: ignore[union-attr]
    )
    each = _BLOCKS_EACH if volume(attention.row) <= 16 else 1
    wanted = min(each * build.target.multiprocessors // blocks, steps // _LEAST_STEPS if is_known else 16)
    choices = powers_of_two(1, max(wanted, 1))
    parts = build.choose("parts", choices, choices[-1])
    if parts > 1:
        build.note(
            f"{attention.computation.name} has few queries, so {parts} blocks share their keys (split-K)."
        )
    return build.split_as(key, parts, "part", "blockIdx.y")


def _stage_operands(
    build: ScheduleBuilder, attention: Attention, tiles: _Tiles, block: str, step: str
) -> None:
    """Queries are copied once, and keys and values in each step.

    Padding starts the rows in different banks. A swizzle would too, but its addresses take many registers.
    """
    for read, level in zip(attention.operands, (block, step, step)):
        options = {"buffers": tiles.buffers} if level == step and tiles.buffers > 1 else {}
        if _is_read(read):
            build.stage_operand(read.buffer.name, level, pad=WIDEST_ACCESS // read.dtype.itemsize, **options)
