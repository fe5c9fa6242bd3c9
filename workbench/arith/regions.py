"""Which part of a buffer a set of accesses touches, for bounds inference and for race freedom."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import gcd, inf, lcm

from workbench.arith.division import fixed_quotient
from workbench.arith.linear_forms import Linear, common_terms, linear
from workbench.arith.normal_form import simple_form, simplify
from workbench.arith.ranges import bounds, form_bounds
from workbench.ir import Apply, Checked, Const, Expr, Var, apply


def span(indices: Sequence[Expr], varying: Collection[Var]) -> tuple[Expr, int] | None:
    """(origin, extent) of an interval that holds the indices while only `varying` variables change.

    None if no interval of a constant extent is known.
    """
    reaches = [_reach(simple_form(index), varying) for index in indices]
    base = common_terms([start for start, _ in reaches])
    ends = [(form_bounds(start - base), width) for start, width in reaches]
    low, high = min(start[0] for start, _ in ends), max(start[1] + width for start, width in ends)
    return ((base + low).expr(), high - low + 1) if -inf < low <= high < inf else None


def _reach(form: Linear, varying: Collection[Var]) -> tuple[Linear, float]:
    """The form's least value, free of the varying variables and of data, and how far it goes above that."""
    start, width = Linear(None, form.constant), 0
    for atom, coefficient in form.terms.items():
        least, more = _atom_reach(atom, varying)
        if more == inf:
            return Linear(), inf
        start = start.plus(least if coefficient > 0 else least + int(more), coefficient)
        width += abs(coefficient) * int(more)
    return start, width


def _atom_reach(atom: Expr, varying: Collection[Var]) -> tuple[Linear, float]:
    """Like `_reach`, for one atom: the narrower of its numeric range and a range from its operands."""
    if not atom.buffers and atom.variables.isdisjoint(varying):
        return Linear({atom: 1}), 0
    low, high = bounds(atom)
    options = [(Linear(None, low), high - low) if low > -inf else (Linear(), inf)]
    match atom:
        case Apply("floordiv", (x, Const(divisor))) if divisor > 0:
            start, width = _reach(linear(x), varying)
            if width < inf:
                step = gcd(divisor, *start.terms.values())
                worst_remainder = divisor - step + start.constant % step
                options.append((simple_form(start.expr() // divisor), (worst_remainder + width) // divisor))
        case Apply("min" | "max", args):
            (a, a_width), (b, b_width) = (_reach(linear(arg), varying) for arg in args)
            options.append((simple_form(atom.with_operands((a.expr(), b.expr()))), max(a_width, b_width)))
    return min(options, key=lambda option: option[1])


@dataclass(frozen=True, slots=True)
class Digits:
    """Several indices, each as `offset + sum(stride * digit)` with each digit in [0, count)."""

    offset: int
    strides: tuple[int, ...]  # largest first
    counts: tuple[int, ...]
    digits: tuple[tuple[Linear, ...], ...]  # for each index


def digits(forms: Sequence[Linear]) -> Digits:
    """Write bounded indices as mixed-radix digits: `64*a + b`, a < 2, b < 4, has strides (64, 1)."""
    ranges = [form_bounds(form) for form in forms]
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if low == high:
        return Digits(low, (), (), ((),) * len(forms))
    scale = gcd(*[k for form in forms for k in (form.constant - low, *form.terms.values())])
    forms = [(form - low).split(scale)[0] for form in forms]

    for cut in sorted({abs(k) for form in forms for k in form.terms.values()} - {1}):
        parts = [form.split(cut) for form in forms]
        carries = [fixed_quotient(rest, Linear(None, cut)) for _, rest in parts]
        if None not in carries:
            upper = digits([whole + (carry or 0) for (whole, _), carry in zip(parts, carries)])
            lower = digits([rest - cut * (carry or 0) for (_, rest), carry in zip(parts, carries)])
            strides = [cut * stride for stride in upper.strides] + list(lower.strides)
            return Digits(
                low + scale * (cut * upper.offset + lower.offset),
                tuple([scale * stride for stride in strides]),
                upper.counts + lower.counts,
                tuple(map(tuple.__add__, upper.digits, lower.digits)),
            )
    return Digits(low, (scale,), ((high - low) // scale + 1,), tuple([(form,) for form in forms]))


def is_bounded(form: Linear) -> bool:
    low, high = form_bounds(form)
    return low > -inf and high < inf


def tells_apart(forms: Sequence[Linear], ids: Collection[Var]) -> bool:
    """Whether the indices can be equal only where all the `ids` are, so that each cell has one owner."""
    own = forms[0].involving(ids)
    rests = [form - own for form in forms]
    if any(rest.involving(ids).terms or not is_bounded(rest) for rest in rests):
        return False
    if not all(_determine(id, own.terms) for id in ids):
        return False
    layout = digits(rests)
    places = list(zip(layout.strides, layout.counts))
    for atom, coefficient in own.terms.items():
        low, high = bounds(atom)
        places.append((abs(coefficient), high - low + 1))
    reach = 0
    for stride, count in sorted(places):
        if stride <= reach:
            return False
        reach += stride * (count - 1)
    return True


def _determine(id: Var, atoms: Collection[Expr]) -> bool:
    """Whether the atoms' values determine the id's, as `id // 32` and `id % 32` do."""
    known = 1  # the id is known modulo this
    low, high = bounds(id)
    for first, end in sorted(filter(None, (_digit_of(id, atom) for atom in atoms))):
        if known % first == 0:
            if end is inf:
                return True
            known = lcm(known, int(end))
    return known > high - low


def _digit_of(id: Var, atom: Expr) -> tuple[int, float] | None:
    """(a, a*b) if the atom is `id // a % b`, with a*b infinite if there is no %."""
    match atom:
        case Apply("mod", (inner, Const(count))) if count > 0:
            place = _digit_of(id, inner)
            return (place[0], place[0] * count) if place and place[1] is inf else None
        case Apply("floordiv", (inner, Const(divisor))) if inner is id and divisor > 0:
            return divisor, inf
    return (1, inf) if atom is id else None


def may_overlap(a: Linear, b: Linear) -> bool:
    """Whether the ranges of two indices meet."""
    (a_low, a_high), (b_low, b_high) = form_bounds(a), form_bounds(b)
    return a_low <= b_high and b_low <= a_high


def greatest(index: Expr, varies: Callable[[Expr], bool]) -> Expr | None:
    """An upper bound on an index, without the terms that `varies` accepts. None if no bound is known."""
    form = simple_form(index)
    atom = next((atom for atom in form.terms if varies(atom)), None)
    if atom is None:
        return form.expr()
    step = form.terms[atom]
    rest = (form - Linear({atom: step})).expr()
    match atom:
        case Apply("min" | "max" as op, args):
            cases = [greatest(rest + step * arg, varies) for arg in args]
            known = [case for case in cases if case is not None]
            either_bounds = (op == "min") == (step > 0)
            if len(known) >= (1 if either_bounds else 2):
                return simplify(apply("min" if either_bounds else "max", known[0], known[-1]))
        case Var(start=Expr() as start, stop=Expr() as stop):
            return greatest(rest + step * (stop - 1 if step > 0 else start), varies)
        case Apply("floordiv", (x, Const(divisor))) if divisor > 0:
            sign = 1 if step > 0 else -1
            if (end := greatest(sign * x, varies)) is not None:
                return greatest(rest + step * (sign * end // divisor), varies)
        case Apply("mod", (_, extent)) | Checked(_, extent) if step > 0 and bounds(extent)[0] >= 0:
            return greatest(rest + step * (extent - 1), varies)
    number = bounds(atom)[step > 0]
    return None if abs(number) == inf else greatest(rest + step * number, varies)


def least(index: Expr, varies: Callable[[Expr], bool]) -> Expr | None:
    """A lower bound, as `greatest` gives an upper one."""
    return None if (most := greatest(-index, varies)) is None else simplify(-most)
