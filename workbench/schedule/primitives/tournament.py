"""The `tournament` primitive: `wb.top_k` in rounds, each made of ordinary reductions.

The k largest elements lie in the k groups that have the largest maxima. So a round takes some candidate
groups, and gives the best k of them. The next round's candidates are those, each split `fan` ways.

    best[c]    the largest element of candidate c
    rank[c]    how many candidates are ahead of c
    chosen[j]  the group that has rank j

In the last round a group is one element.
"""

from dataclasses import replace

from workbench import ir
from workbench.arith import ceil_div, simplify
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.ir.names import claim_name
from workbench.schedule.primitives.loops import whole_number
from workbench.schedule.reductions import extents_of, tensor_of
from workbench.schedule.state import State

_AMPLE_CANDIDATES, _LEAST_GROUP = 128, 32  # in the first round
_USUAL_LENGTH = 2**17  # that the rounds are planned for, if the length is symbolic


def tournament(state: State, tensor: str, fan: int, into: str | None) -> State:
    nest = state.nest("hold a tournament for", tensor)
    if not isinstance(ranked := nest.tensor.body, ir.Ranked) or not state.is_unscheduled(nest):
        reason = "it is not the positions of a wb.top_k, or is scheduled already"
        raise ScheduleError("hold a tournament for", repr(tensor), reason, "take this step first, on those")
    whole_number("hold a tournament for", repr(tensor), "the fan", fan, 2)
    *rows, place = nest.tensor.axes
    (k,), (length,), names = nest.tensor.buffer.shape[-1:], extents_of((ranked.axis,)), state.names
    assert isinstance(k, ir.Const)
    sizes = _group_sizes(length, k.value, fan)
    counting = ir.INT32 if isinstance(length, ir.Const) and length.value * fan < 2**30 else ir.INT64
    tensors: list[Computed] = []

    def define(name: str, last: ir.Var, body: ir.Expr) -> ir.Buffer:
        old = (*rows, last)
        buffer = ir.Buffer(claim_name(f"{into or nest.name}_{name}", names), body.dtype, extents_of(old))
        tensor = tensor_of(buffer, old, body)
        tensors.append(replace(tensor, body=simplify(tensor.body)))
        return buffer

    def reduced(reducer: str, term: ir.Expr, axis: ir.Var) -> ir.Expr:
        return ir.Reduce(ir.builtin_reducer(reducer, term.dtype, ir.ZERO), (term,), (axis,), term.dtype)

    chosen: ir.Buffer | None = None
    for number, size in enumerate(sizes):
        count = k * fan if chosen else ir.apply("max", ceil_div(length, size), k)
        c, other = (ir.variable(name, 0, simplify(count), "tournament") for name in ("c", "other"))

        def group(c: ir.Expr, chosen: ir.Buffer | None = chosen) -> ir.Expr:
            """The number of a candidate's group, among all the row's groups of this size."""
            if chosen is None:
                return c.astype(counting)
            return chosen[(*rows, c // fan)] * fan + (c % fan).astype(counting)

        # The clamp keeps the position an index. A group past the end holds nothing, and loses every tie.
        t = ir.variable("t", 0, size, "tournament")
        past_the_end = ceil_div(length, size).astype(ir.INT64)
        first = ir.apply("min", ir.apply("max", group(c).astype(ir.INT64), 0), past_the_end)
        position = simplify((first.astype(ir.INDEX) if chosen else c) * size + t)
        lowest = ir.const(ranked.value.dtype.lowest, ranked.value.dtype)
        value: ir.Expr = ir.Select(
            position < length, ir.substitute(ranked.value, {ranked.axis: position}), lowest
        )
        value = value.astype(ir.UINT8) if value.dtype is ir.BOOL else value
        best = define(f"best{number}", c, value if size is ir.ONE else reduced("max", value, t))
        groups = define(f"group{number}", c, group(c)) if chosen else None
        places = [groups[(*rows, x)] if groups else x for x in (other, c)]
        is_ahead = ir.is_ahead(best[(*rows, other)], places[0], best[(*rows, c)], places[1])
        rank = define(f"rank{number}", c, reduced("sum", is_ahead.astype(ir.INT32), other))
        has_rank = rank[(*rows, c)].equals(place.astype(ir.INT32))
        winner = reduced("max", ir.Select(has_rank, places[1].astype(counting), ir.const(0, counting)), c)
        chosen = define(f"chosen{number}", place, winner)
    assert chosen
    result = replace(nest.tensor, body=chosen[nest.tensor.axes].astype(ir.INT64))
    return state.with_tensors(nest.name, [*tensors, result])


def _group_sizes(length: ir.Expr, k: int, fan: int) -> list[ir.Expr]:
    """The elements of a group in each round. The first round of a long row has enough for many blocks."""
    longest = length.value if isinstance(length, ir.Const) else _USUAL_LENGTH
    candidates = max(k * fan, min(longest // _LEAST_GROUP, _AMPLE_CANDIDATES), 1)
    rounds = next(n for n in range(64) if -(-longest // fan**n) <= candidates)
    return [ir.const(fan**n) for n in range(rounds, -1, -1)]


def by_repeated_maxima(node: ir.Ranked) -> ir.Expr:
    """A rank's position for one thread: it finds the largest, then the largest behind that, and so on."""
    dtype, (length,) = node.value.dtype, extents_of((node.axis,))

    def entry(name: str) -> list[ir.Var]:
        """A value, and its position. That is -1 if there is none."""
        kinds = enumerate((dtype, ir.INT64))
        return [ir.Var(f"{name}{n}", kind, role=ir.Role.LOOP, owner="ranking") for n, kind in kinds]

    last, best, old = entry("last"), entry("best"), entry("old")
    none, place = ir.const(-1, ir.INT64), node.axis.astype(ir.INT64)
    takes_new = (best[1] >= 0) & ((old[1] < 0) | ir.is_ahead(*best, *old))
    reducer_for, term = ir.traced_reducer(
        old, best, tuple([ir.Select(takes_new, b, a) for a, b in zip(old, best)])
    )
    is_left = (last[1] < 0) | ir.is_ahead(last[0], last[1], node.value, place)
    parts = term((node.value, ir.Select(is_left, place, none)))
    step = tuple([ir.Reduce(reducer_for(n), parts, (node.axis,), last[n].dtype) for n in (0, 1)])
    start = (ir.const(0, dtype), none)
    return ir.Iterate(
        tuple(last), simplify(ir.apply("min", node.rank + 1, length)), start, ir.FALSE, step, 1, ir.INT64
    )
