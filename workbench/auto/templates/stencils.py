"""Schedules for tensors whose neighbouring results read overlapping windows: stencils, filters, pooling."""

from __future__ import annotations

import math

from workbench.auto.analysis import (
    Shape,
    aligned_width,
    fastest_axis,
    is_symbolic,
    power_above,
    powers,
    volume,
    widest,
)
from workbench.auto.editor import Editor
from workbench.auto.templates.elementwise import MOST_UNROLLED_TERMS, serial_terms
from workbench.ir import Buffer, Element, Var
from workbench.targets import WARP, Target

_MOST_WINDOW_CELLS = 128
_STRETCH = 16  # terms of a long filter that a thread takes at a time
_LEAST_RESULTS = 1 << 16  # of a long filter; with fewer, threads must share each sum to fill the GPU


def _is_long(shape: Shape) -> bool:
    return volume(shape.reducing) > MOST_UNROLLED_TERMS


def _is_dense_filter(shape: Shape) -> bool:
    """Whether there are many results, and neighbours share most of their terms in every large input."""

    def slides(read: Element) -> bool:
        forms = shape.pattern(read.buffer) or []
        steps = [abs(step) for form in forms for step in form.terms.values()]
        moving = [form for form in forms if form.involving(shape.reducing[-1:]).terms]
        return max(steps, default=0) <= 2 and any(form.involving(shape.spatial).terms for form in moving)

    large = [read for read in shape.streams if read is not shape.store]
    return volume(shape.spatial) >= _LEAST_RESULTS and all(map(slides, large))


def _unrolled_terms(shape: Shape) -> dict[Var, int]:
    """The part of the filter whose window a thread holds at once."""
    if not _is_long(shape):
        return {axis: volume([axis]) for axis in shape.reducing}
    length = volume(shape.reducing[-1:])
    return {shape.reducing[-1]: length if length < 2 * _STRETCH else _STRETCH}


def windowed_tensors(shape: Shape) -> list[Buffer]:
    """Tensors of which neighbouring results read some of the same cells."""
    if volume(shape.spatial[-1:]) < WARP or (_is_long(shape) and not _is_dense_filter(shape)):
        return []
    found, terms = [], _unrolled_terms(shape)
    for tensor in dict.fromkeys(read.buffer for read in shape.streams if read is not shape.store):
        reads = shape.reads_of[tensor]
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
    return found


def schedule_stencil(edit: Editor, shape: Shape, reused: list[Buffer], target: Target) -> None:
    """A thread takes a few rows of one vector, and keeps the window that they read in registers."""
    *slow, last = shape.spatial
    terms = _unrolled_terms(shape)
    others = [each for each in shape.streams if each.buffer not in reused]
    widest_lanes = min(widest([shape.store, *others], [last]), 4)
    strides = {tensor: abs((shape.pattern(tensor) or [])[-1].terms.get(last, 1)) for tensor in reused}
    for tensor, stride in strides.items():  # a thread's step along the row should be one aligned access
        widest_lanes = math.gcd(widest_lanes, max(aligned_width(tensor) // power_above(stride), 1))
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
    if _is_long(shape):
        steps = edit.loops(shape.name, shape.reducing)
        unrolled = edit.maybe_peel(steps[-1], terms[shape.reducing[-1]], "tap", "unroll")
    else:
        steps, unrolled = [], serial_terms(edit, shape)
    edit.grid([*outer, column], [*band, thread, *steps, *row, *unrolled, *lane])
    site = [thread, *steps][-1]
    for tensor, stride in strides.items():
        edit.take(
            "stage", tensor.name, "local", at=site, width=math.gcd(lanes * stride, aligned_width(tensor))
        )
