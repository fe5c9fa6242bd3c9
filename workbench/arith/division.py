"""Quotients and remainders of linear forms, rounding down as Python does.

The rules rewrite towards sums of mixed-radix digits, such as `8*(x // 4 % 3)`. A digit's range is exact, so a
later division can take such a sum apart again.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, permutations, product
from math import gcd, inf
from typing import NamedTuple

from workbench.arith.linear_forms import NOTHING, UNIT, Linear, factors, linear, monomial, order
from workbench.arith.proofs import never_negative
from workbench.arith.ranges import form_bounds
from workbench.ir import INDEX, Apply, Const, Expr, cached


def fixed_quotient(x: Linear, d: Linear) -> int | None:
    """x // d, if that is one number over the whole range of x. The divisor is positive."""
    if d.terms:
        return 0 if never_negative(x) and never_negative(d - x - 1) else None
    low, high = form_bounds(x)
    if low == -inf or high == inf or low // d.constant != high // d.constant:
        return None
    return low // d.constant


def _is_positive(d: Linear) -> bool:
    return d != NOTHING and form_bounds(d)[0] >= 0  # a divisor is never 0 when it is used


class _Reduced(NamedTuple):
    """x / d reduced to the smaller division rest / by: x = whole*d + scale*rest + low, and d = scale*by."""

    whole: Linear
    rest: Linear
    by: Linear
    scale: Linear = UNIT
    low: Linear = NOTHING


@cached
def _reduce(x: Linear, d: Linear) -> _Reduced:
    """Take out of x / d the multiples of d, and the factors that x and d share."""
    if not d.terms and d.constant <= 0:
        if not d.constant:
            return _Reduced(NOTHING, x, d)
        whole, rest, by, scale, low = _reduce(-x, -d)
        return _Reduced(whole, rest, by, -scale, -low)

    whole, rest = x.split(d)  # (q*d + r) // d = q + r // d, and (q*d + r) % d = r % d
    if rest == NOTHING or not _is_positive(d):
        return _Reduced(whole, rest, d)
    if (fixed := fixed_quotient(rest, d)) is not None:
        return _Reduced(whole + fixed, NOTHING, d, UNIT, rest.plus(d, -fixed))

    if not d.terms:
        if carries := {atom: k // d.constant for atom, k in rest.terms.items() if k > d.constant}:
            small = rest.plus(Linear(carries), -d.constant)  # x in [0, 4): 5*x // 4 = x + x // 4 = x
            if (fixed := fixed_quotient(small, d)) is not None:
                return _Reduced(whole + Linear(carries, fixed), NOTHING, d, UNIT, small.plus(d, -fixed))
        least = form_bounds(rest)[0]
        if -whole.constant * d.constant <= least < 0:  # (7 - k) // 4 stays so: C's division then serves
            whole, rest = whole + least // d.constant, rest.plus(d, -(least // d.constant))

    for factor in _shared_factors(rest, d):  # 0 <= b < g: (g*a + b) // (g*c) = a // c
        high, below = rest.split(factor)
        if (fixed := fixed_quotient(below, factor)) is not None and (smaller := d.over(factor)):
            more, rest, by, scale, low = _reduce(high + fixed, smaller)
            return _Reduced(whole + more, rest, by, scale * factor, low * factor + below.plus(factor, -fixed))
    return _Reduced(whole, rest, d)


def _shared_factors(x: Linear, d: Linear) -> list[Linear]:
    """Proper factors of the divisor that some terms of x have too, largest first."""
    if not d.terms:
        coefficients = sorted(map(abs, x.terms.values()), reverse=True)
        divisors = {*accumulate(coefficients, gcd, initial=d.constant)}
        divisors.update([gcd(k, d.constant) for k in coefficients])
        return [Linear(None, factor) for factor in sorted(divisors - {1, d.constant}, reverse=True)]
    if len(d.terms) > 1 or d.constant:
        return []
    [(symbols, scale)] = d.terms.items()
    shared = [
        monomial([*(Counter(factors(atom)) & Counter(factors(symbols))).elements()], gcd(k, scale))
        for atom, k in sorted(x.terms.items(), key=lambda term: order(term[0]), reverse=True)
    ]
    return [factor for factor in shared if factor not in (UNIT, d) and _is_positive(factor)]


class _Digit(NamedTuple):
    """A term `scale * (x // d)` or `scale * (x % d)` of a sum."""

    term: Linear
    scale: Linear
    x: Linear
    d: Linear


def _digits(form: Linear, op: str) -> list[_Digit]:
    """The form's terms that have a quotient, or a remainder, as a factor."""
    digits = []
    for atom, coefficient in form.terms.items():
        if not atom.divisions:
            continue
        for place, part in enumerate(parts := factors(atom)):
            if isinstance(part, Apply) and part.op == op:
                scale = monomial(parts[:place] + parts[place + 1 :], coefficient)
                digits.append(_Digit(Linear({atom: coefficient}), scale, *map(linear, part.args)))
    if len(digits) > 1:  # equal forms must give equal digits
        digits.sort(key=lambda digit: order(*digit.term.terms))
    return digits


def _atom(op: str, x: Linear, d: Linear) -> Linear:
    return Linear({Apply(op, (x.expr(), d.expr()), INDEX): 1})


def _cost(form: Linear) -> tuple[int, int]:
    """What `Divider.merge` minimizes: the number of divisions, and then of terms."""
    return sum([atom.divisions for atom in form.terms]), len(form.terms)


def _cancelled(part: Linear, form: Linear) -> bool:
    """Whether none of the part's divisions is left in the form."""
    return not any(atom.divisions and atom in form.terms for atom in part.terms)


class Divider(NamedTuple):
    """Simplifies // and % of linear forms, with the rules that one level of the normal form allows."""

    merges: bool = True  # whether quotients and remainders are joined across a sum
    broadcast: frozenset[frozenset[Expr]] = frozenset()  # pairs of sizes that are equal, or of which one is 1

    def quotient(self, x: Linear, d: Linear) -> Linear:
        whole, rest, by, _, _ = _reduce(x, d)
        return whole if rest == NOTHING else whole + self._quotient(rest, by)

    def remainder(self, x: Linear, d: Linear) -> Linear:
        _, rest, by, scale, low = _reduce(x, d)
        return low if rest == NOTHING else self._remainder(rest, by) * scale + low

    @cached
    def _quotient(self, x: Linear, d: Linear) -> Linear:
        if _is_positive(d):
            for term, scale, y, m in _digits(x, "mod"):  # y % (a*d) // d = y // d % a
                times = (scale * m).over(d)
                if times and _is_positive(m) and _is_positive(scale) and fixed_quotient(x - term, scale) == 0:
                    return self.remainder(self.quotient(self.merge(x - term + scale * y), d), times)
                whole, rest = (x - term + y).split(d)  # (y % d - y) // d = -(y // d)
                if scale == UNIT and m == d and not (d.terms or rest.terms):
                    return whole + rest.constant // d.constant - self.quotient(y, d)
            for term, scale, y, a in _digits(x, "floordiv"):  # (y // a + r) // d = (y + a*r) // (a*d)
                if scale == UNIT and a != NOTHING and not _cost(x - term)[0]:  # or r's digits would be lost
                    return self.quotient(self.merge(y + a * (x - term)), a * d)
        return _atom("floordiv", x, d)

    @cached
    def _remainder(self, x: Linear, d: Linear) -> Linear:
        if d != NOTHING:
            for term, scale, y, m in _digits(x, "mod"):  # (y % (a*d) + r) % d = (y + r) % d
                if m != NOTHING and self._divides(d, scale * m):
                    return self.remainder(self.merge(x - term + scale * y), d)
        return _atom("mod", x, d)

    def _divides(self, d: Linear, multiple: Linear) -> bool:
        if multiple.over(d) is not None:
            return True
        if not self.broadcast or multiple.constant or len(multiple.terms) != 1:
            return False
        [atom] = multiple.terms
        return any(
            self._divides(d, linear(size))  # each of two sizes that broadcast divides the larger
            for part in factors(atom)
            if _is_max(part) and self._broadcast_together(*part.operands)
            for size in part.operands
        )

    def _broadcast_together(self, a: Expr, b: Expr) -> bool:
        if a is b or frozenset((a, b)) in self.broadcast:
            return True
        sides = [size.operands if _is_max(size) else (size,) for size in (a, b)]
        return (_is_max(a) or _is_max(b)) and all(self._broadcast_together(*pair) for pair in product(*sides))

    def merge(self, form: Linear) -> Linear:
        """Join quotients and remainders that add up to something simpler."""
        while self.merges and len(form.terms) > 1 and (cost := _cost(form))[0]:
            better = next((new for new in self._rewritings(form) if _cost(new) < cost), None)
            if better is None:
                break
            form = better
        return form

    def _rewritings(self, form: Linear) -> Iterator[Linear]:
        """Equal forms, in which a quotient or a remainder is written in terms of the other.

        A term that cancels only in part is left alone: `7*x - 895*(x // 128)` would hide its digits.
        """
        several = sum([atom.divisions > 0 for atom in form.terms]) > 1
        remainders = _digits(form, "mod") if several else []
        for term, scale, x, d in remainders:  # x % d = x - d*(x // d)
            quotient = self.quotient(x, d) * d * scale
            if d != NOTHING and _cancelled(quotient, merged := form - term + scale * x - quotient):
                yield merged
        for term, scale, x, d in _digits(form, "floordiv"):  # d*(x // d) = x - x % d
            if d != NOTHING and (times := scale.over(d)):
                whole, remainder = times * x, times * self.remainder(x, d)
                merged = form - term + whole - remainder
                if _cancelled(remainder, merged) or merged.terms.keys().isdisjoint(whole.terms):
                    yield merged
        for low, high in permutations(remainders, 2):  # d*(x // d % e) + x % d = x % (d*e)
            if high.scale == low.scale * low.d and _is_positive(low.d) and _is_positive(high.d):
                rest, both = form - low.term - high.term, low.d * high.d
                if self.remainder(self.quotient(low.x, low.d), high.d) * high.scale == high.term:
                    yield rest + low.scale * self.remainder(low.x, both)
                joined = low.d * high.x + _atom("mod", low.x, low.d)
                if (merged := self.merge(joined)) is not joined:
                    yield rest + low.scale * self.remainder(merged, both)


def rejoined(form: Linear) -> Linear:
    """Rewrite d*(x // d) + x % d as x. It must run before the two terms are simplified separately."""
    before = None
    while form is not before:  # one join may complete the next pair
        before = form
        for atom in before.terms:
            match atom:
                case Apply("mod", (x, Const(count) as d)):
                    whole = x
                case Apply("floordiv", (Apply("mod", (x, Const(period) as d)), Const(step))) if (
                    step > 0 and period % step == 0
                ):
                    count, whole = period // step, x // step  # a*(x // (a*b)) + x % (a*b) // b = x // b
                case _:
                    continue
            quotient, scale = x // d, form.terms.get(atom, 0)
            if form.terms.get(quotient) == scale * count:
                form = (form - Linear({quotient: scale * count, atom: scale})).plus(linear(whole), scale)
    return form


def _is_max(size: Expr) -> bool:
    return isinstance(size, Apply) and size.op == "max"
