"""The template for results that each read several neighbouring cells: stencils, pooling, interleaved data.

A thread takes a small tile of results. It loads the cells that they read into registers, once and with wide
loads, and computes there what it needs of earlier stencils.
"""

import math

from workbench.auto.analysis import is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import unroll_if_short
from workbench.auto.templates.stencil_tiles import Stencil
from workbench.auto.windows import whole
from workbench.targets import WARP
from workbench.wording import counted, listed

_USUAL_THREADS = 128


def schedule_stencil(build: ScheduleBuilder, stencil: Stencil) -> None:
    """Give each thread a tile of a few rows by one vector, with the windows that it reads in registers."""
    comp = stencil.root
    lanes, heights = _choose_tile(build, stencil)
    loop_of = dict(zip(comp.spatial, build.loops(comp.name, comp.spatial)))
    outer = [loop for axis, loop in loop_of.items() if axis not in stencil.channels]
    vector = [build.split(outer[-1], lanes, "lane")] if lanes > 1 else []
    vector += [loop_of[axis] for axis in stencil.channels]
    rows: list[str] = []
    for axis, height, name in zip(stencil.slow_axes, heights, ("row", "plane")):
        if height > 1 and (period := stencil.periods.get(axis, 1)) > 1:
            outer.insert(outer.index(loop_of[axis]) + 1, build.split(loop_of[axis], period, "phase"))
        rows = build.split_as(loop_of[axis], height, name, "unroll") + rows
    steps, taps = [], build.loops(comp.name, comp.reducing)
    if stencil.terms == whole(comp.reducing):
        for loop in taps:
            build.take("unroll", loop)
    else:
        steps, taps = taps, build.split_as(taps[-1], stencil.terms[comp.reducing[-1]], "tap", "unroll")
    inner = [*steps, *rows, *taps]
    build.reorder(*outer, *inner, *vector)
    if vector:
        vector = [build.fuse(vector, "lanes")]
        build.take("vectorize", *vector)

    blocks, threads = _spread(build, outer, stencil, lanes)
    build.grid(blocks, [*threads, *inner, *vector])
    _place(build, stencil, lanes, [*threads, *steps][-1])


def _spread(
    build: ScheduleBuilder, outer: list[str], stencil: Stencil, lanes: int
) -> tuple[list[str], list[str]]:
    """The loops over blocks and over threads. A block takes an even share of a row, or a band of rows."""
    wanted = build.choose("threads", powers_of_two(WARP, 512), _USUAL_THREADS)
    *rows, column = outer
    across = -(-volume([stencil.column]) // lanes)
    parts = max(round(across / wanted), 1)
    fills_blocks = is_symbolic([stencil.column]) or -across % wanted <= across // 16
    width = wanted if fills_blocks else -(-across // parts)
    width += -width % WARP if parts > 1 else 0
    threads = [build.split(column, width, "thread")]
    build.take("bind", *threads, "threadIdx.x")

    def cost(bands: int) -> float:
        """The share of idle threads in the last warp, and the distance from the size that is wanted."""
        size = bands * width
        return -size % WARP / size + abs(math.log(size / wanted)) / 8

    if rows and (bands := min(range(1, 2 * wanted // width + 2), key=cost)) > 1:
        rows = [build.fuse(rows, "band_of_rows")]
        threads = build.split_as(rows[0], bands, "band", "threadIdx.y") + threads
    return [*rows, column], threads


def _choose_tile(build: ScheduleBuilder, stencil: Stencil) -> tuple[int, list[int]]:
    """A thread's steps along the row, and along each of the slow axes."""
    lanes = build.choose("lanes", stencil.lane_choices, stencil.usual_lanes)
    # Threads take several rows only while each multiprocessor still gets 1,024 of them.
    results = lanes * volume(stencil.channels)
    spare = ceil_pow2(volume(stencil.root.spatial) / (1024 * results * build.target.multiprocessors))
    heights: list[int] = []
    for knob, usual in zip(("rows", "planes"), stencil.usual_heights(lanes, spare)):
        offered = stencil.height_choices(lanes, *heights)
        heights.append(build.choose(knob, offered, min(usual, 2 * offered[-1] - 1)))

    chain, results = stencil.chain, results * math.prod(heights)
    note = (
        f"{chain.root.name} reads neighbouring cells of {listed([w.tensor.name for w in stencil.reused])}, "
        f"so a thread takes {counted(results, 'result')} and keeps what they read in registers."
    )
    if chain.producers:
        note += f" It computes its part of {listed([comp.name for comp in chain.producers])} there too."
    build.note(note)
    return lanes, heights


def _place(build: ScheduleBuilder, stencil: Stencil, lanes: int, loop: str) -> None:
    """Put the producers and the inputs' tiles at a thread's `loop`, or an input at each row of its reader."""
    for producer in stencil.chain.producers:
        build.take("compute_at", producer.name, loop)
        unroll_if_short(build, producer)
    steps = stencil.chain.steps({stencil.column: lanes})
    for window in {window.tensor: window for window in (*stencil.inputs, *stencil.weights)}.values():
        row, stride = stencil.row_of(window), window.stride(steps[window.reader])
        at = loop if row is None else build.loops(window.reader.name, [row])[0]
        width = math.gcd(stride or window.box(stencil.terms)[-1], window.alignment)
        build.take("stage", window.tensor.name, "local", at=at, width=width)
