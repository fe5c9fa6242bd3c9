"""The `stack` primitive: several reductions become the rows of one tensor, and so share its loops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter

from workbench import ir
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.ir.names import fresh_name
from workbench.schedule.loop_nest import Nest
from workbench.schedule.reductions import extents_of, non_unit, renamed_axes
from workbench.schedule.state import State


def stack(state: State, names: Sequence[str], into: str | None) -> State:
    """Replace M[i] and S[i] by reads of M_S[which, i]. Its loop `which` stands inside the reduction's."""
    refusal = partial(ScheduleError, "stack", ", ".join(map(repr, names)) or "nothing")
    nests = [state.nest("stack", name) for name in names]
    if len(set(nests)) < max(len(nests), 2):
        raise refusal("it takes two or more distinct tensors", "name each once")
    if reason := why_not_stackable(nests):
        raise refusal(reason, "use compute_at to put them in one launch")
    for nest in nests:
        if not state.is_unscheduled(nest):
            raise refusal(f"{nest.name!r} has been scheduled already", "stack first, then schedule the stack")
    name = fresh_name("_".join(nest.name for nest in nests), state.names) if into is None else into
    if not isinstance(name, str) or not name or name in state.names:
        raise refusal(f"`into` is {name!r}, and the stack needs a new name", "choose another")

    stacked = _stacked(state, nests, name)
    for number, nest in enumerate(nests):
        read = stacked.tensor.buffer[ir.const(number), *non_unit(nest.tensor.axes)].astype(
            nest.tensor.body.dtype
        )
        state = state.with_nest(Nest.plain(replace(nest.tensor, body=read)))
    try:
        return producers_first(state.with_nest(stacked))
    except CycleError:
        reason = "the terms of one need the finished value of another"
        raise refusal(reason, "for a softmax or a variance, take `online` first") from None


def why_not_stackable(nests: Sequence[Nest]) -> str:
    """Why these tensors' shapes or types keep them from sharing loops, or nothing if they can."""
    if not all(nest.reduction_axes for nest in nests):
        return "each must have a reduction"
    if any(ir.nodes_of_kind(nest.tensor.body, ir.RaggedReduce) for nest in nests):
        return "each ragged reduction has bounds of its own"
    if len({(extents_of(non_unit(nest.tensor.axes)), extents_of(nest.reduction_axes)) for nest in nests}) > 1:
        return "their shapes differ, or the lengths of their reductions"
    if len({nest.tensor.body.dtype for nest in nests}) > 1 and not all(_is_float(nest) for nest in nests):
        return "no one type holds all their values"
    return ""


def _is_float(nest: Nest) -> bool:
    return nest.tensor.body.dtype.is_float


def _stacked(state: State, nests: Sequence[Nest], name: str) -> Nest:
    """The nest of the new tensor, with the first tensor's loops and then `which`."""
    rows, terms = non_unit(nests[0].tensor.axes), nests[0].reduction_axes
    *axes, which = renamed_axes((*rows, *terms, ir.variable("which", 0, len(nests))), name, ())
    spatial, reducing = tuple(axes[: len(rows)]), tuple(axes[len(rows) :])
    dtypes = {nest.tensor.body.dtype for nest in nests}
    dtype = dtypes.pop() if len(dtypes) == 1 else ir.FLOAT64 if ir.FLOAT64 in dtypes else ir.FLOAT32

    values: dict[ir.Expr, ir.Expr] = {}  # by the element that each is

    def add_value(nest: Nest) -> None:
        own: dict[ir.Expr, ir.Expr] = dict.fromkeys(nest.tensor.axes, ir.ZERO)
        own |= zip(non_unit(nest.tensor.axes) + nest.reduction_axes, axes)

        def renamed(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Reduce) and node.axes == nest.reduction_axes:  # not an inlined one
                return replace(node, axes=reducing)
            return own.get(node, node)

        # One result may be made from another once both are finished, as in max(x) - min(x).
        body, element = (
            ir.transform(e, renamed) for e in (nest.tensor.body, nest.tensor.buffer[nest.tensor.axes])
        )
        values[element] = ir.transform(
            body, lambda n: values.get(n, n), lambda n: not isinstance(n, ir.Reduce)
        )

    ordered = [nest for nest in state.nests.values() if nest in nests]
    for nest in ordered:
        add_value(nest)
    rows_of = dict(zip(ordered, values.values()))
    body = rows_of[nests[-1]].astype(dtype)
    for number, nest in reversed(list(enumerate(nests[:-1]))):
        body = ir.Select(which.equals(number), rows_of[nest].astype(dtype), body)
    buffer = ir.Buffer(name, dtype, extents_of((which, *spatial)))
    nest = Nest.plain(Computed(buffer, (which, *spatial), body), reducing)
    return replace(nest, loops=(*nest.loops[1:], nest.loops[0]))


def producers_first(state: State) -> State:
    """The state with each nest after those that it reads."""
    sorter = TopologicalSorter[str](dict.fromkeys(state.nests, ()))
    for name, nest in state.nests.items():
        sorter.add(name, *sorted(read for read in state.reads(nest) if read in state.nests))
    return replace(state, nests={name: state.nests[name] for name in sorter.static_order()})
