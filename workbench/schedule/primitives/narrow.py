"""The `narrow` primitive: a tensor that only contractions read is stored in its 16-bit NumPy type.

Between launches, an inexact 16-bit tensor is kept in float32. Each reader may round it, and this step does so
once for all of them, as for the queries, keys and values that one product computes.
"""

from dataclasses import replace
from functools import partial

from workbench import ir
from workbench.errors import ScheduleError
from workbench.schedule.state import State


def narrow(state: State, tensor: str) -> State:
    nest = state.nest("narrow", tensor)
    old, refusal = nest.tensor.buffer, partial(ScheduleError, "narrow", repr(nest.name))
    if (
        old in state.graph.outputs
        or state.is_part_of_scatter(nest.name)
        or not ir.is_pointwise(nest.tensor.body)
    ):
        raise refusal("it is an output, a scan or a scatter", "leave this step out")
    readers = [
        other for other in (*state.nests.values(), *state.inlined_outputs) if nest.name in state.reads(other)
    ]
    bodies = [state.formula(reader) if reader.name in state.nests else None for reader in readers]
    if state.aliases or state.recomputed or any(body is None for body in bodies):
        raise refusal(
            "it follows an alias, or the inline of a reduction or an output", "take this step first"
        )

    def is_rounded_read(node: ir.Expr) -> bool:
        return (
            isinstance(node, ir.Roundable) and isinstance(node.value, ir.Element) and node.value.buffer is old
        )

    nodes = [
        node
        for body in bodies
        if body is not None
        for node in ir.postorder(body, lambda n: not is_rounded_read(n))
    ]
    types = {node.to for node in nodes if isinstance(node, ir.Roundable) and is_rounded_read(node)}
    if len(types) != 1 or any(isinstance(node, ir.Element) and node.buffer is old for node in nodes):
        reason = "not every read of it is a contraction's operand whose NumPy type is a 16-bit float"
        raise refusal(reason, "convert it with astype, or leave this step out")
    new = replace(old, dtype=types.pop())

    def widened(node: ir.Expr) -> ir.Expr:
        return ir.Element(new, node.operands[0].operands).astype(old.dtype) if is_rounded_read(node) else node

    for reader, body in zip(readers, bodies):
        assert body is not None
        state = state.with_nest(reader.with_body(ir.transform(body, widened)))
    stored = replace(nest.tensor, buffer=new, body=nest.tensor.body.astype(new.dtype))
    return state.with_nest(replace(nest, tensor=stored))
