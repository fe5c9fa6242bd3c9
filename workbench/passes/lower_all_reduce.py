"""lower_all_reduce: threads combine their values through warp shuffles, and warps through shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from workbench.arith import bounds, simplify
from workbench.errors import ScheduleError
from workbench.ir import (
    REDUCERS,
    ZERO,
    Allocate,
    AllReduce,
    Barrier,
    Body,
    Const,
    Element,
    Expr,
    For,
    Function,
    Let,
    LoopKind,
    Role,
    Scope,
    Shuffle,
    Stmt,
    Store,
    Var,
    buffer,
    const,
    guarded,
    loop,
    map_parts,
    variable,
)
from workbench.targets import THREAD_AXES, WARP

_MOST_SCRATCH_BYTES = 16 * 1024  # beyond this, a thread's cells take turns
_MOST_READ_IN_A_ROW = 16


@dataclass(frozen=True, slots=True, eq=False)
class _Teams:
    """How a block divides into the teams of threads that combine their values."""

    member: Expr
    size: int
    team: Expr
    count: int
    spacing: int  # lanes between neighbouring members
    in_warp: int  # how many neighbouring members can reach each other by shuffles


def lower_all_reduce(function: Function) -> Function:
    """Spell out each all-reduce. The order of the operations is fixed, so the result is repeatable.

    Before, with 4 threads:                After:
        all_reduce(sum, s, threadIdx.x)        s += shuffle_xor(s, 2)
                                               s += shuffle_xor(s, 1)
    """
    notes: list[str] = []

    def visit(body: Body, repeats: bool) -> Body:
        rebuilt: list[Stmt] = []
        for each in body:
            if isinstance(each, AllReduce):
                teams = _teams(function, each.axes)
                ways = ["warp shuffles"] * (teams.in_warp > 1) + ["shared memory"] * (
                    teams.in_warp < teams.size
                )
                if ways:
                    name = each.state[0].buffer.name
                    notes.append(f"{teams.size} threads combine {name} through {', then '.join(ways)}.")
                rebuilt += _lowered(each, teams, repeats)
            else:
                rebuilt.append(
                    map_parts(each, None, partial(visit, repeats=repeats or isinstance(each, For)))
                )
        return tuple(rebuilt)

    return function.with_body(visit(function.body, False), *notes)


def _teams(function: Function, axes: Sequence[str]) -> _Teams:
    extents = {
        axis: extent.value for axis, extent in zip(THREAD_AXES, function.block) if isinstance(extent, Const)
    }
    if len(extents) < len(THREAD_AXES):
        reason = f"the block's size {function.block} is symbolic"
        raise ScheduleError(
            "reduce across", " and ".join(axes), reason, "split the loop, and bind its inner part"
        )
    used = [axis for axis, extent in extents.items() if extent > 1]

    def numbered(chosen: list[str]) -> tuple[Expr, int]:
        number: Expr = ZERO
        for axis in reversed(chosen):
            number = number * extents[axis] + function.id(axis)
        return simplify(number), math.prod(extents[axis] for axis in chosen)

    inside = [axis for axis in used if axis in axes]
    member, size = numbered(inside)
    first = used.index(inside[0]) if inside else 0
    spacing = math.prod(extents[axis] for axis in used[:first])
    can_shuffle = used[first : first + len(inside)] == inside and WARP % spacing == 0
    in_warp = min(size & -size, WARP // spacing) if can_shuffle else 1
    return _Teams(member, size, *numbered([axis for axis in used if axis not in axes]), spacing, in_warp)


def _lowered(reduction: AllReduce, teams: _Teams, repeats: bool) -> Body:
    state, over = reduction.state, reduction.over
    shuffles = _shuffles(reduction, teams.in_warp, teams.spacing, "lanes")
    parts = teams.size // teams.in_warp
    if parts == 1:
        return _for_each(over, shuffles)

    cells = math.prod(bounds(var)[1] + 1 for var in over)
    take_turns = (
        cells * parts * teams.count * sum(cell.dtype.itemsize for cell in state) > _MOST_SCRATCH_BYTES
    )
    at_once = () if take_turns else over
    shape = (*(bounds(var)[1] + 1 for var in at_once), parts, teams.count)
    scratch = [buffer(f"{cell.buffer.name}_of_warps", cell.dtype, shape, Scope.SHARED) for cell in state]

    def part(number: Expr) -> tuple[Element, ...]:
        return tuple(
            Element(each, (simplify(each[(*at_once, number, teams.team)].offset),)) for each in scratch
        )

    own = simplify(teams.member // teams.in_warp)
    leads = simplify((teams.member % teams.in_warp).equals(0))
    steps = [(*shuffles, *guarded(leads, tuple(map(Store, part(own), state))))]
    shuffles_again = teams.in_warp == WARP and parts > 4 and WARP % parts == 0
    while parts > _MOST_READ_IN_A_ROW and not shuffles_again:
        half = (parts + 1) // 2
        steps.append(
            guarded(simplify(leads & (own < parts - half)), _combine(reduction, part(own), part(own + half)))
        )
        parts = half
    if shuffles_again:
        steps.append(
            (*map(Store, state, part(teams.member % parts)), *_shuffles(reduction, parts, 1, "warps"))
        )
    else:
        other = variable("part", 1, parts, scratch[0].name)
        rest = _for_each([other] * (parts > 2), _combine(reduction, state, part(other)))
        steps.append((*map(Store, state, part(ZERO)), *rest))

    body = [statement for step in steps for statement in (*_for_each(at_once, step), Barrier())]
    if not repeats and not take_turns:
        body.pop()  # nothing will overwrite the scratch
    return *map(Allocate, scratch), *_for_each(over if take_turns else (), tuple(body))


def _combine(reduction: AllReduce, into: tuple[Element, ...], other: tuple[Expr, ...]) -> Body:
    return tuple(map(Store, into, REDUCERS[reduction.reducer].combine(into, other)))


def _shuffles(reduction: AllReduce, members: int, spacing: int, stage: str) -> Body:
    """A butterfly: after log2(members) exchanges every member holds the whole result."""
    body: list[Stmt] = []
    while (members := members // 2) > 0:
        theirs: tuple[Expr, ...] = tuple(Shuffle(cell, const(members * spacing)) for cell in reduction.state)
        if len(theirs) > 1:  # a shuffle may not stand under a condition, and combining has some
            names = [
                Var(
                    f"their_{what}",
                    cell.dtype,
                    role=Role.TEMPORARY,
                    owner=f"{cell.buffer.name} {members} {stage}",
                )
                for what, cell in zip(("position", "value"), reduction.state)
            ]
            body += map(Let, names, theirs)
            theirs = tuple(names)
        body += _combine(reduction, reduction.state, theirs)
    return tuple(body)


def _for_each(variables: Sequence[Var], body: Body) -> Body:
    for var in reversed(variables if body else ()):
        body = (loop(var, *body, kind=LoopKind.UNROLLED),)
    return body
