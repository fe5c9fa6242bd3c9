"""The `online` rule for `sum((x - mean(x)) ** 2)`. Its state is a count, a sum and the squared deviations."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from math import isclose

import numpy as np

from workbench import ir
from workbench.arith import simplify
from workbench.ir import Apply, Cast, Const, Expr, Reduce
from workbench.ir.reducers import Parts
from workbench.schedule.reductions import extents_of, reductions_in, term_over


def squared_deviations(total: Reduce, define: Callable[[Expr], Expr], shifted: bool) -> Expr | None:
    """The sum in one pass, if it has that form. `define` spells out the reductions of the same row."""
    total = replace(total, term=(define(ir.unrounded(total.value)),))
    for first in reductions_in(total.value):
        is_alike = first.reducer.name == "sum" and extents_of(first.axes) == extents_of(total.axes)
        is_alike &= first.variables.isdisjoint(total.axes)
        if is_alike and (found := _squared_deviations(total, first, shifted)) is not None:
            return found
    return None


def _squared_deviations(total: Reduce, first: Reduce, shifted: bool) -> Reduce | None:
    """The pairwise update of Chan, Golub and LeVeque, which has no cancellation between large squares."""
    match total.value:
        case Apply("mul" | "rounded_mul", (deviation, again)) if deviation is again:
            x = term_over(first, total.axes)
        case _:
            return None
    found, wanted = _linear_terms(deviation, first), {**_linear_terms(x, first), first: -1.0}
    close = partial(isclose, rel_tol=float(np.finfo(total.dtype.numpy).eps) / 2)  # 1 / n is rounded
    if found.keys() != wanted.keys():
        return None
    if not any(all(close(found[part], sign * wanted[part]) for part in wanted) for sign in (1, -1)):
        return None

    def combine(old: Parts, new: Parts) -> Parts:
        count = old[0] + new[0]
        # Unfused products make the result the same whichever state comes first, so all threads agree.
        gap = ir.apply("rounded_mul", new[0], old[1]) - ir.apply("rounded_mul", old[0], new[1])
        scaled = gap * ir.apply(
            "rsqrt", ir.apply("max", old[0] * new[0] * count, 1.0)
        )  # 0 if a side is empty
        return count, old[1] + new[1], ir.apply("fma", scaled, scaled, old[2] + new[2])

    def finish(state: Parts) -> Expr:
        return state[2] + (state[1] - state[1])  # NaN if a term was infinite

    def find_mean(state: Parts, term: Parts) -> Parts:
        return state[0] + term[0], state[1] + term[1], state[2]

    def add_up(state: Parts, term: Parts) -> Parts:
        gap = term[1] - ir.apply("rounded_mul", state[1] / ir.apply("max", state[0], 1.0), term[0])
        return state[0], state[1], state[2] + gap * gap

    # Terms count from the row's first, so that a row far from zero keeps the digits of its deviations.
    x = x.value if isinstance(x, Cast) and x.value.dtype is total.dtype else x
    x = x - simplify(ir.substitute(x, dict.fromkeys(total.axes, ir.ZERO))) if shifted else x
    zero = ir.const(0, total.dtype)
    identity: dict[str, Expr] = dict.fromkeys(("count", "total", "squares"), zero)
    reducer = ir.with_sweeps(
        ir.make_reducer("squared_deviations", identity, combine, finish), find_mean, add_up
    )
    return replace(total, reducer=reducer, term=(ir.const(1, total.dtype), x.astype(total.dtype), zero))


def _linear_terms(value: Expr, first: Reduce) -> dict[Expr, float]:
    """A float expression as a sum of parts with constant factors, in which `first` stands for its mean."""
    count = simplify(reduce(Expr.__mul__, extents_of(first.axes)))
    factors: dict[Expr, float] = defaultdict(float, {value: 1.0})
    terms: dict[Expr, float] = defaultdict(float)
    for node in reversed(ir.postorder(value, lambda node: isinstance(node, Apply | Cast))):
        if not (factor := factors[node]):
            continue
        parts: list[tuple[Expr, float]] = []
        match node:
            case Cast(inner) if inner.dtype.is_float and node.dtype.itemsize > 2:
                parts = [(inner, 1)]
            case Apply("add" | "sub" as op, (a, b)):
                parts = [(a, 1), (b, 1 if op == "add" else -1)]
            case Apply("neg", (a,)):
                parts = [(a, -1)]
            case Apply("mul" | "rounded_mul" | "fma", (a, Const(k), *rest) | (Const(k), a, *rest)):
                parts = [(a, k), *((addend, 1) for addend in rest)]
            case Apply("div", (a, Const(k))) if k:
                parts = [(a, 1 / k)]
            case Apply("div", (a, Cast(divisor))) if a is first and _same_size(divisor, count):
                terms[first] += factor
            case _ if node is first:
                terms[first] += factor * (count.value if isinstance(count, Const) else float("nan"))
            case _:
                terms[node] += factor
        for part, scale in parts:
            factors[part] += factor * scale
    return {atom: factor for atom, factor in terms.items() if factor}


def _same_size(value: Expr, size: Expr) -> bool:
    return simplify(value.value if isinstance(value, Cast) else value) is size
