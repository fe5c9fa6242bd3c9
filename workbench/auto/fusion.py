"""Operator fusion: decides which tensors are inlined into their readers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from workbench.arith import simple_form, tells_apart
from workbench.auto.analysis import Computation, volume
from workbench.auto.axis_splitting import with_split_axes
from workbench.auto.operands import is_tiled
from workbench.auto.sides import only_moves
from workbench.auto.templates.contractions import Contraction
from workbench.auto.templates.convolutions import Convolution
from workbench.auto.templates.row_sweeps import term_reads
from workbench.auto.templates.transposes import crossing_reads
from workbench.errors import ScheduleError
from workbench.ir import ONE, Buffer, Element, Expr, Iterate, Select, Var, nodes_of_kind, postorder
from workbench.ir.names import fresh_name
from workbench.schedule import BaseSchedule
from workbench.schedule.reductions import non_unit
from workbench.schedule.scans import scans_in

_MOST_INLINED_READS = 40  # stencils of stencils multiply their reads; past this, a launch is cheaper
_MOST_STREAMS, _MOST_REPEATED = 3, 80  # the tensors read and operations made by one that many reductions read
_MOST_INLINED_DEPTH, _MOST_INLINED_NESTING = 4000, 24  # well inside the IR's limits

Uses = list[tuple[Computation, Element]]  # the reads of a tensor, each with the computation that makes it


def computations_of(schedule: BaseSchedule) -> list[Computation]:
    return Computation.of_all(schedule.state, schedule.state.nests)


def readers_of(comps: list[Computation]) -> dict[Buffer, Uses]:
    readers = defaultdict(list)
    for comp in comps:
        for read in comp.reads:
            readers[read.buffer].append((comp, read))
    return readers


@dataclass(frozen=True, slots=True)
class _InliningCost:
    """The cost of computing one element of a tensor, counting everything that is inlined into it."""

    places: int = 1  # distinct positions that it reads
    depth: int = 0
    nesting: int = 0
    only_moves: bool = True
    operations: int = 0
    streams: frozenset[Buffer] = frozenset()  # the stored tensors of its own size that it reads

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
            only_moves(comp.body) and all(part.only_moves for part in parts),
            len(postorder(comp.body, lambda node: not isinstance(node, Element)))
            + max((part.operations for part in parts), default=0),
            frozenset(b for read in comp.main_reads for b in _streams_of(read.buffer, inlined)),
        )


def _streams_of(tensor: Buffer, inlined: dict[Buffer, _InliningCost]) -> Collection[Buffer]:
    return inlined[tensor].streams if tensor in inlined else (tensor,)


def _reductions_reached(
    comps: list[Computation], readers: dict[Buffer, Uses]
) -> dict[Buffer, set[Computation]]:
    """For each tensor, up to three of the reductions and outputs that would compute it if all is inlined."""
    reached: dict[Buffer, set[Computation]] = {}
    for comp in reversed(comps):
        found: dict[Computation, None] = {}
        for reader, _ in readers[comp.buffer]:
            found |= dict.fromkeys([reader] if reader.reducing else reached[reader.buffer] or [reader])
        reached[comp.buffer] = set(sorted(found, key=lambda other: (not other.reducing, other.name))[:3])
    return reached


def cheap_to_repeat(schedule: BaseSchedule, outputs_too: bool) -> list[str]:
    """The tensors to inline: those with no reduction that are cheaper to recompute than to store."""
    comps = computations_of(schedule)
    readers, outputs = readers_of(comps), schedule.graph.outputs
    tiled = {comp for comp in comps if is_tiled(comp)}
    last_of_shape = {comp.buffer.shape: comp for comp in comps if comp.buffer in outputs}
    reached, products = _reductions_reached(comps, readers), {comp.buffer for comp in tiled}
    inlined: dict[Buffer, _InliningCost] = {}
    for comp in comps:
        cost, uses = _InliningCost.of(comp, inlined), [reader for reader, _ in readers[comp.buffer]]
        repeats = max(map(uses.count, uses), default=1)
        too_deep = cost.depth > _MOST_INLINED_DEPTH or cost.nesting > _MOST_INLINED_NESTING
        too_often = repeats > 1 and cost.places * repeats > _MOST_INLINED_READS
        # A matmul's operand is made a tensor again later, with whatever else is done to it.
        is_operand = len(uses) == 1 and comp.buffer not in outputs and not Convolution.direct(uses[0])
        too_often |= not cost.only_moves and not tiled.isdisjoint(uses) and not is_operand
        # Along a chain such as a residual stream, each link would read and repeat all the earlier ones.
        if len(hosts := reached[comp.buffer]) > 1 and any(host.reducing for host in hosts):
            most = _MOST_STREAMS if products.isdisjoint(cost.streams) else 1  # an epilogue stores it for free
            too_often |= len(cost.streams) > most or (cost.operations > _MOST_REPEATED and len(hosts) > 2)
        is_stored_by_another = outputs_too and (uses or last_of_shape.get(comp.buffer.shape) is not comp)
        needs_launch = comp.buffer in outputs and not is_stored_by_another
        needs_launch |= comp.is_irregular or schedule.state.is_part_of_scatter(comp.name)
        if nodes_of_kind(comp.body, Iterate):  # a loop is worth repeating for no reader
            is_once = len(uses) == 1 and _is_one_to_one(readers[comp.buffer][0][1], uses[0])
            too_often |= not (
                is_once and uses[0].buffer in outputs and not (uses[0].reducing or readers[uses[0].buffer])
            )
        if not (comp.reducing or too_deep or too_often or needs_launch):
            inlined[comp.buffer] = cost
    return [buffer.name for buffer in inlined]


def with_scan_epilogues(schedule: BaseSchedule) -> BaseSchedule:
    """Inline each scan that its reader can take."""
    for name, nest in schedule.state.nests.items():
        if scans_in(nest.tensor.body):
            with suppress(ScheduleError):
                schedule = schedule.inline(name)
    return schedule


def own_axes(read: Element, reader: Computation) -> tuple[Var, ...] | None:
    """The axes that index the read, if each index is a distinct, whole spatial axis of the reader."""
    pairs = [(index, size) for index, size in zip(read.indices, read.buffer.shape) if size is not ONE]
    axes = tuple(i for i, size in pairs if isinstance(i, Var) and i in reader.spatial and i.stop is size)
    return axes if len(set(axes)) == len(pairs) else None


def with_epilogues(
    schedule: BaseSchedule, comps: list[Computation], fixed: Collection[str] = ()
) -> BaseSchedule:
    """Inline each reduction whose only use is elementwise, so that its reader becomes its epilogue."""
    readers = readers_of(comps)
    taken: dict[Computation, list[Expr | None]] = {}  # a reader has one set of reduction loops for them all
    for comp in reversed(comps):
        if comp.reducing and comp.buffer not in schedule.graph.outputs and len(readers[comp.buffer]) == 1:
            [(reader, read)] = readers[comp.buffer]
            lengths = [axis.stop for axis in schedule.state.nests[comp.name].reduction_axes]
            is_open = reader.name not in fixed and comp.name not in fixed and _can_share(reader, read, comp)
            if is_open and _is_one_to_one(read, reader) and taken.get(reader, lengths) == lengths:
                merged = schedule.inline(comp.name)
                if comp.name in merged.state.inlined:  # its reader could not take its loops
                    continue
                is_reshaped = own_axes(read, reader) is None and is_tiled(comp)
                if not is_reshaped or is_tiled(
                    with_split_axes(merged, Computation.of(merged.state, reader.name))[1]
                ):
                    schedule, taken[reader] = merged, lengths
    return schedule


def _can_share(reader: Computation, read: Element, comp: Computation) -> bool:
    """Whether the reader has no reduction, or one that reads the same rows and does not wait for this one."""
    if reader.is_irregular or (reader.reducing and comp.is_irregular) or nodes_of_kind(reader.body, Iterate):
        return False
    if not reader.reducing:
        return True
    terms = term_reads(reader)
    is_alike = [axis.stop for axis in reader.reducing] == [axis.stop for axis in comp.reducing]
    same_rows = not comp.reads_of.keys().isdisjoint(
        t.buffer for t in terms if t.variables & {*reader.reducing}
    )
    return is_alike and same_rows and read not in terms and not is_tiled(reader) and not is_tiled(comp)


def _is_one_to_one(read: Element, reader: Computation) -> bool:
    """Whether no two of the reader's elements read one cell, as with a transpose, a reshape or a slice."""
    axes = non_unit(reader.spatial)
    if (own := own_axes(read, reader)) is not None:
        return len(own) == len(axes)
    offset = simple_form(read.offset)
    is_whole = read.buffer.static_shape is None or 2 * volume(axes) > math.prod(read.buffer.static_shape)
    is_plain = (
        is_whole and not any(index.buffers for index in read.indices) and read in _always_read(reader.body)
    )
    return is_plain and (offset == simple_form(reader.store.offset) or tells_apart([offset], axes))


def _always_read(body: Expr) -> list[Expr]:
    """The nodes that are evaluated whatever the conditions are."""
    return postorder(body, lambda node: not isinstance(node, Select))


def with_aliases(schedule: BaseSchedule) -> BaseSchedule:
    """Alias a tensor's second read in a contraction or transpose, so that each read gets its own tile."""
    for comp in computations_of(schedule):
        if comp.is_irregular or not comp.read_two_ways:
            continue
        apart = comp.with_aliases()
        contraction = Contraction.of(apart)
        tiled = contraction.operands if contraction else apart.main_accesses if crossing_reads(apart) else ()
        for read in comp.read_two_ways:
            if any(access.buffer is read.buffer for access in tiled):
                name = fresh_name(read.buffer.name, schedule.state.names)
                place = comp.reads_of[read.buffer].index(read)
                options = {"read": place} if place != 1 else {}
                schedule = schedule.alias(read.buffer.name, name, reader=comp.name, **options)
    return schedule
