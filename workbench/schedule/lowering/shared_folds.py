"""An inlined output that repeats its launch's reductions, such as a log-sum-exp, takes their results."""

from dataclasses import replace

from workbench import ir
from workbench.arith import simplify
from workbench.schedule.loop_nest import Nest
from workbench.schedule.reductions import Fold, extents_of, reductions_in


def with_shared_folds(
    nest: Nest, folds: tuple[Fold, ...], value: ir.Expr, name: str
) -> tuple[tuple[Fold, ...], ir.Expr]:
    """The value in terms of the folds' results, where it can be, and the folds with those results added."""
    shared, results = list(folds), dict[ir.Expr, ir.Expr]()
    for total in reductions_in(value):
        if extents_of(total.axes) != extents_of(nest.reduction_axes):
            continue
        terms = tuple(
            _as_in(nest, ir.substitute(x, dict(zip(total.axes, nest.reduction_axes)))) for x in total.term
        )
        for place, fold in enumerate(shared):
            if (reducer := _from_state_of(fold, total.reducer, terms)) and total not in results:
                var = ir.Var(
                    f"shared{len(results)}", reducer.result.dtype, role=ir.Role.TEMPORARY, owner=name
                )
                shared[place] = replace(fold, other_results=(*fold.other_results, (var, reducer)))
                results[total] = var.astype(total.dtype)
    return tuple(shared), ir.transform(
        value, lambda n: results.get(n, n), lambda n: not isinstance(n, ir.Reduce)
    )


def _as_in(nest: Nest, term: ir.Expr) -> ir.Expr:
    """The term, with the reads that the nest's own terms have in place of their precomputed parts."""
    reads = {simplify(ir.unrounded(part)): read for part, read in nest.precomputed}
    return simplify(
        ir.transform(simplify(ir.unrounded(term)), lambda n: reads.get(n, n), lambda n: n not in reads)
    )


def _from_state_of(fold: Fold, reducer: ir.Reducer, terms: tuple[ir.Expr, ...]) -> ir.Reducer | None:
    """A reducer whose result, from the fold's state, is that of this reduction."""
    own, values = fold.reducer, tuple(simplify(ir.unrounded(value)) for value in fold.values)
    if isinstance(own, ir.ExpSumReducer) and reducer.name == "max" and terms == values[:1]:
        return replace(own, result=own.old[0])
    is_alike = (own.identity, own.combined, values) == (reducer.identity, reducer.combined, terms)
    return reducer if is_alike and not own.locates else None
