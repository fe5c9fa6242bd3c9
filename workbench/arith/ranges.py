"""The range of values that an integer expression can take."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import inf
from typing import Any

from workbench.arith.linear_forms import Linear, factors, is_sum, linear
from workbench.ir import INDEX, INT64, Apply, Cast, Checked, Const, Expr, Select, Var, cached

Range = tuple[Any, Any]  # both ends included; an int, or an infinity
UNBOUNDED: Range = (-inf, inf)


def _times(a: Range, b: Range) -> Range:
    if a[0] >= 0 and b[0] >= 0 and a[1] > 0 and b[1] > 0:
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(a: Range, b: Range) -> Range:
    if b[0] < 0:
        most = max(abs(a[0]), abs(a[1]))
        return _quotient((-a[1], -a[0]), (-b[1], -b[0])) if b[1] <= 0 else (-most, most)

    def divide(x: Any, y: Any) -> Any:
        return x if abs(x) == inf else -(x < 0) if y == inf else x // y

    corners = [divide(x, max(y, 1)) for x in a for y in b]  # a divisor is never 0 when it is used
    return min(corners), max(corners)


def _remainder(a: Range, b: Range) -> Range:
    if b[0] < 0:
        return b[0] + 1, max(b[1] - 1, 0)
    return 0, max(min(b[1] - 1, a[1] if a[0] >= 0 else inf), 0)


def _bitwise(a: Range, b: Range) -> Range:
    most = max(a[1], b[1])
    return UNBOUNDED if min(a[0], b[0]) < 0 else (0, inf if most == inf else 2 ** most.bit_length() - 1)


_RULES: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "mul": _times,
    "floordiv": _quotient,
    "mod": _remainder,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "and": _bitwise,
    "or": _bitwise,
    "xor": _bitwise,
}


def range_of(node: Expr, of: Callable[[Expr], Range]) -> Range:
    """One step of interval arithmetic: a node's range, given a way to get those of its parts."""
    if isinstance(node, Const):  # the commonest nodes first, as isinstance is quicker than match
        return node.value, node.value
    if node.dtype is not INDEX:
        return node.dtype.lowest, node.dtype.highest
    if isinstance(node, Apply) and node.op in _RULES:
        return _RULES[node.op](*map(of, node.args))
    if isinstance(node, Var):
        low = -inf if node.start is None else of(node.start)[0]
        return low, inf if node.stop is None else max(of(node.stop)[1] - 1, low)
    match node:
        case Select(_, then, otherwise):
            return min(of(then)[0], of(otherwise)[0]), max(of(then)[1], of(otherwise)[1])
        case Checked(_, extent):
            return 0, max(of(extent)[1] - 1, 0)
        case Cast(value):
            return _range_of_data(value, of)
    return UNBOUNDED


def _range_of_data(value: Expr, of: Callable[[Expr], Range]) -> Range:
    """The range of integer data: that of its type, unless it is clamped or is a remainder."""
    match value:
        case Const(number):
            return int(number), int(number)
        case Apply("min" | "max" as op, args):
            return _RULES[op](*(_range_of_data(arg, of) for arg in args))
        case Apply("mod", (_, Const(divisor))) if divisor > 0:
            return 0, int(divisor) - 1
        case Cast(index, dtype) if index.dtype is INDEX and dtype is INT64:
            return of(index)
    return value.dtype.lowest, value.dtype.highest


@cached
def bounds(expr: Expr) -> Range:
    """The lowest and highest value that the expression may have, from its variables' ranges."""
    if is_sum(expr) and expr not in (form := linear(expr)).terms:
        return form_bounds(form)
    if isinstance(expr, Apply) and expr.op == "mul" and expr.dtype is INDEX:
        return reduce(_times, map(bounds, factors(expr)))
    return range_of(expr, bounds)


def form_bounds(form: Linear) -> Range:
    low = high = form.constant
    for atom, coefficient in form.terms.items():
        least, most = bounds(atom)
        if coefficient < 0:
            least, most = most, least
        low, high = low + coefficient * least, high + coefficient * most
    return low, high
