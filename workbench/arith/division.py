"""Quotients and remainders of linear forms, rounding down as Python does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, permutations
from math import gcd, inf

from workbench.arith.forms import CACHED, Linear, factors, linear, product
from workbench.arith.proofs import never_negative
from workbench.arith.ranges import form_bounds
from workbench.ir import INDEX, Apply, Expr, postorder

_ONE = Linear(None, 1)


@lru_cache(CACHED)
def count_divisions(root: Expr) -> int:
    """How many // and % the expression has when written out."""
    counts: dict[Expr, int] = {}
    for node in postorder(root):
        own = isinstance(node, Apply) and node.op in ("floordiv", "mod")
        counts[node] = own + sum([counts[operand] for operand in node.operands])
    return counts[root]


def _cost(form: Linear) -> int:
    return sum([count_divisions(atom) for atom in form.terms if atom.operands])


def _atom(op: str, x: Linear, d: Linear) -> Linear:
    return Linear({Apply(op, (x.expr(), d.expr()), INDEX): 1})


def _is_positive(d: Linear) -> bool:
    return bool(d.terms or d.constant) and form_bounds(d)[0] >= 0  # a divisor is never 0 when it is used


def fixed_quotient(x: Linear, d: Linear) -> int | None:
    """x // d, if that is one number over the whole range of x. The divisor is positive."""
    if d.terms:
        return 0 if never_negative(x) and never_negative(d - x - 1) else None
    low, high = form_bounds(x)
    if low == -inf or high == inf or low // d.constant != high // d.constant:
        return None
    return int(low // d.constant)


def _shared_factors(x: Linear, d: Linear) -> list[Linear]:
    """Proper factors of the divisor that some terms of x have too, largest first."""
    if not d.terms:
        coefficients = sorted(map(abs, x.terms.values()), reverse=True)
        found = {
            *accumulate(coefficients, gcd, initial=d.constant),
            *(gcd(k, d.constant) for k in coefficients),
        }
        return [Linear(None, factor) for factor in sorted(found - {1, d.constant}, reverse=True)]
    if len(d.terms) > 1 or d.constant:
        return []
    [(monomial, scale)] = d.terms.items()
    shared = []
    for atom, coefficient in x.terms.items():
        parts = list((Counter(factors(atom)) & Counter(factors(monomial))).elements())
        shared.append((Linear({product(parts): 1}) if parts else _ONE) * gcd(coefficient, scale))
    return [factor for factor in shared if factor not in (_ONE, d) and _is_positive(factor)]


def _parts(form: Linear, op: str) -> Iterator[tuple[Linear, Linear, Linear, Linear]]:
    """For each term scale * (x op d): the term, its scale, x and d."""
    for atom, coefficient in form.terms.items():
        parts = factors(atom) if atom.operands else []
        for position, part in enumerate(parts):
            if isinstance(part, Apply) and part.op == op:
                others = parts[:position] + parts[position + 1 :]
                scale = (Linear({product(others): 1}) if others else _ONE) * coefficient
                yield Linear({atom: coefficient}), scale, linear(part.args[0]), linear(part.args[1])


@dataclass(frozen=True, slots=True)
class Divider:
    merges: bool = True
    broadcast: frozenset[frozenset[Expr]] = frozenset()  # pairs of sizes that are equal, or of which one is 1

    def divmod(self, x: Linear, d: Linear) -> tuple[Linear, Linear]:
        if not d.terms and d.constant < 0:
            quotient, remainder = self.divmod(-x, -d)
            return quotient, -remainder
        if not d.terms and not d.constant:
            return _atom("floordiv", x, d), _atom("mod", x, d)

        whole, rest = x.split(d)  # (q*d + r) // d = q + r // d, and (q*d + r) % d = r % d
        if not rest.terms and not rest.constant:
            return whole, rest
        if not _is_positive(d):
            return whole + _atom("floordiv", rest, d), _atom("mod", rest, d)
        if (fixed := fixed_quotient(rest, d)) is not None:
            return whole + fixed, rest.plus(d, -fixed)

        if not d.terms:
            carried = Linear({atom: k // d.constant for atom, k in rest.terms.items() if k > d.constant})
            small = rest.plus(carried, -d.constant)  # x in [0, 4): 5*x // 4 = x + x // 4 = x
            if carried.terms and (fixed := fixed_quotient(small, d)) is not None:
                return whole + carried + fixed, small.plus(d, -fixed)
            low = form_bounds(rest)[0]
            if -whole.constant * d.constant <= low < 0:  # (7 - k) // 4 stays so: C's division then serves
                whole, rest = whole + low // d.constant, rest.plus(d, -(low // d.constant))

        for factor in _shared_factors(rest, d):  # 0 <= b < g: (g*a + b) // (g*c) = a // c
            high, low_part = rest.split(factor)
            if (fixed := fixed_quotient(low_part, factor)) is not None and (smaller := d.over(factor)):
                quotient, remainder = self.divmod(high + fixed, smaller)
                return whole + quotient, remainder * factor + low_part.plus(factor, -fixed)
        return whole + self._quotient(rest, d), self._remainder(rest, d)

    def _quotient(self, x: Linear, d: Linear) -> Linear:
        for term, scale, inner, by in _parts(x, "floordiv"):
            if scale == _ONE:  # (y // a + r) // d = (y + a*r) // (a*d)
                return self.divmod(self.merge(inner + by * (x - term)), by * d)[0]
        for term, scale, inner, by in _parts(x, "mod"):
            if scale == _ONE and term == x and (times := by.over(d)) and _is_positive(times):
                return self.divmod(self.divmod(inner, d)[0], times)[1]  # y % (a*d) // d = y // d % a
        return _atom("floordiv", x, d)

    def _remainder(self, x: Linear, d: Linear) -> Linear:
        for term, scale, inner, by in _parts(x, "mod"):
            if self._divides(d, scale * by):  # (y % (a*d) + r) % d = (y + r) % d
                return self.divmod(self.merge(x - term + scale * inner), d)[1]
        return _atom("mod", x, d)

    def _divides(self, d: Linear, multiple: Linear) -> bool:
        if multiple.over(d) is not None:
            return True
        for atom in () if multiple.constant or len(multiple.terms) != 1 else multiple.terms:
            for part in factors(atom):  # each of two sizes that broadcast divides the larger
                if isinstance(part, Apply) and part.op == "max" and frozenset(part.args) in self.broadcast:
                    return any(self._divides(d, linear(size)) for size in part.args)
        return False

    def merge(self, form: Linear) -> Linear:
        """Join quotients and remainders that add up to something simpler."""
        while self.merges and sum([bool(atom.nesting) for atom in form.terms]) > 1:
            cost = _cost(form)
            better = next((each for each in self._rewritings(form) if _cost(each) < cost), None)
            if better is None:
                break
            form = better
        return form

    def _rewritings(self, form: Linear) -> Iterator[Linear]:
        remainders = list(_parts(form, "mod"))
        for term, scale, x, d in remainders:  # x % d = x - d*(x // d)
            yield form - term + scale * (x - d * self.divmod(x, d)[0])
        for term, scale, x, d in _parts(form, "floordiv"):  # d*(x // d) = x - x % d
            if (d.terms or d.constant) and (times := scale.over(d)):
                yield form - term + times * (x - self.divmod(x, d)[1])
        for (low, scale, x, d), (high, high_scale, y, e) in permutations(remainders, 2):
            if high_scale == scale * d and _is_positive(d) and _is_positive(e):
                rest = form - low - high
                if self.divmod(self.divmod(x, d)[0], e)[1] * high_scale == high:
                    yield rest + scale * self.divmod(x, d * e)[1]  # d*(x // d % e) + x % d = x % (d*e)
                joined = d * y + _atom("mod", x, d)
                if _cost(merged := self.merge(joined)) < _cost(joined):
                    yield rest + scale * self.divmod(merged, d * e)[1]
