"""The primitives that say where a tensor is computed or kept. Most of their checks run during lowering."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.arith import simplify
from workbench.errors import ScheduleError, suggest
from workbench.ir import (
    ONE,
    Buffer,
    Element,
    Expr,
    Iterate,
    Layout,
    Ranked,
    Reduce,
    Scope,
    Select,
    is_pointwise,
    loads,
    postorder,
    substitute,
    transform,
)
from workbench.schedule.loop_nest import Nest
from workbench.schedule.primitives.loops import whole_number
from workbench.schedule.reductions import extents_of, non_unit, reductions_in, separate_reductions
from workbench.schedule.scans import scans_in
from workbench.schedule.scatters import is_update
from workbench.schedule.state import LoopLevel, Staging, State
from workbench.targets import WIDEST_ACCESS

MAX_BUFFERS = 8
MAX_WIDTH = 64
_SCOPES = ("shared", "local")
_ALIAS_CONFLICT = "an alias reads it from global memory", "leave out one of the two steps"


def stage(
    state: State,
    tensor: str,
    scope: str,
    at: str,
    pad: int,
    swizzle: bool | int,
    layout: Sequence[int] | None,
    width: int | None,
    buffers: int,
    bulk: bool = False,
) -> State:
    buffer, culprit = state.buffer("stage", tensor), repr(tensor)
    if scope not in _SCOPES:
        raise ScheduleError("stage", culprit, f"{scope!r} is not a place", suggest(scope, _SCOPES))
    host, loop = state.find("stage at", at)
    if tensor in state.bases and is_update(state.nests[state.bases[tensor].name].tensor):
        reason = "only the cells that its scatter updates have values"
        raise ScheduleError("stage", culprit, reason, "leave this step out")
    if host.name == tensor and is_update(host.tensor):
        fix = f"take scatter({tensor!r}, 'shared', at=...) for a private copy"
        raise ScheduleError("stage", culprit, "its loops update cells that they do not own", fix)
    widest = WIDEST_ACCESS // buffer.dtype.itemsize
    group = widest if swizzle is True else whole_number("stage", culprit, "swizzle", swizzle or 0, 0)
    if layout is not None:
        require_order("stage", buffer, "layout", layout)
    staging = Staging(
        tensor,
        Scope(scope),
        LoopLevel(host.name, loop.key),
        Layout(tuple(layout) if layout else None, whole_number("stage", culprit, "pad", pad, 0), group),
        None if width is None else whole_number("stage", culprit, "width", width),
        whole_number("stage", culprit, "buffers", buffers),
        bulk is True,
    )
    if not isinstance(bulk, bool):
        raise staging.error(f"bulk is {bulk!r}", "give True or False")
    if bulk and (scope == "local" or pad or layout or width or group not in (0, widest)):
        reason = "a bulk copy fills shared memory row by row, with no gaps, and swizzles groups of 16 bytes"
        raise staging.error(reason, "stage it in 'shared' with no option but `swizzle=True` and `buffers`")
    if group & (group - 1) or (width or 1) & ((width or 1) - 1) or (width or 1) > MAX_WIDTH:
        raise staging.error("width and swizzle count elements in powers of two", f"use 1, 2, ... {widest}")
    if scope == "local" and (staging.layout != Layout() or buffers > 1):
        reason = "registers have no padding, swizzle, layout or buffers"
        raise staging.error(reason, "stage it in 'shared' for those")
    if buffers > (1 if staging.is_result else MAX_BUFFERS):
        raise staging.error(f"an input can have up to {MAX_BUFFERS} buffers, and a result one", "use fewer")
    if any((s.tensor, s.scope, s.level.tensor) == (tensor, scope, host.name) for s in state.stagings):
        raise staging.error("it is already staged there for this tensor", "keep one of the two steps")
    return replace(state, stagings=(*state.stagings, staging))


def alias(state: State, tensor: str, name: str, read: int, reader: str | None) -> State:
    buffer, nest = state.original(state.buffer("alias", tensor)), state.nest("alias a read by", reader)
    [body] = state.expanded([nest.tensor.body])
    reads = [load for load in loads(body) if load.buffer is buffer]
    if len(reads) < 2 or whole_number("alias", repr(tensor), "read", read, 0) >= len(reads):
        reason = f"{nest.name!r} reads it as {' and '.join(map(str, reads)) or 'nothing'}"
        fix = "choose one of several reads, counting from 0; a lone read can be staged as it is"
        raise ScheduleError("alias", f"read {read} of {tensor!r}", reason, fix)
    if tensor in state.attached:
        raise state.misplaced(tensor, *_ALIAS_CONFLICT)
    if tensor in state.inlined:
        raise ScheduleError("alias", repr(tensor), *_ALIAS_CONFLICT)
    is_shared = any(old.buffer is buffer and new.name == name for old, new in state.aliases.items())
    if not is_shared and (not isinstance(name, str) or not name or name in state.names):
        raise ScheduleError("alias", f"{tensor!r} as {name!r}", "it needs a new name", "choose another")
    return replace(state, aliases={**state.aliases, reads[read]: replace(buffer, name=name)})


def _refuse_if_aliased(state: State, step: str, tensor: str) -> None:
    if any(read.buffer.name == tensor for read in state.aliases):
        raise ScheduleError(step, repr(tensor), *_ALIAS_CONFLICT)


def _refuse_if_scattered(state: State, step: str, tensor: str) -> None:
    if state.is_part_of_scatter(tensor):
        reason = "a scatter's cell is finished only after all its updates, so it needs launches of its own"
        raise ScheduleError(step, repr(tensor), reason, "leave this step out")


def layout(state: State, tensor: str, order: Sequence[int]) -> State:
    """Replace an input by the array that holds it, whose dimensions are in this order."""
    old = state.buffer("lay out", tensor)
    require_order("lay out", old, "order", order)
    if old not in state.graph.inputs:
        raise ScheduleError("lay out", repr(tensor), "it is not an input", "name one of the program's arrays")
    if tensor in state.layouts or any(staging.tensor == tensor for staging in state.stagings):
        reason = "it has a layout already, or is staged"
        raise ScheduleError("lay out", repr(tensor), reason, "give it one layout, before any other step")
    _refuse_if_aliased(state, "lay out", tensor)
    new = replace(old, shape=tuple(old.shape[dimension] for dimension in order))

    def moved(node: Expr) -> Expr:
        if isinstance(node, Element) and node.buffer is old:
            return Element(new, tuple(node.indices[dimension] for dimension in order))
        return node

    graph = replace(state.graph, params=tuple(new if param is old else param for param in state.graph.params))
    state = state.with_bodies(lambda body: transform(body, moved, lambda node: old in node.buffers))
    return replace(state, graph=graph, layouts={**state.layouts, tensor: tuple(order)})


def require_order(step: str, tensor: Buffer, name: str, order: Sequence[int]) -> None:
    dimensions = list(range(len(tensor.shape)))
    is_numbers = isinstance(order, list | tuple) and all(type(entry) is int for entry in order)
    if not is_numbers or sorted(order) != dimensions:
        fix = f"list each of the dimensions {dimensions} once, slowest first"
        raise ScheduleError(step, repr(tensor.name), f"{name} is {order!r}", fix)


def compute_at(state: State, tensor: str, at: str, keep: bool) -> State:
    producer = state.nest("compute", tensor)
    if not isinstance(keep, bool):
        raise ScheduleError("compute", repr(tensor), f"keep is {keep!r}", "pass True or False")
    _refuse_if_aliased(state, "compute", producer.name)
    _refuse_if_scattered(state, "compute", producer.name)
    host, loop = state.find("compute at", at, skip=producer.name)
    if producer is host or any(level.tensor == producer.name for level in state.levels_around(host.name)):
        fix = "name a consumer's loop"
        raise ScheduleError("compute", f"{tensor!r} at {at!r}", "that loop is inside it", fix)
    attached = {**state.attached, producer.name: LoopLevel(host.name, loop.key)}
    return replace(
        state, attached=attached, kept=state.kept - {producer.name} | ({producer.name} if keep else set())
    )


def duplicate(state: State, tensor: str, name: str, reader: str | None) -> State:
    producer, consumer = state.nest("duplicate", tensor), state.nest("duplicate a tensor for", reader)
    _refuse_if_scattered(state, "duplicate", producer.name)
    old, body = producer.tensor.buffer, state.formula(consumer)
    if body is None or old not in body.buffers:
        reason = f"{consumer.name!r} does not read it, or holds an inlined reduction"
        raise ScheduleError(
            "duplicate", repr(tensor), reason, "name one of its readers, before inlining reductions"
        )
    if not isinstance(name, str) or not name or name in state.names:
        raise ScheduleError("duplicate", f"{tensor!r} as {name!r}", "it needs a new name", "choose another")
    new = replace(old, name=name)

    def renamed(node: Expr) -> Expr:
        return Element(new, node.indices) if isinstance(node, Element) and node.buffer is old else node

    nests = {}
    for nest in state.nests.values():
        nests[nest.name] = nest.with_body(transform(body, renamed)) if nest is consumer else nest
        if nest is producer:
            nests[name] = replace(producer, tensor=replace(producer.tensor, buffer=new))
    return replace(state, nests=nests)


def inline(state: State, tensor: str) -> State:
    nest = state.nest("inline", tensor)
    _refuse_if_aliased(state, "inline", nest.name)
    _refuse_if_scattered(state, "inline", nest.name)
    staged = {staging.level.tensor for staging in state.stagings}
    staged |= set() if state.can_fill_a_tile(nest) else {staging.tensor for staging in state.stagings}
    if nest.name in staged or any(level.tensor == nest.name for level in state.attached.values()):
        reason = "it is staged, or something is placed at one of its loops"
        raise ScheduleError("inline", repr(tensor), reason, "leave out that step, or use compute_at")
    if len(state.nests) == 1:
        reason = "no other tensor is left to take it in"
        raise ScheduleError("inline", repr(tensor), reason, "leave this step out")
    state = replace(
        state,
        nests={name: other for name, other in state.nests.items() if other is not nest},
        attached={name: level for name, level in state.attached.items() if name != nest.name},
    )
    if scans_in(nest.tensor.body):
        return _merge_scan(state, nest)
    if nest.reduction_axes and (merged := _merge_reduction(state, nest)):
        return merged
    return replace(state, inlined={**state.inlined, nest.name: nest})


def _merge_scan(state: State, producer: Nest) -> State:
    """Make a scan's only reader its epilogue. It reads each element once, forwards or backwards."""
    source, nests = producer.tensor, (*state.nests.values(), *state.inlined_outputs)
    readers = [nest for nest in nests if producer.name in state.reads(nest)]
    reason = "a scan can join only its one reader, which has no reduction and reads each element once"
    refusal = ScheduleError("inline", repr(producer.name), reason, "leave this step out")
    if source.buffer in state.graph.outputs or len(readers) != 1 or readers[0].name not in state.nests:
        raise refusal
    [reader] = readers
    [body] = state.expanded([reader.tensor.body])
    reads = [read for read in loads(body) if read.buffer is source.buffer]
    if (
        len(reads) != 1
        or reader.reduction_axes
        or not is_pointwise(body)
        or state.is_part_of_scatter(reader.name)
    ):
        raise refusal
    # Each index must run over its whole dimension, up or down, along an axis of its own.
    cell = [simplify(index) for index in reads[0].indices]
    runs = {simplify(i): k for k in non_unit(reader.axes) for i in (k, extents_of((k,))[0] - 1 - k)}
    used = [runs.get(index) for index, size in zip(cell, source.buffer.shape) if size is not ONE]
    is_whole = all(
        axis is not None and axis.stop is size for axis, size in zip(used, extents_of(non_unit(source.axes)))
    )
    is_one_to_one = len(set(used)) == len(used) == len(non_unit(reader.axes))
    always_evaluated = postorder(body, lambda node: not isinstance(node, Select | Reduce | Iterate | Ranked))
    if not (is_whole and is_one_to_one and reads[0] in always_evaluated):
        raise refusal
    value = simplify(substitute(source.body, dict(zip(source.axes, cell))))
    return state.with_nest(
        reader.with_body(transform(body, lambda node: value if node is reads[0] else node))
    )


def _merge_reduction(state: State, producer: Nest) -> State | None:
    """Move an inlined reduction's loops into its consumers, as for an epilogue. None if one cannot."""
    source, outputs = producer.tensor, state.graph.outputs

    def put_in(node: Expr) -> Expr:
        if isinstance(node, Element) and node.buffer is source.buffer:
            return substitute(source.body, dict(zip(source.axes, node.indices)))
        return node

    # These have no loops of their own to take the reduction's.
    loose = [
        tensor.body for tensor in (*(x.tensor for x in state.inlined_outputs), *state.recomputed.values())
    ]
    if source.buffer in outputs or any(source.buffer in body.buffers for body in state.expanded(loose)):
        return None
    consumers = [nest for nest in state.nests.values() if producer.name in state.reads(nest)]
    for consumer, body in zip(consumers, state.expanded([nest.tensor.body for nest in consumers])):
        if source.buffer in body.buffers:
            merged = replace(consumer.tensor, body=transform(body, put_in))
            *helpers, merged = separate_reductions(merged, set(), inlining=consumer.reduction_axes)
            if helpers:
                return None
            consumer = replace(consumer, tensor=merged)
            if not reductions_in(merged.body):  # it is read inside a loop of the consumer's own
                return None
            if not consumer.reduction_axes:
                consumer = consumer.reducing(reductions_in(merged.body)[0].axes)
            state = state.with_nest(consumer)
    return state
