"""Operator fusion: decides which tensors are inlined, and which share a launch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from workbench.arith import simplify
from workbench.auto.analysis import Computation, FusionGroup, fastest_axis, is_symbolic, volume
from workbench.auto.templates.contractions import Contraction
from workbench.auto.templates.transposes import crossing_reads
from workbench.ir import ONE, Buffer, Cast, Element, Expr, Select, Var
from workbench.ir.names import fresh_name
from workbench.schedule import BaseSchedule
from workbench.targets import Target

_MOST_INLINED_READS = 40  # stencils of stencils multiply their reads; past this, a launch is cheaper
_MOST_INLINED_DEPTH, _MOST_INLINED_NESTING = 4000, 24  # well inside the IR's limits
_MOST_FOR_ONE_BLOCK = 1 << 15  # elements; up to this, one block's reduction is quicker than an extra launch
_COLUMNS_PER_BLOCK = 16  # the fewest that a block takes when it reduces down columns, to use whole sectors

_Uses = list[tuple[Computation, Element]]  # the reads of a tensor, each with the computation that makes it


def computations_of(schedule: BaseSchedule) -> list[Computation]:
    nests = list(schedule.state.nests.values())
    bodies = map(simplify, schedule.state.expanded([nest.tensor.body for nest in nests]))
    return [Computation(n.tensor.buffer, n.tensor.axes, n.reduction_axes, b) for n, b in zip(nests, bodies)]


def _readers(comps: list[Computation]) -> dict[Buffer, _Uses]:
    readers = defaultdict(list)
    for comp in comps:
        for read in comp.reads:
            readers[read.buffer].append((comp, read))
    return readers


def _only_moves(value: Expr) -> bool:
    """Whether the expression only rearranges, converts or pads another tensor."""
    match value:
        case Cast(inner):
            return _only_moves(inner)
        case Select(condition, then, otherwise):
            return not condition.buffers and _only_moves(then) and _only_moves(otherwise)
    return isinstance(value, Element) or not value.operands


@dataclass(frozen=True, slots=True)
class _InliningCost:
    """The cost of computing one element of a tensor, counting everything that is inlined into it."""

    places: int = 1  # distinct positions that it reads
    depth: int = 0
    nesting: int = 0
    only_moves: bool = True

    @staticmethod
    def of(comp: Computation, inlined: dict[Buffer, _InliningCost]) -> _InliningCost:
        parts = [inlined.get(read.buffer, _InliningCost()) for read in comp.reads]
        places: dict[tuple[Expr, ...], int] = {}
        for read, part in zip(comp.reads, parts):
            places[read.indices] = max(places.get(read.indices, 0), part.places)
        return _InliningCost(
            sum(places.values()),
            comp.body.depth + max((part.depth for part in parts), default=0),
            comp.body.nesting + max((part.nesting for part in parts), default=0),
            _only_moves(comp.body) and all(part.only_moves for part in parts),
        )


def cheap_to_repeat(schedule: BaseSchedule, outputs_too: bool) -> list[str]:
    """The tensors to inline: those with no reduction that are cheaper to recompute than to store."""
    comps = computations_of(schedule)
    readers, outputs = _readers(comps), schedule.graph.outputs
    contractions = {comp for comp in comps if Contraction.of(comp.with_aliases())}
    last_of_shape = {comp.buffer.shape: comp for comp in comps if comp.buffer in outputs}
    inlined: dict[Buffer, _InliningCost] = {}
    for comp in comps:
        cost, uses = _InliningCost.of(comp, inlined), [reader for reader, _ in readers[comp.buffer]]
        repeats = max(map(uses.count, uses), default=1)
        too_deep = cost.depth > _MOST_INLINED_DEPTH or cost.nesting > _MOST_INLINED_NESTING
        too_often = repeats > 1 and cost.places * repeats > _MOST_INLINED_READS
        too_often |= not cost.only_moves and not contractions.isdisjoint(uses)
        is_stored_by_another = outputs_too and (uses or last_of_shape.get(comp.buffer.shape) is not comp)
        needs_launch = comp.buffer in outputs and not is_stored_by_another
        if not (comp.reducing or too_deep or too_often or needs_launch):
            inlined[comp.buffer] = cost
    return [buffer.name for buffer in inlined]


def _own_axes(read: Element, reader: Computation) -> tuple[Var, ...] | None:
    """The axes that index the read, if each index is a distinct, whole spatial axis of the reader."""
    pairs = [(index, size) for index, size in zip(read.indices, read.buffer.shape) if size is not ONE]
    axes = tuple(i for i, size in pairs if isinstance(i, Var) and i in reader.spatial and i.stop is size)
    return axes if len(set(axes)) == len(pairs) else None


def _non_unit(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    return tuple(axis for axis in axes if axis.stop is not ONE)


def with_epilogues(schedule: BaseSchedule) -> BaseSchedule:
    """Inline each reduction whose only use is elementwise, so that its reader becomes its epilogue."""
    comps = computations_of(schedule)
    readers = _readers(comps)
    taken: dict[Computation, list[Expr | None]] = {}  # a reader has one set of reduction loops for them all
    for comp in reversed(comps):
        if comp.reducing and comp.buffer not in schedule.graph.outputs and len(readers[comp.buffer]) == 1:
            [(reader, read)] = readers[comp.buffer]
            axes = _own_axes(read, reader)
            is_one_to_one = axes is not None and len(axes) == len(_non_unit(reader.spatial))
            lengths = [axis.stop for axis in comp.reducing]
            if is_one_to_one and not reader.reducing and taken.setdefault(reader, lengths) == lengths:
                schedule = schedule.inline(comp.name)
    return schedule


def with_aliases(schedule: BaseSchedule) -> BaseSchedule:
    """Alias a tensor's second read in a contraction or transpose, so that each read gets its own tile."""
    for comp in computations_of(schedule):
        if not comp.read_two_ways:
            continue
        apart = comp.with_aliases()
        contraction = Contraction.of(apart)
        tiled = contraction.operands if contraction else apart.main_accesses if crossing_reads(apart) else ()
        for read in comp.read_two_ways:
            if any(access.buffer is read.buffer for access in tiled):
                name = fresh_name(read.buffer.name, schedule.state.names)
                schedule = schedule.alias(read.buffer.name, name, reader=comp.name)
    return schedule


def groups_of(schedule: BaseSchedule, target: Target, fuses_rows: bool) -> list[FusionGroup]:
    """One group for each launch. With `fuses_rows`, a reduction joins its readers' group where it can."""
    comps = computations_of(schedule)
    readers = _readers(comps)
    group_of: dict[Computation, FusionGroup] = {}
    for comp in reversed(comps):
        group_of[comp] = FusionGroup(comp)
        if not fuses_rows or not comp.reducing or Contraction.of(comp):
            continue
        uses = readers[comp.buffer] or _sibling_use(comp, group_of)
        hosts = {group_of[reader] for reader, _ in uses}
        if len(hosts) == 1 and _try_join(host := hosts.pop(), comp, uses, target):
            group_of[comp] = host
    return [group for comp, group in reversed(group_of.items()) if group.root is comp]


def _sibling_use(comp: Computation, group_of: dict[Computation, FusionGroup]) -> _Uses:
    """Treat an unread reduction as read by a later one of the same shape and input, to fuse the two."""
    for other, group in group_of.items():
        alike = other is not comp and other.reducing and other.buffer.shape == comp.buffer.shape
        if alike and group.root is other and _sweep_alike(comp, other):
            return [(other, comp.buffer[other.spatial])]
    return []


def _sweep_alike(first: Computation, second: Computation) -> bool:
    """Whether both read the same tensor in the same direction, unlike a matrix's row and column sums."""

    def sweep(comp: Computation) -> tuple[Buffer, bool]:
        return comp.main_accesses[0].buffer, fastest_axis(comp.main_accesses[0]) in comp.spatial

    return sweep(first) == sweep(second)


def _try_join(group: FusionGroup, comp: Computation, uses: _Uses, target: Target) -> bool:
    """Add a reduction to the group if its uses read one result per row and fusing pays. True if added."""
    root, own = group.root, _non_unit(comp.spatial)
    orders = set()
    for reader, read in uses:
        axes = _own_axes(read, reader)
        if axes is None or (reader is not root and len(axes) != len(group.rows)):
            return False
        in_root = dict(zip(group.members[reader], group.rows)) if reader is not root else {}
        orders.add(tuple(in_root.get(axis, axis) for axis in axes))
    as_read = orders.pop()
    rows = tuple(axis for axis in root.spatial if axis in as_read)
    differs = (group.members and rows != group.rows) or (root.reducing and rows != _non_unit(root.spatial))
    has_no_loop = not rows and (not root.spatial + root.reducing or is_symbolic(root.spatial + root.reducing))
    if orders or differs or has_no_loop or Contraction.of(root):
        return False

    # A block reduces a whole row, or 16 or more columns, so long reductions need enough to fill the GPU.
    per_block = _COLUMNS_PER_BLOCK if fastest_axis(comp.main_accesses[0]) in comp.spatial else 1
    has_few_blocks = volume(rows) < per_block * target.multiprocessors // 2
    if has_few_blocks and per_block * volume(comp.reducing) > _MOST_FOR_ONE_BLOCK:
        return False
    group.rows = rows
    group.members[comp] = tuple(own[as_read.index(axis)] for axis in rows)
    return True
