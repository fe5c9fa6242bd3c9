"""Deriving a reduction's loop bounds from the mask of its terms, so that masked terms cost nothing.

    for step in range(128):                         for step in range(min(128, (L[i] + 31) // 32)):
        k = 32*step + thread                 ->         ...
        acc += where(k < L[i], X[i, k], 0)

The terms keep their mask, so the bounds need only leave out iterations in which no term counts.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from math import inf

from workbench import ir
from workbench.arith import bounds, greatest, negated, prove, simplify, slack
from workbench.frontend.range_checks.reads import needs_data
from workbench.schedule.lowering.mask_tests import data_parts, implied_forms, only_where
from workbench.schedule.reductions import Fold

_SHORT_AXIS = 32  # a loop of a fixed length up to this is better unrolled than shortened
_MOST_ADDENDS = 16


def mask_conditions(terms: Sequence[ir.Expr], reducer: ir.Reducer, axes: Collection[ir.Var]) -> list[ir.Expr]:
    """Comparisons of indices, each of which fails only where a term changes nothing."""
    identities = reducer.identity[-len(terms) :]
    if isinstance(reducer, ir.ExpSumReducer):  # exp(-inf) leaves nothing of a weight
        return list(exponent_conditions(terms[0], axes))
    found = [list(_conditions(term, start, axes)) for term, start in zip(terms, identities)]
    return [condition for condition in found[0] if all(condition in others for others in found)]


def exponent_conditions(x: ir.Expr, axes: Collection[ir.Var]) -> Iterator[ir.Expr]:
    """The mask conditions of an exponent. Its -inf may be added to the scores, or be scaled with them."""
    pending = [x]
    while pending and len(pending) < _MOST_ADDENDS:
        match node := pending.pop():
            case ir.Apply("add", args):
                pending += args
            case ir.Apply("sub", (minuend, _)):
                pending.append(minuend)
            case ir.Apply("mul" | "rounded_mul" | "div" | "fma", (value, ir.Const(k), *rest)) if 0 < k < inf:
                pending += [value, *rest]
            case ir.Apply("fma", (_, _, addend)):
                pending.append(addend)
            case ir.Cast(value) if value.dtype.is_float:
                pending.append(value)
            case _:
                yield from _conditions(node, ir.const(-inf, node.dtype), axes)


def _conditions(term: ir.Expr, identity: ir.Expr, axes: Collection[ir.Var]) -> Iterator[ir.Expr]:
    """The comparisons of indices in the `where`s that choose between a term and the identity."""
    # Data that a condition reads may exist only if the reduction has terms, and the outer conditions hold.
    path: list[ir.Expr] | None = [k.stop > 0 for k in axes if k.stop is not None and not prove(k.stop > 0)]
    while isinstance(term, ir.Select | ir.Cast):
        if isinstance(term, ir.Cast):
            if not _keeps_value(term):
                return
            term = term.value
            continue
        if _same_number(term.otherwise, identity):
            test, term = term.condition, term.then
        elif _same_number(term.then, identity):
            test, term = negated(term.condition), term.otherwise
        else:
            return
        for form in (form for part in ir.conjuncts(test) for form in implied_forms(part, axes)):
            index = form.expr()
            is_long = max(bounds(k)[1] for k in index.variables.intersection(axes)) >= _SHORT_AXIS
            if path is not None if needs_data(index) else is_long:
                yield only_where(path or [], index) >= 0
        path = [*path, test] if path is not None and test.variables.isdisjoint(axes) else None


def _keeps_value(cast: ir.Cast) -> bool:
    """Whether an identity is the same number after this conversion."""
    source = cast.value.dtype
    return (
        cast.dtype.is_float
        or source is ir.BOOL
        or (source.kind == cast.dtype.kind and source.itemsize <= cast.dtype.itemsize)
    )


def _same_number(value: ir.Expr, identity: ir.Expr) -> bool:
    return isinstance(value, ir.Const) and isinstance(identity, ir.Const) and value.value == identity.value


def common_conditions(folds: Sequence[Fold], axes: Collection[ir.Var]) -> list[ir.Expr]:
    """The conditions of the mask that all these reductions have."""
    found = [mask_conditions(fold.values[fold.reducer.locates :], fold.reducer, axes) for fold in folds]
    return (
        [condition for condition in found[0] if all(condition in others for others in found)] if found else []
    )


def shortened(loop: ir.For, conditions: Sequence[ir.Expr], varies: Callable[[ir.Expr], bool]) -> ir.For:
    """The loop without the iterations in which a condition fails throughout.

    `varies` tells which parts of an index change within one iteration, such as an inner loop's variable.
    """
    start, stop = loop.start, loop.stop
    for condition in conditions:
        form = slack(condition)
        if form is None or (
            list(form.involving([loop.var]).terms) != [loop.var] and loop.var.stop is not ir.ONE
        ):
            continue
        step = form.terms.get(loop.var, -1)  # the variable of a loop that runs once has been simplified away
        rest = form - form.involving([loop.var])
        if any(map(varies, data_parts(rest.expr()))):
            continue
        # The condition is `step * var + rest >= 0`, and `room` is the most that `rest` can be.
        if (room := greatest(rest.expr(), varies)) is not None and step < 0:
            stop = simplify(ir.apply("min", stop, room // -step + 1))
        elif room is not None:
            start = simplify(ir.apply("max", start, -(room // step)))
    return replace(loop, start=start, stop=stop)
