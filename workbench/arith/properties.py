"""Simple properties of one expression: its length, its known factors, and what it depends on."""

from __future__ import annotations

from math import gcd, lcm, prod

from workbench.arith.linear_forms import Linear, factors, linear
from workbench.ir import INDEX, Apply, Cast, Const, Element, Expr, Role, Select, Var, cached, postorder

_INDEX_OPERATORS = ("add", "sub", "mul", "neg", "floordiv", "mod", "min", "max")


def is_index(expr: Expr) -> bool:
    """Whether it is integer arithmetic that could address memory. Loads and casts of integers count."""

    def fits(node: Expr) -> bool:
        plain = isinstance(node, Const | Var | Element | Cast) or getattr(node, "op", "") in _INDEX_OPERATORS
        return node.dtype.is_integer and (plain or node.dtype is INDEX)

    return all(map(fits, postorder(expr, lambda node: isinstance(node, Apply | Cast))))


def length(expr: Expr) -> int:
    """How many operators and operands the expression has when written out. A load counts as one."""
    lengths: dict[Expr, int] = {}
    for node in postorder(expr):
        lengths[node] = 1 if isinstance(node, Element) else 1 + sum(lengths[part] for part in node.operands)
    return lengths[expr]


def count_divisions(expr: Expr) -> int:
    """How many // and % the expression has when written out."""
    return expr.divisions


def is_dynamic(expr: Expr) -> bool:
    """Whether the expression depends on run-time values: a symbolic size, a scalar argument, or data."""
    return bool(expr.buffers) or any(var.role in (Role.SIZE, Role.SCALAR) for var in expr.variables)


def depends_only_on_sizes(expr: Expr) -> bool:
    return not expr.buffers and all(var.role is Role.SIZE for var in expr.variables)


@cached
def known_factor(expr: Expr) -> int:
    """The largest number that provably divides an index expression. For 0, which all divide, it is 0."""
    form = linear(expr)
    factor = _common_factor(form)
    for atom, coefficient in form.terms.items() if expr.divisions else ():
        match atom:  # x % m differs from x by a multiple of m, which shows that x - x % m is one
            case Apply("mod", (x, Const(modulus))) if coefficient == -1 and len(form.terms) > 1:
                whole = form.plus(linear(atom), 1).plus(linear(x), -1)
                factor = lcm(factor, gcd(_common_factor(whole), modulus))
    return factor


def _common_factor(form: Linear) -> int:
    terms = [k * _atom_factor(atom) if atom.operands else k for atom, k in form.terms.items()]
    return gcd(form.constant, *terms)


def _atom_factor(atom: Expr) -> int:
    match atom:
        case Apply("mul"):
            return prod(map(_atom_factor, factors(atom)))
        case Apply("mod" | "min" | "max" | "add" | "sub", (a, b)) | Select(_, a, b):
            return gcd(known_factor(a), known_factor(b))
        case Apply("floordiv", (x, Const(divisor))) if divisor and known_factor(x) % divisor == 0:
            return abs(known_factor(x) // divisor)
    return 1
