"""The template for pooling by wide windows that do not overlap, in which several threads share a window.

With a window for each thread, neighbouring threads would read a sector or more apart, and so not coalesce.
"""

import math

from workbench.arith import linear
from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.windows import Window
from workbench.targets import WARP, WIDEST_ACCESS

_MOST_ROWS = 64  # of a window; a thread's loop over them is unrolled
_BYTES_IN_FLIGHT = 32  # that a thread should load at once


def wide_window(comp: Computation) -> Window | None:
    """The window of the main input, if its rows lie side by side and each is longer than one load."""
    if not comp.spatial or not comp.reducing or is_symbolic(comp.reducing) or not comp.main_reads:
        return None
    *rows, tap = comp.reducing
    for window in Window.all_of(comp):
        if window.tensor is comp.main_reads[0].buffer and window.forms[-1].terms.get(tap) == 1:
            taps, stride = volume([tap]), window.forms[-1].terms.get(comp.spatial[-1], 0)
            is_wide = stride * window.tensor.dtype.itemsize > WIDEST_ACCESS and 2 * stride > taps
            if (
                is_wide
                and taps * window.tensor.dtype.itemsize > WIDEST_ACCESS
                and taps <= 4 * WARP
                and volume(rows) <= _MOST_ROWS
            ):
                return window
    return None


def schedule_wide_windows(build: ScheduleBuilder, window: Window) -> None:
    """Lay a few threads along a window's row. Each goes down its own column, and they combine at the end."""
    comp, form = window.reader, window.forms[-1]
    *rows, tap = comp.reducing
    start = window.reader.reads_of[window.tensor][0].indices[-1]
    widest = math.gcd(window.alignment, volume([tap]), form.terms[comp.spatial[-1]], linear(start).constant)
    lanes = build.choose("lanes", powers_of_two(1, widest), widest)
    team = min(ceil_pow2(volume([tap]) / lanes), WARP)
    loaded = volume(rows) * lanes * window.tensor.dtype.itemsize
    items = build.choose("items", powers_of_two(1, 8), min(ceil_pow2(_BYTES_IN_FLIGHT / loaded), 8))
    threads = build.choose("threads", powers_of_two(64, 512), 256)
    build.note(
        f"{comp.name} pools {window.tensor.name} by wide windows, so {team} threads share each, to coalesce."
    )

    *steps, along = build.loops(comp.name, comp.reducing)
    lane = build.split_as(along, lanes, "lane", "vectorize")
    member = build.split_as(along, team, "member", "threadIdx.x")
    for loop in (*steps, along):
        build.take("unroll", loop)
    result = build.fuse(build.loops(comp.name, comp.spatial), "result")
    own = build.split_as(result, threads // team, "window", "threadIdx.y")
    item = build.split_as(result, items, "item", "unroll")
    build.grid([result], [*own, *member, *steps, along, *item, *lane])
