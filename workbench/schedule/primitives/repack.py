"""The `repack` primitive: a reader gets a copy of a tensor with its dimensions in another order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from workbench import ir
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.schedule.loop_nest import Nest
from workbench.schedule.primitives.placement import require_order
from workbench.schedule.reductions import reductions_in
from workbench.schedule.state import State


def repack(
    state: State, tensor: str, name: str, order: Sequence[int], reader: str | None, rounded: bool
) -> State:
    old, nest = state.buffer("repack", tensor), state.nest("repack a tensor for", reader)
    refusal, body = partial(ScheduleError, "repack", repr(tensor)), state.formula(nest)
    require_order("repack", old, "order", order)
    if not isinstance(name, str) or not name or name in state.names:
        raise refusal("its copy needs a new name", "choose another")
    if state.aliases or state.stagings or state.attached or body is None:
        raise refusal(
            "it follows an alias, a placement, or the inline of a reduction", "take this step first"
        )
    if old not in body.buffers or state.is_part_of_scatter(nest.name):
        raise refusal(f"{nest.name!r} does not read it, or is a scatter", "name another of its readers")

    # Where reductions read it, other reads keep the original, whose order suits the result's.
    parts: list[ir.Expr] = [total for total in reductions_in(body) if old in total.buffers] or [body]
    marks = {node for node in ir.postorder_of_all(parts) if rounded and _is_rounded_read(node, old)}
    types = {mark.to for mark in marks if isinstance(mark, ir.Roundable)}
    others = (
        node for node in ir.postorder_of_all(parts, lambda n: n not in marks) if isinstance(node, ir.Element)
    )
    if rounded and (len(types) != 1 or any(read.buffer is old for read in others)):
        reason = "not every read of it is a contraction's operand whose NumPy type is a 16-bit float"
        raise refusal(reason, "leave out `rounded`, or convert it with astype")
    new = ir.Buffer(name, types.pop() if rounded else old.dtype, tuple(old.shape[d] for d in order))

    def moved(node: ir.Expr) -> ir.Expr:
        match node:
            case ir.Element(buffer, indices) if buffer is old:
                return new[tuple(indices[dimension] for dimension in order)].astype(old.dtype)
            case ir.Roundable(value) if rounded and value.buffers == {new}:
                return value
        return node

    axes = tuple(ir.variable(f"d{d}", 0, old.shape[d], f"{name}[]") for d in order)
    source = old[tuple(axes[order.index(dimension)] for dimension in range(len(order)))]
    changed: dict[ir.Expr, ir.Expr] = {part: ir.transform(part, moved) for part in parts}
    body = ir.transform(body, lambda node: changed.get(node, node), lambda node: node not in changed)
    nests: dict[str, Nest] = {}
    for other in state.nests.values():
        if other is nest:
            nests[name] = Nest.plain(Computed(new, axes, source.astype(new.dtype)))
        nests[other.name] = nest.with_body(body) if other is nest else other
    return replace(state, nests=nests)


def _is_rounded_read(node: ir.Expr, tensor: ir.Buffer) -> bool:
    """Whether it is an element of the tensor, or else zero, that may be rounded to 16 bits."""
    match node:
        case ir.Roundable(ir.Element(buffer) | ir.Select(_, ir.Element(buffer), ir.Const(0))):
            return buffer is tensor and len(ir.loads(node)) == 1
    return False
