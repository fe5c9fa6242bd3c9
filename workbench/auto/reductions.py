"""Schedules for reductions, and for the tensors that are fused with them row by row."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from workbench.auto.editor import Editor
from workbench.auto.fusion import Group
from workbench.auto.structure import (
    Shape,
    extent,
    fastest_axis,
    is_symbolic,
    power_above,
    powers,
    volume,
    widest,
)
from workbench.ir import Buffer, Element, Expr, Var, substitute, variable
from workbench.targets import WARP, Target

_MOST_CACHED_BYTES = 256  # of rows, in one thread's registers
_THREADS_TO_FILL = 2048  # for each multiprocessor


@dataclass(frozen=True, eq=False)
class _Pass:
    """One tensor's sweep over a row."""

    shape: Shape
    rows: tuple[Var, ...]
    along: tuple[Var, ...]

    @property
    def streams(self) -> list[Element]:
        return [each for each in self.shape.streams if not each.variables.isdisjoint(self.along)]


def _passes(group: Group) -> list[_Pass]:
    root = group.root
    rows = group.rows if group.members else root.spatial
    along = root.reducing or tuple(axis for axis in root.spatial if axis not in rows)
    members = [_Pass(shape, axes, shape.reducing) for shape, axes in group.members.items()]
    return [_Pass(root, root.spatial if root.reducing else rows, along), *members]


def runs_along_rows(group: Group) -> bool:
    """Whether memory is contiguous along what is reduced, rather than across the results."""
    sweep = max(_passes(group), key=lambda each: (bool(each.shape.reducing), volume(each.along)))
    return not sweep.streams or fastest_axis(sweep.streams[0]) not in sweep.rows


def schedule_reductions(edit: Editor, group: Group, target: Target, stages: bool) -> None:
    passes = _passes(group)
    root, along_rows = passes[0], runs_along_rows(group)
    length, count = max(volume(each.along) for each in passes), volume(root.rows)
    widths = [
        widest(each.streams, each.along if along_rows else each.rows) for each in passes if each.streams
    ]
    widest_lanes = min(widths, default=1)
    if (
        not along_rows and group.members and root.rows
    ):  # a member's region must be a plain run of the last axis
        widest_lanes = math.gcd(widest_lanes, volume(root.rows[-1:])) if not is_symbolic(root.rows) else 1
    lanes = edit.choose("lanes", powers(1, widest_lanes), widest_lanes)
    row_lanes, column_lanes = (lanes, 1) if along_rows else (1, lanes)
    steps, teams = math.ceil(length / row_lanes), math.ceil(count / column_lanes)
    cacheable = _read_twice(passes) if stages else []
    held = (
        sum(tensor.dtype.itemsize for tensor in cacheable) * lanes
    )  # bytes that a thread caches at each step

    # A team of threads shares one row, and a block holds several teams.
    busy = _THREADS_TO_FILL * target.multiprocessors
    most = min(power_above(steps), 1024)
    if along_rows:
        fitting = power_above(steps / (4 if lanes > 1 else 12))
        usual = min(max(fitting, min(most, 8 if lanes > 1 else WARP)), 1024 if cacheable else 256)
        team = edit.choose(
            "threads",
            powers(max(usual // 8, 1), most),
            min(max(usual, min(power_above(busy / 4 / teams), 512)), most),
        )
        abreast = edit.choose("rows", powers(max(64 // team, 1), max(512 // team, 1)), max(128 // team, 1))
        abreast = min(abreast, power_above(teams))
    else:
        widest_block = power_above(teams)
        abreast = edit.choose(
            "columns",
            powers(8, min(widest_block, 256)),
            min(widest_block, 8 if cacheable and lanes > 1 else WARP),
        )
        usual = min(
            max(power_above(busy / teams), power_above(steps / 8) if cacheable else 1), 512 // abreast, most
        )
        team = edit.choose("threads", powers(1, min(most, 1024 // abreast)), usual)
        abreast = max(abreast, min(128 // team, widest_block))
    turns = math.ceil(steps / team)
    cached = bool(cacheable) and turns * held <= _MOST_CACHED_BYTES * min(1, 640 / (team * abreast))
    cached = cached and edit.choose("cache", (False, True), True)
    unroll = (
        1
        if cached
        else edit.choose(
            "unroll", powers(1, min(16, turns)), min(power_above(turns + 1) // 2, 4 if lanes > 1 else 8)
        )
    )
    parts = 1
    if not group.members:  # with few rows, blocks share each of them too
        most_parts = min(power_above(turns / unroll), 4096)
        wanted = busy / (power_above(teams / abreast) * abreast * team)
        usual = min(power_above(wanted), most_parts) if wanted >= 2 and turns >= 32 else 1
        parts = edit.choose(
            "parts", powers(1, min(most_parts, 8 * power_above(wanted))) if wanted > 0.5 else [1], usual
        )

    team_axis, abreast_axis = ("threadIdx.x", "threadIdx.y") if along_rows else ("threadIdx.y", "threadIdx.x")

    def sweep(each: _Pass) -> tuple[list[str], list[str]]:
        """The loops over a row: those that blocks share, and those inside a block."""
        if not each.along:
            return [], []
        loop = edit.fuse(edit.loops(each.shape.name, each.along), "term")
        lane = edit.maybe_peel(loop, row_lanes, "lane", "vectorize")
        thread = edit.maybe_peel(loop, team, "thread", team_axis)
        turn = edit.maybe_peel(loop, unroll, "turn", "unroll")
        return edit.maybe_peel(loop, parts, "part", "blockIdx.y"), [*thread, loop, *turn, *lane]

    name = root.shape.name
    row_loops = edit.loops(name, root.rows)
    edit.reorder(*row_loops, *edit.loops(name, root.along))
    site, outer, inner = "", [], []
    if row_loops:
        block = site = edit.fuse(row_loops, "row")
        inner = edit.maybe_peel(block, column_lanes, "column", "vectorize")
        outer = [block, *edit.maybe_peel(block, abreast, "team", abreast_axis)]
        edit.take("bind", block, "blockIdx.x")
        site = outer[-1]
    shared, own = sweep(root)
    if not row_loops and group.members:  # the members need a loop to stand in, so one that runs once is made
        site = own[bool(team > 1)]
        own[bool(team > 1)] = edit.peel(
            site, math.ceil(volume(root.along) / (row_lanes * team * unroll)), "step"
        )
        outer = [site]
    edit.reorder(*shared, *outer, *own, *inner)
    for each in passes[1:]:
        edit.take("compute_at", each.shape.name, site)
        sweep(each)
        for column in edit.loops(each.shape.name, each.rows[-1:]) if column_lanes > 1 else ():
            edit.take("vectorize", column)
    for tensor in cacheable if cached else ():
        edit.take("stage", tensor.name, "local", at=site)


def _read_twice(passes: list[_Pass]) -> list[Buffer]:
    """Tensors whose row several passes read, all in the same order."""
    if any(is_symbolic(each.along) for each in passes):
        return []
    orders: dict[Buffer, set[Expr]] = {}
    counts: Counter[Buffer] = Counter()
    for each in passes:
        rows = [axis for axis in each.rows if volume([axis]) > 1 or is_symbolic([axis])]
        named = [(f"row{place}", axis) for place, axis in enumerate(rows)]
        named += [
            (f"term{place}", axis) for place, axis in enumerate(a for a in each.along if volume([a]) > 1)
        ]
        common = {axis: variable(name, 0, extent(axis)) for name, axis in named}
        for read in each.shape.reads:
            is_plain = all(isinstance(index, Var) or not index.variables for index in read.indices)
            orders.setdefault(read.buffer, set()).add(substitute(read, common) if is_plain else read)
            counts[read.buffer] += is_plain and read in each.streams
    return [tensor for tensor, count in counts.items() if count > 1 and len(orders[tensor]) == 1]
