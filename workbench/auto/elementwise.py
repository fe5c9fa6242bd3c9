"""Schedules for tensors whose elements are each one thread's work: maps, gathers, transposes and stencils."""

from __future__ import annotations

import math

import numpy as np

from workbench.arith import known_factor, linear
from workbench.auto.editor import Editor
from workbench.auto.structure import (
    Shape,
    fastest_axis,
    is_symbolic,
    most_lanes,
    power_above,
    powers,
    volume,
    widest,
)
from workbench.ir import Buffer, Element, Var
from workbench.targets import WARP, Target

MOST_UNROLLED_TERMS = 64  # of a reduction that each thread does by itself
_BYTES_IN_FLIGHT = 32  # for each thread: with a full multiprocessor, enough to hide the memory's latency
_LINE_BYTES = 128
_MOST_TILE_BYTES = 40 * 1024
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
        run = _run(read, WARP // read.dtype.itemsize)
        apart = not set(run) <= set(along_store) and not read.variables.isdisjoint(along_store)
        in_order = list(run) == list(along_store)[: len(run)]
        if (
            read is not shape.store
            and apart
            and not in_order
            and not shape.reducing
            and shape.pattern(read.buffer)
        ):
            box = shape.tile_of(read.buffer, {**along_store, **_run(read, WARP)})
            if math.prod(box) <= 4 * WARP * WARP:
                found[read.buffer] = read
    return list(found.values())[:2]


def _through_shared_tiles(edit: Editor, shape: Shape, crossing: list[Element], target: Target) -> None:
    """A block reads a tile along the input's rows and writes it along the output's."""
    line = min(max(_LINE_BYTES // shape.buffer.dtype.itemsize, WARP), 64)
    run_in, run_out = (edit.choose(name, (32, 64, 128), line) for name in ("read_run", "write_run"))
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
    widest_lanes = math.gcd(widest(straight or [shape.store], [last]), tile[last], 4)
    lanes = edit.choose("lanes", powers(1, widest_lanes), widest_lanes)
    vectors = power_above(math.prod(tile.values()) / lanes)
    threads = edit.choose(
        "threads", powers(64, min(vectors, 512)), min(max(vectors // (8 // lanes), WARP), 256)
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
        pad, width = _padding(shape, read, tile, lanes)
        edit.take("stage", read.buffer.name, "shared", at=block, pad=pad, width=width)


def _padding(shape: Shape, read: Element, tile: dict[Var, int], lanes: int) -> tuple[int, int]:
    """The padding and load width with the fewest bank conflicts for one warp's fill and its reads."""
    box, itemsize = shape.tile_of(read.buffer, tile), read.dtype.itemsize
    cells = np.arange(WARP) * lanes % math.prod(tile.values())
    position = dict(zip(tile, np.unravel_index(cells, list(tile.values()))))
    forms = shape.pattern(read.buffer) or []
    reading = [
        sum(abs(k) * position.get(axis, 0 * cells) for axis, k in form.terms.items()) + 0 * cells
        for form in forms
    ]  # type: ignore[call-overload]
    row = read.buffer.shape[-1]
    most = math.gcd(most_lanes([read]), box[-1], 0 if row.variables else known_factor(row))

    def conflicts(cell: list[np.ndarray], pad: int) -> int:
        words = np.unique(np.ravel_multi_index(cell, [*box[:-1], box[-1] + pad]) * itemsize // 4)
        return int(np.bincount(words % WARP).max())

    def cost(choice: tuple[int, int]) -> tuple[int, int]:
        pad, width = choice
        filling = list(np.unravel_index(np.arange(WARP) * width % math.prod(box), box))
        return conflicts(reading, pad) + conflicts(filling, pad) + (width < most), -width

    return min(((pad, width) for width in powers(1, most) for pad in range(9)), key=cost)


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
    widest_lanes = min(widest([shape.store, *others], [last]), most_lanes(shape.streams), 4)
    for tensor in reused if len(shape.spatial) > 1 else ():
        widest_lanes = math.gcd(
            widest_lanes, 0 if tensor.shape[-1].variables else known_factor(tensor.shape[-1])
        )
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
    for tensor in reused:
        edit.take("stage", tensor.name, "local", at=thread, width=lanes)
