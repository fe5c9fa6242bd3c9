"""Schedules for reductions, and for the tensors that are fused with them row by row."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from workbench.auto.analysis import (
    Shape,
    extent,
    fastest_axis,
    is_symbolic,
    power_above,
    powers,
    volume,
    widest,
)
from workbench.auto.editor import Editor
from workbench.auto.fusion import Group
from workbench.ir import Buffer, Element, Expr, Var, substitute, variable
from workbench.targets import THREAD_AXES, WARP, Target

_MOST_CACHED_BYTES = 256  # of rows, in one thread's registers
_MOST_CACHED_BYTES_OF_BLOCK = 160 * 1024  # of a multiprocessor's 256 KB of registers
_MOST_SHARING = 8  # results that one thread keeps, so that it loads their common terms once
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


def _sharing_axes(group: Group) -> tuple[Var, ...]:
    """The axes of a few results that use the same terms of the largest input, as in a skinny matmul."""
    root = group.root
    if group.members or root.streams[0] is root.store:
        return ()
    axes = tuple(
        axis for axis in root.spatial if axis not in root.streams[0].variables and volume([axis]) > 1
    )
    return axes if volume(axes) <= _MOST_SHARING and not is_symbolic(axes) else ()


def _passes(group: Group) -> list[_Pass]:
    root, sharing = group.root, _sharing_axes(group)
    own = tuple(axis for axis in root.spatial if axis not in sharing)
    rows = group.rows if group.members else own
    along = root.reducing or tuple(axis for axis in root.spatial if axis not in rows)
    members = [_Pass(shape, axes, shape.reducing) for shape, axes in group.members.items()]
    return [_Pass(root, own if root.reducing else rows, along), *members]


def runs_along_rows(group: Group) -> bool:
    """Whether memory is contiguous along what is reduced, rather than across the results."""
    sweep = max(_passes(group), key=lambda each: (bool(each.shape.reducing), volume(each.along)))
    return not sweep.streams or fastest_axis(sweep.streams[0]) not in sweep.rows


@dataclass(frozen=True, slots=True)
class _Teams:
    """A team of threads shares one row, and a block holds several teams abreast."""

    along_rows: bool
    lanes: int
    size: int
    abreast: int
    turns: int  # the steps that a team takes through its row
    count: int


def _choose_teams(edit: Editor, group: Group, passes: list[_Pass], target: Target, caches: bool) -> _Teams:
    rows, along_rows = passes[0].rows, runs_along_rows(group)
    widths = [
        widest(each.streams, each.along if along_rows else each.rows) for each in passes if each.streams
    ]
    most_lanes = min(widths, default=1)
    if not along_rows and group.members:  # a member's region must be a plain run of the last axis
        most_lanes = 1 if is_symbolic(rows) else math.gcd(most_lanes, volume(rows[-1:]))
    lanes = edit.choose("lanes", powers(1, most_lanes), most_lanes)
    steps = math.ceil(max(volume(each.along) for each in passes) / (lanes if along_rows else 1))
    count = math.ceil(volume(rows) / (1 if along_rows else lanes))
    most, to_fill = min(power_above(steps), 1024), _THREADS_TO_FILL * target.multiprocessors / count

    if along_rows:  # a few loads for each thread, but whole lines for each warp
        size = max(power_above(steps / (4 if lanes > 1 else 12)), 8 if lanes > 1 else WARP)
        size = min(max(min(size, 1024 if caches else 256), min(power_above(to_fill / 4), 512)), most)
        size = edit.choose("threads", powers(max(size // 4, 1), most), size)
        choices = [each for each in powers(64 // size, max(512 // size, 1)) if each <= power_above(count)]
        abreast = edit.choose("rows", choices, min(max(128 // size, 1), power_above(count)))
    else:
        usual = min(power_above(count), 8 if caches and lanes > 1 else WARP)
        abreast = edit.choose("columns", powers(8, min(power_above(count), 256)), usual)
        size = min(power_above(max(to_fill, steps / 8 * caches)), 512 // abreast, most)
        size = edit.choose("threads", powers(1, min(most, 1024 // abreast)), size)
        abreast = max(abreast, min(128 // size, power_above(count)))
    return _Teams(along_rows, lanes, size, abreast, math.ceil(steps / size), count)


def _choose_parts(edit: Editor, teams: _Teams, unroll: int, target: Target) -> int:
    """With too few rows to fill the GPU, blocks share each of them too."""
    threads = math.ceil(teams.count / teams.abreast) * teams.abreast * teams.size
    wanted, most = _THREADS_TO_FILL * target.multiprocessors / threads, power_above(teams.turns / unroll)
    usual = min(power_above(wanted), most) if wanted >= 2 and teams.turns >= 32 else 1
    return edit.choose("parts", powers(1, min(most, 8 * power_above(wanted))) if wanted > 0.5 else [1], usual)


def _choose_items(edit: Editor, teams: _Teams, length: int, target: Target) -> int:
    """Where a short row gives each thread one narrow load, a team takes several rows."""
    if not teams.along_rows or length >= WARP or teams.turns * teams.lanes > 2:
        return 1
    spare = power_above(teams.count * teams.size / (2 * _THREADS_TO_FILL * target.multiprocessors))
    return edit.choose("items", powers(1, min(spare, 16)), min(spare, 8 // teams.lanes))


def schedule_reductions(edit: Editor, group: Group, target: Target, stages: bool) -> None:
    root, *members = passes = _passes(group)
    reread = _read_twice(passes) if stages else []
    teams = _choose_teams(edit, group, passes, target, bool(reread))
    held = teams.turns * teams.lanes * sum(tensor.dtype.itemsize for tensor in reread)
    fits = held <= min(_MOST_CACHED_BYTES, _MOST_CACHED_BYTES_OF_BLOCK / (teams.size * teams.abreast))
    cached = reread if reread and fits and edit.choose("cache", (False, True), True) else []
    usual = min(power_above(teams.turns + 1) // 2, 4 if teams.lanes > 1 else 8)
    unroll = 1 if cached else edit.choose("unroll", powers(1, min(16, teams.turns)), usual)
    parts = 1 if members else _choose_parts(edit, teams, unroll, target)
    items = _choose_items(edit, teams, max(volume(each.along) for each in passes), target)
    row_lanes, column_lanes = (teams.lanes, 1) if teams.along_rows else (1, teams.lanes)
    team_axis, abreast_axis = THREAD_AXES[:2] if teams.along_rows else THREAD_AXES[1::-1]

    def sweep(each: _Pass) -> tuple[list[str], list[str]]:
        """The loops over a row: the one that blocks share, and those inside a block, serial one first."""
        if not each.along:
            return [], []
        loop = edit.fuse(edit.loops(each.shape.name, each.along), "term")
        lane = edit.maybe_peel(loop, row_lanes, "lane", "vectorize")
        thread = edit.maybe_peel(loop, teams.size, "thread", team_axis)
        turn = edit.maybe_peel(loop, unroll, "turn", "unroll")
        return edit.maybe_peel(loop, parts, "part", "blockIdx.y"), [loop, *turn, *thread, *lane]

    rows, column, item = edit.loops(root.shape.name, root.rows), [], []
    sharing = edit.loops(root.shape.name, _sharing_axes(group))
    edit.reorder(*rows, *edit.loops(root.shape.name, root.along), *sharing)
    if rows:
        block = edit.fuse(rows, "row")
        column = edit.maybe_peel(block, column_lanes, "column", "vectorize")
        rows = [block, *edit.maybe_peel(block, teams.abreast, "team", abreast_axis)]
        item = edit.maybe_peel(block, items, "item", "unroll")
        edit.take("bind", block, "blockIdx.x")
    part, own = sweep(root)
    if members and not rows:  # they need a loop to stand in, so one that runs once is made
        steps = math.ceil(volume(root.along) / (row_lanes * teams.size * unroll))
        rows, own[0] = own[:1], edit.peel(own[0], steps, "step")
    if members:
        rows, item = [*rows[:1], *item, *rows[1:]], []
    steps_inward, lane = (own[:-1], own[-1:]) if row_lanes > 1 else (own, [])
    edit.reorder(*part, *rows, *steps_inward, *item, *sharing, *lane, *column)
    for loop in sharing:
        edit.take("unroll", loop)
    for read in root.shape.reads if sharing and stages else ():
        if not read.variables.isdisjoint(root.along) and _is_lone_read(root.shape, read):
            edit.take("stage", read.buffer.name, "local", at=[*steps_inward, *item][-1])

    for each in members:
        edit.take("compute_at", each.shape.name, rows[-1])
        sweep(each)
        for loop in edit.loops(each.shape.name, each.rows[-1:]) if column_lanes > 1 else ():
            edit.take("vectorize", loop)
    for tensor in cached:
        edit.take("stage", tensor.name, "local", at=rows[-1])


def _is_lone_read(shape: Shape, read: Element) -> bool:
    return len(shape.reads_of[read.buffer]) == 1 and bool(shape.pattern(read.buffer))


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
        streams = set(each.streams)
        for read in each.shape.reads:
            if any(index.buffers for index in read.indices):
                continue  # a gathered cell is read from memory in any case
            is_plain = all(isinstance(index, Var) or not index.variables for index in read.indices)
            orders.setdefault(read.buffer, set()).add(substitute(read, common) if is_plain else read)
            counts[read.buffer] += is_plain and read in streams
    return [tensor for tensor, count in counts.items() if count > 1 and len(orders[tensor]) == 1]
