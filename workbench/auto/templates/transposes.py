"""Schedules for tensors that read an input across its rows: transposes and other permutations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from workbench.arith import known_factor, linear
from workbench.auto.analysis import (
    Shape,
    aligned_width,
    is_symbolic,
    power_above,
    powers,
    volume,
    widest,
)
from workbench.auto.editor import Editor
from workbench.ir import Element, Expr, Var
from workbench.targets import WARP

_SECTOR_BYTES = 32


def _run(element: Element, cells: int) -> dict[Var, int]:
    """The tile of the axes over which an access covers a run of at least `cells` neighbouring cells."""
    tile = {}
    for index in reversed(element.indices):
        for axis in sorted(index.variables, key=lambda var: (abs(linear(index).terms.get(var, 1)), var.name)):
            if axis.stop is not None and cells > 1:
                tile[axis] = cells if is_symbolic([axis]) else min(volume([axis]), cells)
                cells = power_above(cells / tile[axis])
    return tile


def crossing_reads(shape: Shape) -> list[Element]:
    """Large reads that run across the store, so that a warp would touch a sector for each cell."""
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


def schedule_transpose(edit: Editor, shape: Shape, crossing: list[Element]) -> None:
    """A block reads a tile along the input's rows and writes it along the output's."""
    run_in = edit.choose("read_run", (32, 64, 128), 64 if crossing[0].dtype.itemsize < 4 else 32)
    # Two blocks each write a part of a sector where rows are not aligned, so long runs have fewer such seams.
    has_seams = known_factor(shape.buffer.shape[-1]) * shape.buffer.dtype.itemsize % _SECTOR_BYTES != 0
    has_seams = has_seams and volume(shape.spatial[-1:]) >= 512 and not is_symbolic(shape.spatial[-1:])
    run_out = edit.choose(
        "write_run", powers(32, min(8192 // run_in, 256)), 128 if has_seams and run_in < 128 else 32
    )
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
    threads = edit.choose(
        "threads",
        powers(max(vectors // 32, 64), min(vectors, 1024)),
        min(max(vectors * lanes // 8, WARP), 512),
    )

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
    most = math.gcd(aligned_width(read.buffer), box[-1])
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
