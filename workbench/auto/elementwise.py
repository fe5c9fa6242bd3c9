"""Schedules for tensors whose elements are each one thread's work: maps, gathers, transposes and stencils."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from workbench.arith import known_factor, linear
from workbench.auto.editor import Editor
from workbench.auto.structure import (
    Shape,
    fastest_axis,
    is_symbolic,
    power_above,
    powers,
    volume,
    widest,
)
from workbench.ir import Buffer, Element, Expr, Var
from workbench.targets import WARP, WIDEST_ACCESS, Target

MOST_UNROLLED_TERMS = 64  # of a reduction that each thread does by itself
_BYTES_IN_FLIGHT = 32  # for each thread: with a full multiprocessor, enough to hide the memory's latency
_SECTOR_BYTES = 32
_MOST_WINDOW_CELLS = 128


def schedule_elementwise(edit: Editor, shape: Shape, target: Target, stages: bool) -> None:
    if not shape.spatial:
        return
    if stages and (crossing := _crossing(shape)):
        _through_shared_tiles(edit, shape, crossing, target)
    elif stages and (reused := _windows(shape)):
        _sliding_window(edit, shape, reused, target)
    else:
        _flat(edit, shape, target)


def _serial_terms(edit: Editor, shape: Shape) -> list[str]:
    loops = edit.loops(shape.name, shape.reducing)
    for loop in (
        loops if volume(shape.reducing) <= MOST_UNROLLED_TERMS and not is_symbolic(shape.reducing) else ()
    ):
        edit.take("unroll", loop)
    return loops


def _flat(edit: Editor, shape: Shape, target: Target) -> None:
    """Neighbouring threads take neighbouring vectors of the flattened tensor."""
    widest_lanes = widest(shape.streams, shape.spatial)
    lanes = edit.choose("lanes", powers(1, widest_lanes), widest_lanes)
    vectors = volume(shape.spatial) * (1024 if is_symbolic(shape.spatial) else 1) / lanes
    loaded = sum(each.dtype.itemsize for each in shape.streams if each is not shape.store) or 4
    wanted = power_above(_BYTES_IN_FLIGHT / (lanes * loaded * volume(shape.reducing)))
    spare = power_above(vectors / (4096 * target.multiprocessors))
    items = edit.choose("items", powers(1, min(8, 4 * spare)), min(wanted, spare, 8))
    most_threads = max(power_above(vectors / items), WARP)
    threads = edit.choose("threads", powers(64, min(1024, most_threads)), min(256, most_threads))

    loop = edit.fuse(edit.loops(shape.name, shape.spatial), "element")
    lane = edit.maybe_peel(loop, lanes, "lane", "vectorize")
    thread = edit.maybe_peel(loop, threads, "thread", "threadIdx.x")
    item = edit.maybe_peel(loop, items, "item", "unroll")
    edit.grid([loop], [*thread, *item, *_serial_terms(edit, shape), *lane])


def _run(element: Element, cells: int) -> dict[Var, int]:
    """The tile of the axes over which an access covers a run of at least `cells` neighbouring cells."""
    tile = {}
    for index in reversed(element.indices):
        for axis in sorted(index.variables, key=lambda var: (abs(linear(index).terms.get(var, 1)), var.name)):
            if axis.stop is not None and cells > 1:
                tile[axis] = cells if is_symbolic([axis]) else min(volume([axis]), cells)
                cells = power_above(cells / tile[axis])
    return tile


def _crossing(shape: Shape) -> list[Element]:
    """Large reads that run across the store's direction, so that a warp would touch a sector for each cell."""
    along_store = _run(shape.store, WARP)
    found = {}
    for read in shape.streams:
        run = _run(read, WARP)
        if (
            not run
            or not along_store
            or shape.reducing
            or read is shape.store
            or not shape.pattern(read.buffer)
        ):
            continue
        first = next(iter(along_store))
        whole_sectors = next(iter(run)) is first and run[first] * read.dtype.itemsize % _SECTOR_BYTES == 0
        apart = any(size > along_store.get(axis, 1) for axis, size in run.items())
        box = shape.tile_of(read.buffer, {**along_store, **run})
        if apart and first in read.variables and not whole_sectors and math.prod(box) <= 4 * WARP * WARP:
            found[read.buffer] = read
    return list(found.values())[:2]


def _through_shared_tiles(edit: Editor, shape: Shape, crossing: list[Element], target: Target) -> None:
    """A block reads a tile along the input's rows and writes it along the output's."""
    run_in = edit.choose("read_run", (32, 64, 128), 64 if crossing[0].dtype.itemsize < 4 else 32)
    run_out = edit.choose("write_run", (32, 64, 128), 32)
    tile = _run(shape.store, run_out)
    for read in crossing:
        tile.update({axis: max(size, tile.get(axis, 1)) for axis, size in _run(read, run_in).items()})
    for axis in reversed(shape.spatial):  # short axes alone would leave a block too little to do
        if math.prod(tile.values()) < WARP * WARP:
            tile[axis] = min(
                volume([axis]), tile.get(axis, 1) * power_above(WARP * WARP / math.prod(tile.values()))
            )
    tile = {axis: tile[axis] for axis in shape.spatial if tile.get(axis, 1) > 1}

    last = list(tile)[-1]
    straight = [each for each in shape.streams if all(each.buffer is not read.buffer for read in crossing)]
    widest_lanes = math.gcd(widest(straight or [shape.store], [last]), tile[last], 8)
    lanes = edit.choose("lanes", powers(1, widest_lanes), widest_lanes)
    vectors = power_above(math.prod(tile.values()) / lanes)
    threads = edit.choose("threads", powers(64, min(vectors, 512)), min(max(vectors * lanes // 8, WARP), 256))

    outer = edit.loops(shape.name, shape.spatial)
    inner = [
        edit.peel(loop, tile[axis], f"{axis.name}_tile")
        for axis, loop in zip(shape.spatial, outer)
        if axis in tile
    ]
    block = edit.grid(outer, inner)
    cell = edit.fuse(inner, "cell")
    edit.maybe_peel(cell, lanes, "lane", "vectorize")
    edit.maybe_peel(cell, threads, "thread", "threadIdx.x")
    edit.take("unroll", cell)
    for read in crossing:
        edit.take("stage", read.buffer.name, "shared", at=block, **_tile_options(shape, read, tile, lanes))


def _aligned_width(tensor: Buffer) -> int:
    """The most elements in one access with which every row starts aligned. A symbolic length is checked later."""
    row = tensor.shape[-1]
    unproved = len(tensor.shape) == 1 or row.variables
    return math.gcd(WIDEST_ACCESS // tensor.dtype.itemsize, 0 if unproved else known_factor(row))


def _tile_options(shape: Shape, read: Element, tile: dict[Var, int], lanes: int) -> dict[str, Any]:
    """The layout, padding and load width with the fewest bank conflicts for one warp's fill and its reads."""
    box, forms = shape.tile_of(read.buffer, tile), shape.pattern(read.buffer) or []
    threads = np.arange(WARP)
    position: dict[Expr, Any] = dict(
        zip(tile, np.unravel_index(threads * lanes % math.prod(tile.values()), list(tile.values())))
    )
    reading = [
        sum((abs(k) * position.get(axis, 0) for axis, k in form.terms.items()), 0 * threads) for form in forms
    ]
    most = math.gcd(_aligned_width(read.buffer), box[-1])
    as_read = tuple(range(len(box)))
    places = [
        max((place for place, axis in enumerate(shape.spatial) if axis in f.terms), default=-1) for f in forms
    ]
    as_written = tuple(sorted(as_read, key=places.__getitem__))

    def conflicts(cell: Sequence[Any], order: tuple[int, ...], pad: int) -> int:
        *slow, row = (box[dimension] for dimension in order)
        offsets = np.ravel_multi_index([cell[dimension] for dimension in order], [*slow, row + pad])
        return int(np.bincount(np.unique(offsets * read.dtype.itemsize // 4) % WARP).max())

    def cost(choice: tuple[tuple[int, ...], int, int]) -> tuple[int, int]:
        order, width, pad = choice
        filling = np.unravel_index(threads * width % math.prod(box), box)
        return conflicts(reading, order, pad) + conflicts(filling, order, pad) + (width < most), -width

    order, width, pad = min(product((as_read, as_written), powers(1, most), range(5)), key=cost)
    return {"pad": pad, "width": width} | ({} if order == as_read else {"layout": order})


def _windows(shape: Shape) -> list[Buffer]:
    """Tensors of which neighbouring results read some of the same cells."""
    found = []
    for tensor in dict.fromkeys(read.buffer for read in shape.streams if read is not shape.store):
        reads = [read for read in shape.reads if read.buffer is tensor]
        terms = {axis: volume([axis]) for axis in shape.reducing}
        slides = any(
            index.variables & set(terms) and index.variables & set(shape.spatial)
            for index in reads[0].indices
        )
        if (len(reads) > 1 or slides) and shape.pattern(tensor) and not is_symbolic(shape.reducing):
            follows = (
                fastest_axis(reads[0]) is shape.spatial[-1]
                or shape.spatial[-1] in reads[0].indices[-1].variables
            )
            if follows and math.prod(shape.tile_of(tensor, terms)) <= MOST_UNROLLED_TERMS:
                found.append(tensor)
    return (
        found if volume(shape.spatial[-1:]) >= WARP and volume(shape.reducing) <= MOST_UNROLLED_TERMS else []
    )


def _sliding_window(edit: Editor, shape: Shape, reused: list[Buffer], target: Target) -> None:
    """A thread takes a few rows of one vector, and keeps the window that they read in registers."""
    *slow, last = shape.spatial
    terms = {axis: volume([axis]) for axis in shape.reducing}
    others = [each for each in shape.streams if each.buffer not in reused]
    widest_lanes = min(widest([shape.store, *others], [last]), 4)
    strides = {tensor: abs((shape.pattern(tensor) or [])[-1].terms.get(last, 1)) for tensor in reused}
    for tensor, stride in strides.items():  # a thread's step along the row should be one aligned access
        widest_lanes = math.gcd(widest_lanes, max(_aligned_width(tensor) // power_above(stride), 1))
    lanes = edit.choose("lanes", powers(1, widest_lanes), widest_lanes)

    def fits(rows: int) -> bool:
        tile = {**terms, last: lanes, **({slow[-1]: rows} if slow else {})}
        return sum(math.prod(shape.tile_of(tensor, tile)) for tensor in reused) <= _MOST_WINDOW_CELLS

    spare = power_above(volume(shape.spatial) / (1024 * lanes * target.multiprocessors))
    heights = [rows for rows in powers(1, min(16, volume(slow[-1:]))) if rows == 1 or fits(rows)]
    rows = edit.choose("rows", heights, min(heights[-1], spare, 4 if lanes > 1 else 8))
    across = power_above(volume([last]) / lanes)
    threads = edit.choose("threads", powers(WARP, min(512, across)), min(128, across))
    deep = min(max(128 // threads, 1), power_above(volume(slow[-1:]) / rows))

    *outer, column = edit.loops(shape.name, shape.spatial)
    lane = edit.maybe_peel(column, lanes, "lane", "vectorize")
    thread = edit.peel(column, threads, "thread")
    edit.take("bind", thread, "threadIdx.x")
    row = edit.maybe_peel(outer[-1], rows, "row", "unroll") if outer else []
    band = edit.maybe_peel(outer[-1], deep, "band", "threadIdx.y") if outer else []
    edit.grid([*outer, column], [*band, thread, *row, *_serial_terms(edit, shape), *lane])
    for tensor, stride in strides.items():
        edit.take(
            "stage", tensor.name, "local", at=thread, width=math.gcd(lanes * stride, _aligned_width(tensor))
        )
