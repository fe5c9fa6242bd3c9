"""Ranges and strides of indices, once the sizes are numbers.

The compiler's index algebra decides that a kernel needs no 64-bit arithmetic. The simulator checks that
decision, so it trusts neither that algebra nor the ranges that variables declare.
"""

from collections.abc import Mapping
from math import inf

from workbench.ir import INDEX, ONE, Apply, Cast, Checked, Const, Expr, Select, Var, postorder

Range = tuple[float, float]  # inclusive
Ranges = Mapping[Var | str, Range]  # GPU ids and parameters go by name
Terms = dict[Expr, int]  # a sum of coefficient * atom; the atom ONE holds the constant
UNBOUNDED: Range = (-inf, inf)


def ranges_of(root: Expr, variables: Ranges) -> dict[Expr, Range]:
    """A range for every node of an expression."""
    known: dict[Expr, Range] = {}
    for node in postorder(root):
        known[node] = _range(node, [known[operand] for operand in node.operands], variables)
    return known


def range_of(root: Expr, variables: Ranges) -> Range:
    return ranges_of(root, variables)[root] if root.operands else _range(root, [], variables)


def _range(node: Expr, operands: list[Range], variables: Ranges) -> Range:
    """One node's range from its operands'. One that may wrap gets the whole range of its type."""
    if not node.dtype.is_integer:
        return UNBOUNDED
    whole_type = node.dtype.lowest, node.dtype.highest
    match node:
        case Const(value):
            return value, value
        case Var(name):
            return variables.get(node) or variables.get(name, whole_type)
        case Apply(op):
            low, high = _applied(op, operands[0], operands[-1])
        case Cast():
            low, high = operands[0]
        case Select():
            low, high = min(operands[1][0], operands[2][0]), max(operands[1][1], operands[2][1])
        case Checked():
            low, high = 0, max(operands[1][1] - 1, 0)
        case _:
            return whole_type
    return (low, high) if whole_type[0] <= low and high <= whole_type[1] else whole_type


def _applied(op: str, left: Range, right: Range) -> Range:
    """Interval arithmetic for one operator."""
    (a, b), (c, d) = left, right
    match op:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "neg":
            return -b, -a
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "mul":
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "floordiv" if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        case "mod" if c > 0:
            return (a % c, b % c) if c == d and a // c == b // c else (0, d - 1)
        case "and" | "or" | "xor" if a >= 0 and c >= 0:
            return 0, 2 ** int(max(b, d)).bit_length() - 1
    return UNBOUNDED


def _is_linear(node: Expr) -> bool:
    return isinstance(node, Apply) and node.dtype is INDEX and node.op in ("add", "sub", "neg", "mul")


def terms_of(root: Expr) -> Terms:
    """An index as a sum. Whatever is not a sum or a constant multiple is an atom."""
    known: dict[Expr, Terms] = {}
    for node in postorder(root, _is_linear):
        terms: Terms = {ONE: node.value} if isinstance(node, Const) else {node: 1}
        if isinstance(node, Apply) and _is_linear(node):
            first, last = known[node.args[0]], known[node.args[-1]]
            if node.op != "mul":
                terms = add_terms({} if node.op == "neg" else first, last, 1 if node.op == "add" else -1)
            elif last.keys() <= {ONE}:
                terms = add_terms({}, first, last.get(ONE, 0))
            elif first.keys() <= {ONE}:
                terms = add_terms({}, last, first.get(ONE, 0))
        known[node] = terms
    return known[root]


def add_terms(first: Terms, second: Terms, factor: int = 1) -> Terms:
    total = dict(first)
    for atom, coefficient in second.items():
        total[atom] = total.get(atom, 0) + factor * coefficient
    return {atom: coefficient for atom, coefficient in total.items() if coefficient}


def range_of_terms(terms: Terms, variables: Ranges) -> Range:
    ends = [sorted(factor * end for end in range_of(atom, variables)) for atom, factor in terms.items()]
    return sum(low for low, _ in ends), sum(high for _, high in ends)
