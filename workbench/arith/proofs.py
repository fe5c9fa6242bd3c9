"""Proofs of comparisons between indices. False means "not proved", and only makes a pass keep its guard."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from workbench.arith.linear_forms import Linear, factors, linear, order, product
from workbench.arith.ranges import bounds, form_bounds
from workbench.ir import BOOL, INDEX, ZERO, Apply, Checked, Const, Expr, Role, Select, Var, cached, conjuncts

_EFFORT = 48  # eliminations that one proof may try
_DEEPEST = 50  # levels of & and | that are taken apart, which takes recursion
OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq", "and": "or", "or": "and"}

Facts = Sequence[Linear]  # forms that are known not to be negative


def slack(condition: Expr) -> Linear | None:
    """For <, <=, > or >= of indices: the form that is not negative exactly when it holds."""
    if not isinstance(condition, Apply) or condition.op not in ("lt", "le", "gt", "ge"):
        return None
    low, high = condition.args if condition.op[0] == "l" else condition.args[::-1]
    return linear(high) - linear(low) - (condition.op[1] == "t") if low.dtype is INDEX else None


def negated(condition: Expr) -> Expr:
    """The opposite condition, with the negation pushed into comparisons of indices."""
    match condition:
        case Const(value):
            return Const(not value, BOOL)
        case Apply("not", (inner,)):
            return inner
        case Apply("and" | "or" as op, (a, b)) if condition.depth < _DEEPEST:
            return Apply(OPPOSITE[op], (negated(a), negated(b)), BOOL)
        case Apply(op, args) if op in OPPOSITE and args[0].dtype is INDEX:
            return Apply(OPPOSITE[op], args, BOOL)
    return ~condition


def _differences(a: Expr, b: Expr) -> list[Linear]:
    return [linear(b) - linear(a), linear(a) - linear(b)]


def facts_of(condition: Expr) -> list[Linear]:
    """The linear forms that are known to be >= 0 wherever the condition holds."""
    facts: list[Linear] = []
    for part in conjuncts(condition):
        match part:
            case Apply("not", (inner,)) if (flipped := negated(inner)) is not part:
                facts += facts_of(flipped)
            case Apply("eq" | "ne" as op, (a, b)) if a.dtype is INDEX:
                sides = _differences(b, a)
                facts += sides if op == "eq" else [side - 1 for side in sides if never_negative(side)]
            case _ if (form := slack(part)) is not None:
                facts.append(form)
    return facts


def facts_of_running(loops: Iterable[Var]) -> list[Linear]:
    """The facts `extent - 1 >= 0` for these loops' symbolic extents, which hold inside the loops."""
    facts = []
    for loop in sorted(loops, key=order):
        if loop.start is ZERO and loop.stop is not None and loop.stop.variables:
            length = linear(loop.stop)
            parts = factors(*length.terms) if len(length.terms) == 1 and not length.constant else []
            sides = [linear(part) for part in parts if bounds(part)[0] >= 0]  # a product has no factor of 0
            facts += [form - 1 for form in dict.fromkeys([length, *sides])]
    return facts


def prove(condition: Expr, facts: Facts = ()) -> bool:
    """Whether the condition provably holds for all values of its variables that satisfy the facts."""
    if (form := slack(condition)) is not None:
        return never_negative(form, facts)
    return all(_prove_part(part, facts) for part in conjuncts(condition))


def _prove_part(condition: Expr, facts: Facts) -> bool:
    match condition:
        case Const(value):
            return bool(value)
        case Apply("or", (a, b)) if condition.depth < _DEEPEST:
            return prove(a, facts) or prove(b, [*facts, *facts_of(negated(a))])
        case Apply("not", (inner,)) if (flipped := negated(inner)) is not condition:
            return prove(flipped, facts)
        case Apply("eq", (a, b)) if a.dtype is INDEX:
            return all(never_negative(gap, facts) for gap in _differences(a, b))
        case Apply("ne", (a, b)) if a.dtype is INDEX:
            return any(never_negative(gap - 1, facts) for gap in _differences(a, b))
    form = slack(condition)
    return form is not None and never_negative(form, facts)


@cached
def is_nonnegative(expr: Expr) -> bool:
    return bounds(expr)[0] >= 0 or (expr.dtype is INDEX and never_negative(linear(expr)))


def never_negative(form: Linear, facts: Facts = ()) -> bool:
    """Whether the form is provably >= 0, given the facts.

    If its range does not show that, atoms are cancelled against facts, as in Fourier-Motzkin elimination.
    """
    low, high = form_bounds(form)
    if low >= 0 or (high < 0 and not facts):
        return low >= 0
    effort = _EFFORT

    def search(goal: Linear, unused: Facts) -> bool:
        nonlocal effort
        low, high = form_bounds(goal)
        effort -= 1
        if low >= 0 or effort < 0 or (high < 0 and not unused):
            return low >= 0
        for fact in unused:
            atom = next((a for a, k in fact.terms.items() if goal.terms.get(a, 0) * k > 0), None)
            if atom is not None and search(_cancel(goal, fact, atom), [f for f in unused if f is not fact]):
                return True
        for atom, coefficient in goal.terms.items():
            if isinstance(atom, Select):  # each branch in turn, with what its condition says
                rest = goal - Linear({atom: coefficient})
                branches = (atom.condition, atom.then), (negated(atom.condition), atom.otherwise)
                if all(
                    search(rest.plus(linear(value), coefficient), [*unused, *facts_of(condition)])
                    for condition, value in branches
                ):
                    return True
        return any(all(search(case, unused) for case in goals) for goals in _subgoals(goal))

    return search(form, facts)


def _cancel(goal: Linear, fact: Linear, atom: Expr) -> Linear:
    """Eliminate the atom from the goal. If the result and the fact are both >= 0, so is the goal."""
    scale = abs(fact.terms[atom])
    return (goal * scale).plus(fact, -abs(goal.terms[atom])) + (scale - 1)  # integers: > -scale is >= 0


def _subgoals(goal: Linear) -> Iterator[list[Linear]]:
    """Sets of simpler goals, each of which implies this one."""
    for atom in sorted(goal.terms, key=lambda term: (-term.size, getattr(term, "role", "") is Role.SIZE)):
        coefficient = goal.terms[atom]
        rest = goal - Linear({atom: coefficient})
        match atom:
            case Apply("min" | "max" as op, args):
                cases = [rest.plus(linear(arg), coefficient) for arg in args]
                yield from [cases] if (op == "min") == (coefficient > 0) else ([case] for case in cases)
            case Apply("floordiv", (x, d)) if d.variables and abs(coefficient) == 1 and bounds(d)[0] >= 0:
                # x // d >= -r exactly when x >= -r*d, and x // d <= r exactly when x < (r + 1)*d.
                whole = rest * linear(d)
                yield [whole + linear(x) if coefficient > 0 else whole + linear(d) - linear(x) - 1]
            case _:
                for fact in _known_of(atom):
                    if fact.terms.get(atom, 0) * coefficient > 0:
                        yield [_cancel(goal, fact, atom)]


@cached
def _known_of(atom: Expr) -> list[Linear]:
    """Symbolic bounds on an atom as forms that are >= 0, such as `n - i - 1` for i in [0, n)."""
    itself = Linear({atom: 1})
    match atom:
        case Var(start=start, stop=stop):
            lower = [itself - linear(start)] if start is not None and start.variables else []
            return lower + ([linear(stop) - itself - 1] if stop is not None and stop.variables else [])
        case Checked(_, extent) if extent.variables:
            return [linear(extent) - itself - 1]
        case Apply("floordiv", (x, Const(divisor))) if divisor > 0:
            remainder = linear(x).plus(itself, -divisor)
            return [remainder, -remainder + (divisor - 1)]
        case Apply("mod", (x, d)) if bounds(d)[0] >= 0:
            below_divisor = [linear(d) - itself - 1] if d.variables else []
            return below_divisor + ([linear(x) - itself] if bounds(x)[0] >= 0 else [])
        case Apply("mul"):
            parts, facts = factors(atom), []
            for position, part in enumerate(parts):
                others = product(parts[:position] + parts[position + 1 :])
                if bounds(others)[0] >= 0:
                    (low, high), own = bounds(part), Linear({part: 1})
                    ends = [own - low] * isinstance(low, int) + [-own + high] * isinstance(high, int)
                    facts += [fact * Linear({others: 1}) for fact in [*_known_of(part), *ends]]
            return facts
    return []
