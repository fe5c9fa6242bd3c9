"""The `factor` primitive: a long reduction becomes one over runs of its terms, which a new tensor holds.

    M[i] = max(X[i, k], k)    ->    M_runs[which, i, run] = max(X[i, size*run + k], k)
                                    M[i] = max(M_runs[0, i, run], run)

Unlike split-K, this leaves the second step an ordinary tensor, so each block of a reader can repeat it.
`which` counts the parts of all the reductions' states.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from graphlib import CycleError

from workbench import ir
from workbench.arith import ceil_div, simplify
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.ir.names import fresh_name
from workbench.schedule.indexing import unravel
from workbench.schedule.loop_nest import Nest
from workbench.schedule.primitives.loops import whole_number
from workbench.schedule.primitives.stack import producers_first
from workbench.schedule.reductions import extents_of, non_unit, reductions_in, renamed_axes
from workbench.schedule.state import State


def factor(state: State, names: Sequence[str], size: int, into: str | None) -> State:
    culprit = ", ".join(map(repr, names)) or "nothing"
    refusal, nests = partial(ScheduleError, "factor", culprit), [state.nest("factor", name) for name in names]
    whole_number("factor", culprit, "size", size)
    totals = [total for nest in nests for total in reductions_in(nest.tensor.body)]
    if (
        not nests
        or len(set(nests)) < len(nests)
        or not all(x.reduction_axes and state.is_unscheduled(x) for x in nests)
    ):
        raise refusal("it takes distinct reductions that are not scheduled yet", "take this step first")
    if len({(extents_of(_rows_of(nest)), extents_of(nest.reduction_axes)) for nest in nests}) > 1:
        raise refusal("their shapes differ, or the lengths of their reductions", "factor each by itself")
    dtypes = {part.dtype for total in totals for part in total.reducer.old}
    is_mixed = len(dtypes) > 1 and not all(dtype.is_float for dtype in dtypes)
    if is_mixed or any(total.reducer.locates or isinstance(total, ir.RaggedReduce) for total in totals):
        reason = "their states must be floats or have one type, and they must not be ragged or give positions"
        raise refusal(reason, "bind a reduction loop to blocks instead")
    name = fresh_name("_".join([*names, "runs"]), state.names) if into is None else into
    if not isinstance(name, str) or not name or name in state.names:
        raise refusal(f"`into` is {name!r}, and the runs need a new name", "choose another")

    lengths = extents_of(nests[0].reduction_axes)
    length = simplify(reduce(ir.Expr.__mul__, lengths))
    loops: list[tuple[str, ir.Operand]] = [
        ("which", sum(len(x.reducer.old) for x in totals)),
        ("run", ceil_div(length, size)),
        ("k", size),
    ]
    which, run, k = (ir.variable(label, 0, extent) for label, extent in loops)
    *rows, run, k, which = renamed_axes((*_rows_of(nests[0]), run, k, which), name, ())
    runs = ir.Buffer(name, max(dtypes, key=lambda dtype: dtype.itemsize), extents_of((which, *rows, run)))
    position, parts = run * size + k, list[ir.Expr]()
    for nest in nests:
        values: dict[ir.Var, ir.Expr] = dict.fromkeys(nest.tensor.axes, ir.ZERO)
        values |= zip(_rows_of(nest) + nest.reduction_axes, [*rows, *unravel(position, lengths)])
        own = renamed_axes((run,), nest.name, nest.tensor.axes)
        merged: dict[ir.Expr, ir.Expr] = {}
        for total in reductions_in(nest.tensor.body):
            reducer, first = total.reducer, len(parts)
            inside = [
                ir.Select(position < length, ir.substitute(x, values), e)
                for x, e in zip(total.term, reducer.identity)
            ]
            term = tuple(map(simplify, inside))
            parts += [
                ir.Reduce(replace(reducer, result=part), term, (k,), part.dtype).astype(runs.dtype)
                for part in reducer.old
            ]
            states = tuple(
                [
                    runs[(n, *_rows_of(nest), *own)].astype(part.dtype)
                    for n, part in enumerate(reducer.old, first)
                ]
            )
            merged[total] = ir.Reduce(_for_states(reducer), states, own, total.dtype)
        body = ir.transform(nest.tensor.body, lambda n: merged.get(n, n), lambda n: n not in merged)  # noqa: B023
        state = state.with_nest(Nest.plain(replace(nest.tensor, body=body)))
    body = reduce(
        lambda rest, n: ir.Select(which.equals(n), parts[n], rest), range(len(parts) - 2, -1, -1), parts[-1]
    )
    nest = Nest.plain(Computed(runs, (which, *rows, run), body), (k,))
    try:
        return producers_first(state.with_nest(replace(nest, loops=(*nest.loops[1:], nest.loops[0]))))
    except CycleError:
        raise refusal("the terms of one need the finished value of another", "take `online` first") from None


def _for_states(reducer: ir.Reducer) -> ir.Reducer:
    """The reducer without its sweeps, which take single terms and not the states of whole runs."""
    return ir.Reducer(*reducer.fields()[: len(ir.Reducer.__match_args__)])


def _rows_of(nest: Nest) -> tuple[ir.Var, ...]:
    """The axes that the terms depend on. A stack's `which` is not among them."""
    used = {var for total in reductions_in(nest.tensor.body) for var in total.variables}
    return tuple([axis for axis in non_unit(nest.tensor.axes) if axis in used])
