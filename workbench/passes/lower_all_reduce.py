"""The pass that lowers all-reduces and all-scans to shuffles in a warp, and shared memory between warps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from workbench import ir
from workbench.arith import bounds, simplify
from workbench.errors import ScheduleError
from workbench.targets import THREAD_AXES, WARP

_MOST_SCRATCH_BYTES = 16 * 1024  # beyond this, a thread's cells are combined one by one
_MOST_READ_IN_A_ROW = 16  # partial results; more are first halved in a tree
_unrolled = partial(ir.loops, kind=ir.LoopKind.UNROLLED)


@dataclass(frozen=True, slots=True, eq=False)
class _ThreadGroups:
    """How a block divides into the groups of threads that combine their values."""

    member: ir.Expr  # this thread's place in its group
    size: int
    number: ir.Expr  # of this thread's group
    count: int
    spacing: int  # lanes between neighbouring members
    in_warp: int  # how many neighbouring members can reach each other by shuffles


def lower_all_reduce(function: ir.Function) -> ir.Function:
    """Spell out each all-reduce. The order of the operations is fixed, so the result is repeatable.

    Before, with 4 threads:                After:
        all_reduce(sum, s, threadIdx.x)        s += shuffle_xor(s, 2)
                                               s += shuffle_xor(s, 1)
    """
    if not ir.find_all(function.body, ir.AllReduce):
        return function
    notes: list[str] = []

    def lower(statement: ir.Stmt, context: ir.Context) -> ir.Stmt | ir.Body:
        if not isinstance(statement, ir.AllReduce):
            return statement
        groups = _groups(function, statement.axes)
        ways = ["warp shuffles"] * (groups.in_warp > 1) + ["shared memory"] * (groups.in_warp < groups.size)
        if ways:
            name = statement.state[0].buffer.name
            notes.append(f"{groups.size} threads combine {name} through {', then '.join(ways)}.")
        return _lowered(statement, groups, repeats=bool(context.loops))

    return function.with_body(ir.rewrite(function.body, after=lower), *notes)


def _groups(function: ir.Function, axes: Sequence[str]) -> _ThreadGroups:
    """Divide the block into groups whose threads differ only along `axes`."""
    extents = {axis: n.value for axis, n in zip(THREAD_AXES, function.block) if isinstance(n, ir.Const)}
    if len(extents) < len(THREAD_AXES):
        reason = f"the block's size {function.block} is symbolic"
        fix = "split the loop, and bind its inner part"
        raise ScheduleError("reduce across", " and ".join(axes), reason, fix)
    used = [axis for axis, extent in extents.items() if extent > 1]

    def numbered(chosen: list[str]) -> tuple[ir.Expr, int]:
        number: ir.Expr = ir.ZERO
        for axis in reversed(chosen):
            number = number * extents[axis] + function.id(axis)
        return simplify(number), math.prod(extents[axis] for axis in chosen)

    inside = [axis for axis in used if axis in axes]
    member, size = numbered(inside)
    first = used.index(inside[0]) if inside else 0
    spacing = math.prod(extents[axis] for axis in used[:first])
    can_shuffle = used[first : first + len(inside)] == inside and WARP % spacing == 0
    in_warp = min(size & -size, WARP // spacing) if can_shuffle else 1
    number, count = numbered([axis for axis in used if axis not in axes])
    return _ThreadGroups(member, size, number, count, spacing, in_warp)


def _lowered(reduction: ir.AllReduce, groups: _ThreadGroups, repeats: bool) -> ir.Body:
    """The statements for one all-reduce. It `repeats` if it stands in a loop.

    Each warp first combines its own members by shuffles. If a group spans several warps, each leaves its
    partial result in shared memory, and after a barrier every thread combines those.
    """
    state, over = reduction.state, reduction.over
    is_scan = isinstance(reduction, ir.AllScan)
    shuffles = (
        _scan_in_warp(reduction, groups)
        if isinstance(reduction, ir.AllScan)
        else _shuffles(reduction, groups.in_warp, groups.spacing, "lanes")
    )
    parts = groups.size // groups.in_warp
    if parts == 1:
        return _unrolled(over, shuffles)

    cells = math.prod(bounds(var)[1] + 1 for var in over)
    state_bytes = sum(cell.dtype.itemsize for cell in state)
    one_by_one = cells * parts * groups.count * state_bytes > _MOST_SCRATCH_BYTES
    at_once = () if one_by_one else over
    shape = (*(bounds(var)[1] + 1 for var in at_once), parts, groups.count)
    scratch = [
        ir.buffer(f"{cell.buffer.name}_of_warps", cell.dtype, shape, ir.Scope.SHARED) for cell in state
    ]

    def part(number: ir.Expr) -> tuple[ir.Element, ...]:
        offset = simplify(scratch[0][(*at_once, number, groups.number)].offset)
        return tuple(ir.Element(array, (offset,)) for array in scratch)

    own = simplify(groups.member // groups.in_warp)
    leads = simplify((groups.member % groups.in_warp).equals(0))
    steps = [(*shuffles, *ir.guarded(leads, tuple(map(ir.Store, part(own), state))))]
    shuffles_again = groups.in_warp == WARP and parts > 4 and WARP % parts == 0
    while parts > _MOST_READ_IN_A_ROW and not (shuffles_again or is_scan):
        half = (parts + 1) // 2
        halving = _combine(reduction, part(own), part(own + half), str(parts))
        steps.append(ir.guarded(simplify(leads & (own < parts - half)), halving))
        parts = half
    if isinstance(reduction, ir.AllScan):
        other = ir.variable("part", 1, parts, scratch[0].name)
        reaches = ir.when(
            other.equals(own),
            ir.assign(reduction.prefix, reduction.reducer.combine(state, reduction.prefix), "warps"),
        )
        kind = ir.LoopKind.UNROLLED if parts <= WARP else ir.LoopKind.SERIAL
        rest = ir.loops([other], (reaches, *_combine(reduction, state, part(other), "rest")), kind)
        steps.append((*map(ir.Store, state, part(ir.ZERO)), *rest))
    elif shuffles_again:
        loads = map(ir.Store, state, part(groups.member % parts))
        steps.append((*loads, *_shuffles(reduction, parts, 1, "warps")))
    else:
        other = ir.variable("part", 1, parts, scratch[0].name)
        rest = _unrolled([other] * (parts > 2), _combine(reduction, state, part(other), "rest"))
        steps.append((*map(ir.Store, state, part(ir.ZERO)), *rest))

    body = [statement for step in steps for statement in (*_unrolled(at_once, step), ir.Barrier())]
    if not repeats and not one_by_one:
        body.pop()  # nothing will overwrite the scratch
    return *map(ir.Allocate, scratch), *_unrolled(over if one_by_one else (), tuple(body))


def _combine(
    reduction: ir.AllReduce, into: tuple[ir.Element, ...], other: tuple[ir.Expr, ...], stage: str
) -> ir.Body:
    """Combine the state `other` into `into`. `stage` keeps this step's temporaries distinct."""
    return ir.assign(into, reduction.reducer.combine(into, other), stage)


def _shuffles(reduction: ir.AllReduce, members: int, spacing: int, stage: str) -> ir.Body:
    """A butterfly reduction: after log2(members) shuffles, every member holds the whole result."""
    body: list[ir.Stmt] = []
    state, reducer = reduction.state, reduction.reducer
    # A shuffle may stand neither under a condition, nor after a store to another part of the state.
    has_conditions = any(isinstance(node, ir.Select) for node in ir.postorder(reducer.combined[0]))
    while (members := members // 2) > 0:
        step = f"{state[0].buffer.name} {members} {stage}"
        theirs: tuple[ir.Expr, ...] = tuple(ir.Shuffle(cell, ir.const(members * spacing)) for cell in state)
        if len(state) > 1 or has_conditions:
            names = tuple(replace(part, name=f"their_{part.name}", owner=step) for part in reducer.new)
            body += map(ir.Let, names, theirs)
            theirs = names
        body += _combine(reduction, state, theirs, step)
    return tuple(body)


def _scan_in_warp(scan: ir.AllScan, groups: _ThreadGroups) -> ir.Body:
    """A butterfly scan. Each step joins two runs of lanes, and the later adds the earlier's total."""
    state, prefix, reducer = scan.state, scan.prefix, scan.reducer
    body: list[ir.Stmt] = [*map(ir.Store, prefix, reducer.identity)]
    for distance in (1 << bit for bit in range(groups.in_warp.bit_length() - 1)):
        step = f"{state[0].buffer.name} {distance}"
        theirs = tuple([replace(part, name=f"their_{part.name}", owner=step) for part in reducer.new])
        body += map(ir.Let, theirs, (ir.Shuffle(cell, ir.const(distance * groups.spacing)) for cell in state))
        is_later = simplify((groups.member // distance % 2).equals(1))
        body.append(ir.when(is_later, ir.assign(prefix, reducer.combine(theirs, prefix), step)))
        earlier, later = (
            tuple([ir.Select(is_later, a, b) for a, b in zip(*pair)])
            for pair in ((theirs, state), (state, theirs))
        )
        both = reducer.combine(state, theirs) if reducer.is_commutative else reducer.combine(earlier, later)
        body += ir.assign(state, both, step)
    return tuple(body)
