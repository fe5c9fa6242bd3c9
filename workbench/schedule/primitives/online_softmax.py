"""The `online` rule for sums of exponentials: the online softmax of Milakov and Gimelshein.

    M = max(x);  L = sum(exp(x - M))                 (peak, total) of the terms (x, 1)
    sum(exp(x - M) / L * w)                   ->     (peak, total) of the terms (x, w), divided by the above

What is subtracted, and the divisor, may be any function of the maximum, the sum and the row's other values.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from math import log

from workbench import ir
from workbench.ir import Apply, Cast, Const, Element, Expr, Reduce, Roundable, Select, Var
from workbench.ir.reducers import Parts
from workbench.schedule.reductions import extents_of, reductions_in, term_over

_DEEPEST_PRODUCT = 8
_MOST_RATE = 2**20

Define = Callable[[Expr], Expr]  # spells out the reads of reductions over the same row
_Found = tuple[Reduce, Expr]  # the reduction, and the sum in terms of it


@dataclass
class _Product:
    """A sum's term, taken apart."""

    axes: tuple[Var, ...]
    factors: list[Expr] = field(default_factory=list)
    scales: list[tuple[str, Expr]] = field(default_factory=list)  # the same for all terms; "mul" or "div"
    rounds_to: ir.DType | None = None
    is_converted: bool = False  # whether the program rounds the exponentials, and does not only allow it

    def add(self, node: Expr, depth: int = _DEEPEST_PRODUCT) -> None:
        if node.variables.isdisjoint(self.axes):
            self.scales.append(("mul", node))
            return
        is_open = depth and any(map(_is_exp, ir.postorder(node, lambda n: not isinstance(n, Element))))
        match node if is_open else None:
            case Roundable(inner, to):
                self.rounds_to = self.rounds_to or to
                self.add(inner, depth - 1)
            case Cast(Cast(inner, narrow)) if narrow.computed_as is node.dtype is inner.dtype:
                self.rounds_to, self.is_converted = self.rounds_to or narrow, True
                self.add(inner, depth - 1)
            case Apply("mul" | "rounded_mul", args):
                for arg in args:
                    self.add(arg, depth - 1)
            case Apply("div", (dividend, divisor)) if divisor.variables.isdisjoint(self.axes):
                self.add(dividend, depth - 1)
                self.scales.append(("div", divisor))
            case _:
                self.factors.append(node)


def sum_of_exponentials(total: Reduce, define: Define, _shifted: bool) -> Expr | None:
    """The sum in one pass, if it has that form."""
    product = _Product(total.axes)
    product.add(total.value)
    if product.is_converted and len(product.factors) == 1:  # only a matmul's operand may be rounded elsewhere
        return None
    for power in filter(_is_exp, product.factors):
        for rule in (_exp_sum, _unshifted):
            if (found := rule(total, product, power, define)) is not None:
                return found
    return None


def _is_exp(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in ("exp", "exp2")


def _exponent(power: Expr) -> tuple[Expr, float]:
    """The `y` and the positive rate, such as 1 / temperature, for which the power is `exp(rate * y)`."""
    y, rate = ir.unrounded(power.operands[0]), log(2) if getattr(power, "op", "") == "exp2" else 1.0
    match y:
        case Apply("mul" | "rounded_mul", (Apply("sub") as gap, Const(k)) | (Const(k), Apply("sub") as gap)):
            scaled = gap, rate * k
        case Apply("div", (Apply("sub") as gap, Const(k))) if k:
            scaled = gap, rate / k
        case _:
            return y, rate
    return scaled if 1 / _MOST_RATE <= scaled[1] <= _MOST_RATE else (y, rate)


def _exp(gap: Expr, rate: float) -> Expr:
    return ir.apply("exp", gap if rate == 1 else gap * rate)


def _exp_sum(total: Reduce, product: _Product, power: Expr, define: Define) -> Expr | None:
    """The sum of a product in which `power` is `exp(x - shift)`, and the shift depends on `max(x)`."""
    x, subtrahends = _exponent(power)[0], list[Expr]()
    while isinstance(x, Apply) and x.op == "sub" and x.operands[1].variables.isdisjoint(total.axes):
        x, subtrahends = x.operands[0], [x.operands[1], *subtrahends]
        is_plain = len(subtrahends) == 1
        found = _after_maximum(total, product, power, x, define(subtrahends[0])) if is_plain else None
        if found := found or _after_row_totals(total, product, power, x, subtrahends, define):
            weighted, value = found
            scales = [(op, with_row_totals(scale, weighted, define)) for op, scale in product.scales]
            return reduce(lambda value, step: ir.apply(step[0], value, step[1]), scales, value)
    return None


def _after_maximum(total: Reduce, product: _Product, power: Expr, x: Expr, shift: Expr) -> _Found | None:
    """The usual case: the shift is a function of the maximum alone, which the reducer applies at its end."""
    firsts = reductions_in(shift)
    if len(firsts) != 1 or not _is_maximum(firsts[0], x, total.axes):
        return None

    def shift_for(peak: Expr) -> Expr:
        return ir.transform(shift, lambda n: peak if n is firsts[0] else n, lambda n: n is not firsts[0])

    rest = shift_for(ir.const(0, x.dtype))
    weighted = None if rest.variables or rest.buffers else _reduction(total, product, power, x, shift_for)
    return None if weighted is None else (weighted, weighted.astype(total.dtype))


def _after_row_totals(
    total: Reduce, product: _Product, power: Expr, x: Expr, subtrahends: list[Expr], define: Define
) -> _Found | None:
    """A shift that depends on more, such as a log-sum-exp, or the larger of the maximum and another value."""
    weighted = _reduction(total, product, power, x, lambda peak: peak)
    if weighted is None:
        return None
    in_one_pass = [with_row_totals(subtrahend, weighted, define) for subtrahend in subtrahends]
    if in_one_pass == subtrahends:
        return None
    peak, unscaled = _part(_unweighted(weighted), 0), _part(weighted, 1)
    # They go in the written order, since a huge maximum would swallow the rest.
    gap = reduce(Expr.__sub__, [peak, *in_one_pass])
    return weighted, ir.apply("rounded_mul", unscaled, _exp(gap, _exponent(power)[1]))


def _unweighted(weighted: Reduce) -> Reduce:
    return replace(weighted, term=(weighted.term[0], ir.const(1, weighted.term[0].dtype)))


def _part(total: Reduce, place: int) -> Reduce:
    """The same reduction, with a part of its state as its result."""
    return replace(total, reducer=replace(total.reducer, result=total.reducer.old[place]))


def _unshifted(total: Reduce, product: _Product, power: Expr, define: Define) -> Expr | None:
    """The sum of `exp(x) / sum(exp(x)) * w`. Taking the maximum off both exponents changes nothing."""
    match product.scales:
        case [("div", divisor)] if isinstance(first := define(ir.unrounded(divisor)), Reduce):
            is_alike = first.reducer.name == "sum" and extents_of(first.axes) == extents_of(total.axes)
        case _:
            return None
    x = _exponent(power)[0]
    if not is_alike or term_over(first, total.axes) is not ir.unrounded(power):
        return None
    weighted = _reduction(total, product, power, x, lambda peak: peak)
    if weighted is None:
        return None
    return weighted / _unweighted(weighted)


def _is_maximum(first: Reduce, x: Expr, axes: tuple[Var, ...]) -> bool:
    is_alike = first.reducer.name == "max" and extents_of(first.axes) == extents_of(axes)
    return is_alike and term_over(first, axes) is x


def with_row_totals(value: Expr, weighted: Reduce, define: Define) -> Expr:
    """The value, with its reads of the row's maximum and sum of exponentials in `weighted`'s loops."""
    x, axes = weighted.term[0], weighted.axes
    unit = _unweighted(weighted)

    def in_one_pass(first: Reduce) -> Expr | None:
        if _is_maximum(first, x, axes):
            return _part(unit, 0)
        if first.reducer.name != "sum" or extents_of(first.axes) != extents_of(axes):
            return None
        product = _Product(axes)
        product.add(term_over(first, axes))
        if product.scales or len(product.factors) > 1 or not _is_exp(product.factors[0]):
            return None
        if x not in ir.postorder(product.factors[0]):
            return None
        found = _exp_sum(replace(first, axes=axes), product, product.factors[0], define)
        states = set() if found is None else {(r.term, r.reducer.combined) for r in reductions_in(found)}
        return found if states == {(unit.term, unit.reducer.combined)} else None

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Element):
            return node
        definition = define(node)
        found = {first: in_one_pass(first) for first in reductions_in(definition)}
        new: dict[Expr, Expr] = {first: x for first, x in found.items() if x is not None}
        if not new or len(new) < len(found):
            return node
        # The definition's epilogue may read the maximum too.
        return ir.transform(
            definition,
            lambda n: new[n] if n in new else rule(n),
            lambda n: not isinstance(n, Reduce | Element),
        )

    # A reduction cannot stand in an index.
    return ir.transform(value, rule, lambda node: not isinstance(node, Element))


def _reduction(
    total: Reduce, product: _Product, power: Expr, x: Expr, shift_for: Callable[[Expr], Expr]
) -> Reduce | None:
    """The reduction of `x`, with the product's other factors as its weight."""
    weights = [*product.factors]
    weights.remove(power)
    # A masked x of -3e38 has no weight in two passes. As its own w, it would overflow a partial total.
    if any(reductions_in(w) or not set(ir.loads(x)).isdisjoint(ir.loads(w)) for w in weights):
        return None
    weight = reduce(Expr.__mul__, weights) if weights else ir.const(1, x.dtype)
    reducer = _reducer(x.dtype, shift_for, _exponent(power)[1], product.rounds_to)
    return replace(total, reducer=reducer, term=(x, weight))


def _reducer(
    dtype: ir.DType, shift_for: Callable[[Expr], Expr], rate: float, rounds_to: ir.DType | None
) -> ir.Reducer:
    """It keeps the largest `x` so far, and rescales the total when that grows."""
    zero, one = ir.const(0, dtype), ir.const(1, dtype)

    def combine(old: Parts, new: Parts) -> Parts:
        # Two equal infinities have no difference, but their sums are on one scale.
        scale = Select(old[0].equals(new[0]), one, _exp(-abs(old[0] - new[0]), rate))
        grows = new[0] > old[0]
        smaller, larger = Select(grows, old[1], new[1]), Select(grows, new[1], old[1])
        return ir.apply("max", old[0], new[0]), ir.apply("fma", smaller, scale, larger)

    def finish(state: Parts) -> Expr:
        # The factor is usually 1. Where the maximum is infinite, it gives the NaN that the two passes give.
        return ir.apply("rounded_mul", state[1], _exp(state[0] - shift_for(state[0]), rate))

    def find_peak(state: Parts, term: Parts) -> Parts:
        return ir.apply("max", state[0], term[0]), state[1]

    def add_up(state: Parts, term: Parts) -> Parts:
        scale = Select(term[0].equals(state[0]), one, _exp(term[0] - state[0], rate))
        return state[0], state[1] + scale * term[1]

    identity: dict[str, Expr] = {"peak": ir.const(dtype.lowest, dtype), "total": zero}
    reducer = ir.with_sweeps(ir.make_reducer("sum_exp", identity, combine, finish), find_peak, add_up)
    return ir.ExpSumReducer(*reducer.fields(), rate, rounds_to)  # type: ignore[call-arg]
