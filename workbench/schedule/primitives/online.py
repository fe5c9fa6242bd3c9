"""The `online` primitive: a sum that needs a whole row's maximum or mean first is computed in one pass.

    sum(w * exp(x - max(x)))    keeps the largest x so far, and rescales the sum when that grows
    sum((x - mean(x)) ** 2)     keeps a count, a sum, and the squared deviations from the mean so far

Each becomes a reduction over a tuple, whose partial states merge in any order, so threads and blocks can
share it like any other. A new pattern is a row of `_RULES`.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import isclose
from typing import NamedTuple

import numpy as np

from workbench import ir
from workbench.arith import simplify
from workbench.errors import ScheduleError
from workbench.ir import Apply, Cast, Const, Element, Expr, Reduce, Select
from workbench.ir.reducers import Parts
from workbench.schedule.reductions import extents_of, reductions_in
from workbench.schedule.state import State

_DEEPEST_PRODUCT = 4


class _Rule(NamedTuple):
    """A pattern of sums. `rewrite` takes the sum, the reduction in its term and `shifted`. A miss is None."""

    pattern: str
    first: str  # the reducer that the sum depends on
    rewrite: Callable[[Reduce, Reduce, bool], Reduce | None]


def online(state: State, tensor: str, shifted: bool = True) -> State:
    nest = state.nest("take one pass for", tensor)
    if not (rewritten := one_pass_sums(state, nest.name, shifted)):
        reason = f"it has no sum of the form {' or '.join(rule.pattern for rule in _RULES)}"
        fix = "inline the tensors between the two reductions first, or leave this step out"
        raise ScheduleError("take one pass for", repr(tensor), reason, fix)
    body = ir.transform(
        nest.tensor.body, lambda node: rewritten.get(node, node), lambda n: n not in rewritten
    )
    [before] = state.expanded([nest.tensor.body])
    state = state.with_nest(nest.with_body(body))
    return _without_unread(state, {buffer.name for buffer in before.buffers})


def one_pass_sums(state: State, tensor: str, shifted: bool = True) -> dict[Expr, Expr]:
    """Map each of a tensor's sums that a rule fits to its one-pass form."""
    sums = [node for node in reductions_in(state.nests[tensor].tensor.body) if node.reducer.name == "sum"]
    totals = {node: replace(node, term=(_with_first_reductions(state, node),)) for node in sums}
    found = {node: _in_one_pass(total, shifted) for node, total in totals.items() if node.dtype.is_float}
    return {node: value for node, value in found.items() if value is not None}


def _in_one_pass(total: Reduce, shifted: bool) -> Expr | None:
    """The sum as the first rule that fits rewrites it. A condition on the whole row stays around it."""
    term = total.value
    test: Expr = ir.TRUE
    match term:
        case Select(condition, then, Const(0)) if condition.variables.isdisjoint(total.axes):
            term, test = then, condition
    firsts = [
        node
        for node in reductions_in(term)
        if extents_of(node.axes) == extents_of(total.axes) and node.variables.isdisjoint(total.axes)
    ]
    for first, rule in product(firsts if not reductions_in(test) else (), _RULES):
        found = (
            rule.rewrite(replace(total, term=(term,)), first, shifted)
            if rule.first == first.reducer.name
            else None
        )
        if found is not None and test is not ir.TRUE:
            parts = tuple(
                Select(test, part, start) for part, start in zip(found.term, found.reducer.identity)
            )
            return Select(test, replace(found, term=parts), ir.const(0, total.dtype))
        if found is not None:
            return found
    return None


def _with_first_reductions(state: State, total: Reduce) -> Expr:
    """A sum's term, with a definition in place of each reduction over the same row that it reads."""

    def defined(node: Expr) -> Expr:
        if isinstance(node, Element) and node.variables.isdisjoint(total.axes):
            nest = state.nests.get(node.buffer.name)
            if nest and extents_of(nest.reduction_axes) == extents_of(total.axes):
                [body] = state.expanded([nest.tensor.body])
                return simplify(ir.substitute(ir.unrounded(body), dict(zip(nest.tensor.axes, node.indices))))
        return node

    [term] = state.expanded([total.value])
    return ir.transform(ir.unrounded(simplify(term)), defined)


def _without_unread(state: State, names: set[str]) -> State:
    """Drop those of the named tensors that nothing needs any more, such as the mean of a variance."""
    needed = {name for nest in (*state.nests.values(), *state.inlined_outputs) for name in state.reads(nest)}
    needed |= {output.name for output in state.graph.outputs}
    gone = {name: state.nests[name] for name in state.nests if name in names - needed}
    levels = [*state.attached.values(), *(staging.level for staging in state.stagings)]
    if any(level.tensor in gone for level in levels):
        reason = f"{', '.join(map(repr, gone))} would no longer be computed, but has something placed in it"
        raise ScheduleError("take", "the online step", reason, "leave out that compute_at or stage")
    return replace(
        state,
        nests={name: nest for name, nest in state.nests.items() if name not in gone},
        inlined={**state.inlined, **gone},
        attached={name: level for name, level in state.attached.items() if name not in gone},
    )


def _term_over(first: Reduce, total: Reduce) -> Expr:
    """The first reduction's term, at the indices of the sum's own loops."""
    return simplify(ir.substitute(first.value, dict(zip(first.axes, total.axes))))


def _factors(term: Expr, depth: int = _DEEPEST_PRODUCT) -> list[Expr]:
    """The operands of a product, or the term alone."""
    if depth and isinstance(term, Apply) and term.op in ("mul", "rounded_mul") and reductions_in(term):
        return [factor for arg in term.args for factor in _factors(arg, depth - 1)]
    return [term]


def _sum_of_exponentials(total: Reduce, first: Reduce, _shifted: bool) -> Reduce | None:
    """The online softmax of Milakov and Gimelshein. What is subtracted may be any function of the maximum."""
    x, factors = _term_over(first, total), _factors(total.value)
    weights = [factor for factor in factors if not reductions_in(factor)]
    match [factor for factor in factors if factor not in weights]:
        case [Apply("exp", (Apply("sub", (minuend, shift)),))] if minuend is x:
            pass
        case _:
            return None

    # A masked x of -3e38 has no weight in two passes. As its own w, it would overflow a partial total.
    if not set(ir.loads(x)).isdisjoint(read for weight in weights for read in ir.loads(weight)):
        return None

    def shift_for(peak: Expr) -> Expr:
        return ir.transform(shift, lambda node: peak if node is first else node, lambda n: n is not first)

    zero, one = ir.const(0, x.dtype), ir.const(1, x.dtype)
    if shift_for(zero).variables or shift_for(zero).buffers:
        return None

    def combine(old: Parts, new: Parts) -> Parts:
        # Two equal infinities have no difference, but their sums are on one scale.
        scale = Select(old[0].equals(new[0]), one, ir.apply("exp", -abs(old[0] - new[0])))
        grows = new[0] > old[0]
        smaller, larger = Select(grows, old[1], new[1]), Select(grows, new[1], old[1])
        return ir.apply("max", old[0], new[0]), ir.apply("fma", smaller, scale, larger)

    def finish(state: Parts) -> Expr:
        # The factor is usually 1. Where the maximum is infinite, it gives the NaN that the two passes give.
        return ir.apply("rounded_mul", state[1], ir.apply("exp", state[0] - shift_for(state[0])))

    def find_peak(state: Parts, term: Parts) -> Parts:
        return ir.apply("max", state[0], term[0]), state[1]

    def add_up(state: Parts, term: Parts) -> Parts:
        scale = Select(term[0].equals(state[0]), one, ir.apply("exp", term[0] - state[0]))
        return state[0], state[1] + scale * term[1]

    identity: dict[str, Expr] = {"peak": ir.const(x.dtype.lowest, x.dtype), "total": zero}
    weight = reduce(Expr.__mul__, weights) if weights else one
    reducer = ir.with_sweeps(ir.make_reducer("sum_exp", identity, combine, finish), find_peak, add_up)
    return replace(total, reducer=reducer, term=(x, weight))


def _squared_deviations(total: Reduce, first: Reduce, shifted: bool) -> Reduce | None:
    """The pairwise update of Chan, Golub and LeVeque, which has no cancellation between large squares."""
    match total.value:
        case Apply("mul" | "rounded_mul", (deviation, again)) if deviation is again:
            x = _term_over(first, total)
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


_RULES = (
    _Rule("sum(w * exp(x - max(x)))", "max", _sum_of_exponentials),
    _Rule("sum((x - mean(x)) ** 2)", "sum", _squared_deviations),
)
