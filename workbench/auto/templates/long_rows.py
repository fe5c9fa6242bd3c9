"""The template for a softmax or a norm of a few very long rows, in two launches.

The first reduces runs of each row. In the second, each block combines its row's runs again, and then
writes its own part of the row.
"""

import math

from workbench.auto.analysis import Computation, FusionGroup, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.reductions import schedule_reductions
from workbench.auto.templates.row_sweeps import result_axes

_THREADS, _TURNS = 256, 4
_BLOCKS_TO_FILL = 4  # for each multiprocessor
_LEAST_RUN = 4096


def schedule_long_rows(build: ScheduleBuilder, group: FusionGroup) -> None:
    root, first = group.root, group.factored[0]
    length, rows = volume(first.reducing), volume(group.rows)
    most = max(min(_THREADS, length // (_LEAST_RUN // 4)), 1)
    wanted = ceil_pow2(_BLOCKS_TO_FILL * build.target.multiprocessors / rows)
    runs = build.choose(
        "runs",
        powers_of_two(max(min(wanted, most) // 4, 1), most),
        min(wanted, most, ceil_pow2(length / _LEAST_RUN)),
    )
    size = math.ceil(length / runs / _LEAST_RUN * 4) * _LEAST_RUN // 4
    before, names = set(build.schedule.state.nests), [comp.name for comp in group.factored]
    build.take("factor", *names, size=size)
    [name], notes = [name for name in build.schedule.state.nests if name not in before], len(build.notes)
    schedule_reductions(build.without_knobs(), FusionGroup(Computation.of(build.schedule.state, name)))
    build.notes[notes:] = [
        f"{root.name} has few rows, so {name} first reduces runs of {size:,} terms for its blocks to combine."
    ]

    along = [axis for axis in root.spatial if axis not in group.rows]
    widest = vector_lanes(root.main_accesses, along)
    lanes = build.choose("lanes", powers_of_two(1, widest), widest)
    turns = build.choose("turns", powers_of_two(2, 16), 2 * _TURNS)
    outer, inner = build.loops(root.name, group.rows), build.loops(root.name, along)
    build.reorder(*outer, *inner)
    loop = build.fuse(inner, "part")
    build.split_as(loop, lanes, "lane", "vectorize")
    build.split_as(loop, _THREADS, "thread", "threadIdx.x")
    build.split_as(loop, turns, "turn", "unroll")
    build.take("bind", loop, "blockIdx.x")
    if outer:
        build.take("bind", build.fuse(outer, "row"), "blockIdx.y")
    for comp in Computation.of_all(build.schedule.state, names):
        build.take("compute_at", comp.name, loop)
        [term], which = build.loops(comp.name, comp.reducing), build.loops(comp.name, result_axes(comp))
        others = build.loops(comp.name, [axis for axis in comp.spatial if axis not in result_axes(comp)])
        build.reorder(*others, term, *which)
        build.split_as(term, _THREADS, "thread", "threadIdx.x")
