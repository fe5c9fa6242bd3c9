"""Names for the tensors of whole-array operations: a variable's name, or else one such as `X_max`."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from workbench.frontend.graph import Computed
from workbench.frontend.trace_state import TraceState
from workbench.frontend.variable_names import Holder
from workbench.ir import Buffer, Element, postorder
from workbench.ir.names import claim_name


def holders_of(
    tensors: Sequence[Computed], views: Container[Buffer], state: TraceState
) -> dict[Buffer, Holder]:
    """The variable for each tensor that has one. A view that is folded away passes its own on."""
    own = state.variables.holders
    holders = dict(own)
    for tensor in reversed(tensors):
        if tensor.buffer in views and tensor.buffer in holders and len(tensor.body.buffers) == 1:
            (source,) = tensor.body.buffers
            if source in state.origins and source not in own:
                holders[source] = holders[tensor.buffer]
    return holders


def final_names(
    tensors: Sequence[Computed],
    kept: Container[Buffer],
    outputs: Container[Buffer],
    holders: Mapping[Buffer, Holder],
    state: TraceState,
) -> dict[Buffer, str]:
    """A name for each tensor of a whole-array operation. Those of the kept ones are unique."""
    derived = [tensor for tensor in tensors if tensor.buffer in state.origins]
    by_variable: dict[str, list[Buffer]] = defaultdict(list)
    for tensor in derived:
        if tensor.buffer in kept and tensor.buffer in holders:
            by_variable[holders[tensor.buffer].name].append(tensor.buffer)
    names, taken = {}, set(state.names)
    for name, held in by_variable.items():
        if name not in taken:  # the last that the outermost frame has held
            names[min(reversed(held), key=lambda buffer: holders[buffer].depth)] = claim_name(name, taken)
    for name, held in by_variable.items():
        for number, buffer in enumerate([buffer for buffer in held if buffer not in names], 1):
            names[buffer] = claim_name(f"{name}_{number}", taken)

    stems: dict[Buffer, str] = {}  # the nearest named tensor that each is computed from
    for tensor in derived:
        buffer, nodes = tensor.buffer, postorder(tensor.body, lambda node: not isinstance(node, Element))
        sources = (stems.get(node.buffer, node.buffer.name) for node in nodes if isinstance(node, Element))
        stem = stems[buffer] = names.get(buffer) or next(filter(None, sources), "")
        if buffer not in names:
            wanted = "result" if buffer in outputs else f"{stem}_{state.origins[buffer].hint}".lstrip("_")
            held_as = holders[buffer].name if buffer in holders else stem or wanted
            names[buffer] = claim_name(wanted, taken) if buffer in kept else held_as
    return names
