"""The template for stencils, filters and pooling, where neighbouring results read overlapping windows."""

import math

from workbench.auto.analysis import (
    Computation,
    aligned_width,
    fastest_axis,
    is_symbolic,
    vector_lanes,
    volume,
)
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import MOST_UNROLLED_TERMS, is_long, unroll_if_short
from workbench.ir import Buffer, Element, Var
from workbench.targets import WARP

_MOST_WINDOW_CELLS = 128  # in one thread's registers
_CHUNK = 16  # terms of a long filter that a thread takes at a time
_LEAST_RESULTS = 1 << 16  # of a long filter; with fewer, threads must share each sum to fill the GPU


def _is_dense_filter(comp: Computation) -> bool:
    """Whether there are many results, and neighbours share most of their terms in every large input."""

    def slides(read: Element) -> bool:
        forms = comp.pattern(read.buffer) or []
        steps = [abs(step) for form in forms for step in form.terms.values()]
        moving = [form for form in forms if form.involving(comp.reducing[-1:]).terms]
        return max(steps, default=0) <= 2 and any(form.involving(comp.spatial).terms for form in moving)

    return volume(comp.spatial) >= _LEAST_RESULTS and all(map(slides, comp.main_reads))


def _unrolled_terms(comp: Computation) -> dict[Var, int]:
    """For each reduction axis, how many terms are unrolled, so that a thread holds their window at once."""
    if not is_long(comp):
        return {axis: volume([axis]) for axis in comp.reducing}
    length = volume(comp.reducing[-1:])
    return {comp.reducing[-1]: length if length < 2 * _CHUNK else _CHUNK}


def windowed_tensors(comp: Computation) -> list[Buffer]:
    """The inputs whose windows overlap between neighbouring results, and fit in a thread's registers."""
    if volume(comp.spatial[-1:]) < WARP or (is_long(comp) and not _is_dense_filter(comp)):
        return []
    windowed, terms = [], _unrolled_terms(comp)
    for tensor in dict.fromkeys(read.buffer for read in comp.main_reads):
        reads = comp.reads_of[tensor]
        slides = any(i.variables & set(terms) and i.variables & set(comp.spatial) for i in reads[0].indices)
        if (len(reads) > 1 or slides) and comp.pattern(tensor) and not is_symbolic(comp.reducing):
            last = comp.spatial[-1]
            follows = fastest_axis(reads[0]) is last or last in reads[0].indices[-1].variables
            if follows and math.prod(comp.tile_of(tensor, terms)) <= MOST_UNROLLED_TERMS:
                windowed.append(tensor)
    return windowed


def schedule_stencil(build: ScheduleBuilder, comp: Computation, reused: list[Buffer]) -> None:
    """Give each thread a tile of a few rows by one vector, and stage the inputs it reads in registers."""
    *slow, last = comp.spatial
    terms = _unrolled_terms(comp)
    others = [access for access in comp.main_accesses if access.buffer not in reused]
    widest_lanes = min(vector_lanes([comp.store, *others], [last]), 4)
    strides = {tensor: abs((comp.pattern(tensor) or [])[-1].terms.get(last, 1)) for tensor in reused}
    for tensor, stride in strides.items():  # a thread's step along the row should be one aligned access
        widest_lanes = math.gcd(widest_lanes, max(aligned_width(tensor) // ceil_pow2(stride), 1))
    lanes = build.choose("lanes", powers_of_two(1, widest_lanes), widest_lanes)

    def fits(rows: int) -> bool:
        tile = {**terms, last: lanes, **({slow[-1]: rows} if slow else {})}
        return sum(math.prod(comp.tile_of(tensor, tile)) for tensor in reused) <= _MOST_WINDOW_CELLS

    # Threads take several rows only while each multiprocessor still gets 1,024 of them. A block has 128.
    spare = ceil_pow2(volume(comp.spatial) / (1024 * lanes * build.target.multiprocessors))
    heights = [rows for rows in powers_of_two(1, min(16, volume(slow[-1:]))) if rows == 1 or fits(rows)]
    rows = build.choose("rows", heights, min(heights[-1], spare, 4 if lanes > 1 else 8))
    across = ceil_pow2(volume([last]) / lanes)
    threads = build.choose("threads", powers_of_two(WARP, min(512, across)), min(128, across))
    bands = min(max(128 // threads, 1), ceil_pow2(volume(slow[-1:]) / rows))

    *outer, column = build.loops(comp.name, comp.spatial)
    lane = build.split_as(column, lanes, "lane", "vectorize")
    thread = build.split(column, threads, "thread")
    build.take("bind", thread, "threadIdx.x")
    row = build.split_as(outer[-1], rows, "row", "unroll") if outer else []
    band = build.split_as(outer[-1], bands, "band", "threadIdx.y") if outer else []
    if is_long(comp):
        steps = build.loops(comp.name, comp.reducing)
        unrolled = build.split_as(steps[-1], terms[comp.reducing[-1]], "tap", "unroll")
    else:
        steps, unrolled = [], unroll_if_short(build, comp)
    build.grid([*outer, column], [*band, thread, *steps, *row, *unrolled, *lane])
    for tensor, stride in strides.items():
        width = math.gcd(lanes * stride, aligned_width(tensor))
        build.take("stage", tensor.name, "local", at=[thread, *steps][-1], width=width)
