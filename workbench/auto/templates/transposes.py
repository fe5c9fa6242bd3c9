"""The template for transposes and other permutations, which read an input across its rows."""

import math
from itertools import product
from typing import Any

import numpy as np

from workbench.arith import known_factor, linear
from workbench.auto.analysis import Computation, aligned_width, is_symbolic, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.ir import Element, Expr, Var
from workbench.memory_system import BANK_BYTES, SECTOR, shared_counts
from workbench.targets import WARP
from workbench.wording import listed

_USUAL_TILE = WARP * WARP  # elements
_LARGEST_TILE = 8192  # elements: 32 KB of float32, so that several blocks share a multiprocessor
_MOST_PAD = 4
_BANDS = (1, 8, 32)  # rows of tiles


def _by_stride(element: Element) -> list[Var]:
    """The axes of an access, from the one along which it is contiguous."""
    axes = (
        axis
        for index in reversed(element.indices)
        for axis in sorted(index.variables, key=lambda var: (abs(linear(index).terms.get(var, 1)), var.name))
    )
    return [axis for axis in dict.fromkeys(axes) if axis.stop is not None]


def _part_of(axis: Var, size: int) -> int:
    """A tile's extent of about `size` along an axis. It divides a short one, so that every tile is full."""
    length = volume([axis])
    if is_symbolic([axis]) or length > 2 * WARP:
        return size if is_symbolic([axis]) else min(size, length)
    return next((n for n in range(min(size, length), 2 * size) if length % n == 0), size)


def _contiguous_tile(element: Element, length: int) -> dict[Var, int]:
    """The tile sizes, by axis, with which an access covers a run of about `length` adjacent elements."""
    tile = {}
    for axis in _by_stride(element):
        if length > 1:
            tile[axis] = _part_of(axis, length)
            length = ceil_pow2(length / tile[axis])
    return tile


def crossing_reads(comp: Computation) -> list[Element]:
    """Up to two large reads that run across the store's contiguous axis, so that they do not coalesce."""
    along_store = _contiguous_tile(comp.store, WARP)
    crossing = {}
    for read in () if comp.reducing else comp.main_reads:
        run = _contiguous_tile(read, WARP)
        if not run or not along_store or not comp.pattern(read.buffer):
            continue
        first = next(iter(along_store))
        whole_sectors = next(iter(run)) is first and run[first] * read.dtype.itemsize % SECTOR == 0
        apart = any(size > along_store.get(axis, 1) for axis, size in run.items())
        box = comp.tile_of(read.buffer, {**along_store, **run})
        is_in_order = (
            list(run) == [axis for axis in _by_stride(comp.store) if axis in read.variables][: len(run)]
        )
        if (
            apart
            and not is_in_order
            and first in read.variables
            and not whole_sectors
            and math.prod(box) <= 4 * _USUAL_TILE
        ):
            crossing[read.buffer] = read
    return list(crossing.values())[:2]


def schedule_transpose(build: ScheduleBuilder, comp: Computation, crossing: list[Element]) -> None:
    """Stage the `crossing` reads in shared memory, so that both the loads and the stores coalesce."""
    run_in = build.choose("read_run", (32, 64, 128), 64 if crossing[0].dtype.itemsize < 4 else 32)
    # In unaligned rows, two blocks share the sector at a tile's edge (a seam). Wider tiles have fewer seams.
    has_seams = known_factor(comp.buffer.shape[-1]) * comp.buffer.dtype.itemsize % SECTOR != 0
    has_seams = has_seams and volume(comp.spatial[-1:]) >= 512 and not is_symbolic(comp.spatial[-1:])
    runs_out = powers_of_two(32, min(_LARGEST_TILE // run_in, 256))
    run_out = build.choose("write_run", runs_out, 128 if has_seams and run_in < 128 else 32)
    tile = _contiguous_tile(comp.store, run_out)
    for read in crossing:
        tile |= {axis: max(size, tile.get(axis, 1)) for axis, size in _contiguous_tile(read, run_in).items()}
    # With 3 or 5 channels, a block of 3 or 5 times as many threads divides by them only once, not each turn.
    odd = next((size for size in tile.values() if size in (3, 5, 7)), 1)
    usual = _USUAL_TILE if odd == 1 else _USUAL_TILE * 4 // crossing[0].dtype.itemsize
    for axis in reversed(comp.spatial):  # short axes alone would leave a block too little to do
        if (size := math.prod(tile.values())) < usual:
            tile[axis] = _part_of(axis, tile.get(axis, 1) * ceil_pow2(usual / size))
    tile = {axis: tile[axis] for axis in comp.spatial if tile.get(axis, 1) > 1}

    row = (
        list(tile)[-2:]
        if odd > 1 and tile.get(comp.spatial[-1]) == odd == volume(comp.spatial[-1:])
        else list(tile)[-1:]
    )
    staged = {read.buffer for read in crossing}
    straight = [access for access in comp.main_accesses if access.buffer not in staged]
    widest_lanes = math.gcd(
        vector_lanes(straight or [comp.store], row),
        math.prod(tile[axis] for axis in row),
        8 if odd == 1 else max(4 // comp.buffer.dtype.itemsize, 1),
    )
    lanes = build.choose("lanes", powers_of_two(1, widest_lanes), widest_lanes)
    vectors = ceil_pow2(math.prod(tile.values()) / lanes / odd)
    # A thread moves 8 elements by default, and at most 32 vectors, as its loop is unrolled.
    most = 1024 // ceil_pow2(odd)
    counts = [
        odd * count
        for count in powers_of_two(max(vectors // 32, 64 if odd == 1 else WARP), min(vectors, most))
    ]
    threads = build.choose(
        "threads", counts, odd * min(max(vectors * (lanes if odd == 1 else 1) // 8, WARP), most // 2)
    )

    names = listed([read.buffer.name for read in crossing])
    build.note(f"{comp.name} reads across the rows of {names}, so a block turns a tile in shared memory.")
    outer = build.loops(comp.name, comp.spatial)
    loop_of = dict(zip(comp.spatial, outer))
    inner = [build.split(loop_of[axis], size, f"{axis.name}_tile") for axis, size in tile.items()]
    # Blocks that run together read short pieces of many rows. In bands, those pieces are longer.
    counts = [math.ceil(volume([axis]) / tile.get(axis, 1)) for axis in comp.spatial[-2:]]
    is_plane = len(counts) == 2 and min(counts) >= _BANDS[-1] and set(tile) == set(comp.spatial[-2:])
    if (band := build.choose("band", _BANDS if is_plane else (), 1)) > 1:
        build.reorder(*outer, *inner)
        outer[-2:] = [build.raster(outer[-2], outer[-1], band, "band")]
    block = build.grid(outer, inner)
    cell = build.fuse(inner, "cell")
    build.split_as(cell, lanes, "lane", "vectorize")
    build.split_as(cell, threads, "thread", "threadIdx.x")
    build.take("unroll", cell)
    for read in crossing:
        build.take("stage", read.buffer.name, "shared", at=block, **_tile_options(comp, read, tile, lanes))


def _tile_options(comp: Computation, read: Element, tile: dict[Var, int], lanes: int) -> dict[str, Any]:
    """The layout, padding and load width with the fewest bank conflicts for one warp's fill and its reads."""
    box, forms = comp.tile_of(read.buffer, tile), comp.pattern(read.buffer) or []
    threads = np.arange(WARP)
    first_lanes = np.unravel_index(threads * lanes % math.prod(tile.values()), list(tile.values()))
    position: dict[Expr, Any] = dict(zip(tile, first_lanes))
    reading = [sum((abs(k) * position.get(a, 0) for a, k in f.terms.items()), 0 * threads) for f in forms]
    most = math.gcd(aligned_width(read.buffer), box[-1])
    as_read = tuple(range(len(box)))
    places = [max((n for n, axis in enumerate(comp.spatial) if axis in f.terms), default=-1) for f in forms]
    as_written = tuple(sorted(as_read, key=places.__getitem__))

    def addresses(order: tuple[int, ...], width: int, pad: int) -> list[Any]:
        *slow, row = (box[dimension] for dimension in order)
        filling = np.unravel_index(threads * width % math.prod(box), box)
        indices = ([access[dimension] for dimension in order] for access in (reading, filling))
        return [np.ravel_multi_index(index, [*slow, row + pad]) * read.dtype.itemsize for index in indices]

    choices = list(product((as_read, as_written), powers_of_two(1, most), range(_MOST_PAD + 1)))
    counts = shared_counts(np.array([addresses(*choice) for choice in choices]), BANK_BYTES)
    wavefronts = dict(zip(choices, counts["wavefronts"].sum(-1)))
    # A narrower load than the rows allow counts as one more wavefront.
    order, width, pad = min(choices, key=lambda c: (wavefronts[c] + (c[1] < most), -c[1]))
    return {"pad": pad, "width": width} | ({} if order == as_read else {"layout": order})
