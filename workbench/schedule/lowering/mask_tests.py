"""What a mask's test says about a reduction's indices, as linear forms that are >= 0 wherever it passes.

abs(i - k) <= 8             i - k + 8  and  k - i + 8
k // 64 <= i // 64          64*(i // 64) + 63 - k
(k <= i) | (k < L[b])       max(i, L[b] - 1) - k
"""

from collections.abc import Collection, Sequence
from functools import reduce

from workbench import ir
from workbench.arith import Linear, greatest, least, linear, negated, simplify
from workbench.arith.proofs import OPPOSITE
from workbench.frontend.index_recovery import as_index
from workbench.frontend.range_checks.reads import needs_data

_COMPARISONS = ("lt", "le", "gt", "ge")
_ALGEBRA = ("add", "sub", "mul", "neg", "max")
_LARGEST = 200  # nodes of a test that is taken apart
_FAR = 2**61  # data beyond this may wrap around when an index is added to it


def implied_forms(test: ir.Expr, axes: Collection[ir.Var]) -> list[Linear]:
    """Forms in these axes. Each part of them that reads data is the same for all the terms."""
    is_small = test.size <= _LARGEST
    is_negated = isinstance(test, ir.Apply) and test.op == "not"
    match test.operands[0] if is_negated else test:
        case ir.Apply("and" | "or" as op, sides, ir.BOOL) if is_small:
            first, second = (implied_forms(negated(x) if is_negated else x, axes) for x in sides)
            return first + second if (op == "and") != is_negated else _either(first, second, axes)
        case ir.Apply("eq" | "ne" as op, sides) if (op == "eq") != is_negated and is_small:
            return [form for op in ("le", "ge") for form in implied_forms(ir.Apply(op, sides, ir.BOOL), axes)]
        case ir.Apply(op, (a, b)) if op in _COMPARISONS and a.dtype.is_integer:
            op = OPPOSITE[op] if is_negated else op
            low, high = (a, b) if op[0] == "l" else (b, a)
            if (form := _difference(high, low, is_strict=op[1] == "t")) is not None:
                data = data_parts(form.expr())
                has_loops = any(ir.nodes_of_kind(x, (ir.Reduce, ir.Iterate, ir.Ranked)) for x in data)
                if not has_loops and all(x.variables.isdisjoint(axes) for x in data):
                    return _unwrapped(form, axes) if form.involving(axes).terms else []
    return []


def _either(first: list[Linear], second: list[Linear], axes: Collection[ir.Var]) -> list[Linear]:
    """The looser of each two forms, one from either list, that bound the axes in the same direction."""
    found = []
    for a in first:
        own = a.involving(axes)
        rests = [((a - own).expr(), (b - own).expr()) for b in second if b.involving(axes) == own]
        found += [own + linear(ir.apply("max", *pair)) for pair in rests[:1]]
    return found


def _unwrapped(form: Linear, axes: Collection[ir.Var]) -> list[Linear]:
    """The form, with its one term in the axes taken out of an `abs` or a division."""
    own = form.involving(axes)
    rest = form - own
    match list(own.terms.items()):
        case [(ir.Apply("abs", (x,)), -1)]:
            return [part for side in (x, -x) for part in _unwrapped(rest + linear(side), axes)]
        case [(ir.Apply("floordiv", (x, ir.Const(divisor))), 1 | -1 as sign)] if divisor > 0:
            return _unwrapped((rest * divisor).plus(linear(x), sign) + (divisor - 1) * (sign < 0), axes)
    return [form]


def _difference(high: ir.Expr, low: ir.Expr, is_strict: bool) -> Linear | None:
    """A form with the sign of `high - low`, less 1 if strict. One addend of the two may be data."""
    sums = [_addends(high, 1), _addends(low, -1)]
    data = [(x, sign) for addends in sums for x, sign in addends if as_index(x) is None]
    sides = [_index_sum(addends) for addends in sums]
    form = sides[0] + sides[1] - is_strict
    if not data:
        return form if all(len(addends) == 1 for addends in sums) else None
    (value, sign), rest = data[0], form.expr()
    least_rest, most_rest = least(rest, _is_loop), greatest(rest, _is_loop)
    if len(data) > 1 or value.dtype is ir.UINT64 or least_rest is None or most_rest is None:
        return None
    # Clamped, the data compares as before and fits an index.
    always, never = (simplify(-sign * end).astype(ir.INT64) for end in (least_rest, most_rest + 1))
    lowest, highest = (never, always) if sign > 0 else (always, never)
    clamped = ir.apply("min", ir.apply("max", value.astype(ir.INT64), lowest), highest)
    if any(len(addends) > 1 for addends in sums):
        if any(as_index(side.expr().astype(ir.INT64)) is None for side in sides):
            return None
        source = value.value.dtype if isinstance(value, ir.Cast) else value.dtype
        if source.is_float or source.itemsize == 8:
            clamped = ir.Select(value > -_FAR if sign > 0 else value < _FAR, clamped, always)
    return form.plus(linear(clamped.astype(ir.INDEX)), sign)


def _index_sum(addends: list[tuple[ir.Expr, int]]) -> Linear:
    indices = (linear(index) * sign for x, sign in addends if (index := as_index(x)) is not None)
    return sum(indices, Linear())


def _addends(value: ir.Expr, sign: int) -> list[tuple[ir.Expr, int]]:
    """An int64 sum of indices and data, such as `i + lengths[b] - n`, as its parts and their signs."""
    match value:
        case ir.Apply("add" | "sub" as op, (a, b), ir.INT64) if value.size <= _LARGEST:
            return _addends(a, sign) + _addends(b, sign if op == "add" else -sign)
    return [(value, sign)]


def _is_loop(atom: ir.Expr) -> bool:
    return any(var.role is ir.Role.LOOP for var in atom.variables)


def _is_index_algebra(node: ir.Expr) -> bool:
    return isinstance(node, ir.Apply) and node.dtype is ir.INDEX and node.op in _ALGEBRA


def data_parts(index: ir.Expr) -> list[ir.Expr]:
    """The parts of an index that read data, inside its sums and maxima."""
    return [x for x in ir.postorder(index, _is_index_algebra) if needs_data(x) and not _is_index_algebra(x)]


def only_where(tests: Sequence[ir.Expr], index: ir.Expr) -> ir.Expr:
    """The index, reading its data only where all the tests pass. Elsewhere its value does not matter."""
    guarded = {
        part: reduce(lambda inner, test: ir.Select(test, inner, ir.ZERO), reversed(tests), part)
        for part in data_parts(index)
    }
    return ir.transform(index, lambda node: guarded.get(node, node), _is_index_algebra)
