"""Index expressions to and from SymPy, which loads on first use."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import sympy

from workbench.errors import ArgumentError, Error
from workbench.ir.building import size_variable
from workbench.ir.expressions import (
    Apply,
    Cast,
    Checked,
    Const,
    Element,
    Expr,
    Select,
    Var,
    apply,
    const,
)
from workbench.ir.traversal import postorder

_LONGEST_SHOWN = 500  # nodes
_FORMS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    "floordiv": lambda a, b: sympy.floor(a / b),
    "mod": lambda a, b: sympy.Mod(a, b, evaluate=False),  # as written; SymPy's own rules for it are slow
    "div": operator.truediv,
    "abs": sympy.Abs,
    "min": sympy.Min,
    "max": sympy.Max,
    "eq": sympy.Eq,
    "ne": sympy.Ne,
}
_LOGIC: dict[str, Any] = {"and": sympy.And, "or": sympy.Or, "not": sympy.Not, "xor": sympy.Xor}


def to_sympy(root: Expr) -> Any:
    """The same value as a SymPy expression, over plain symbols of the variables' names."""
    known: dict[Expr, Any] = {}
    for node in postorder(root):
        operands = [known[operand] for operand in node.operands]
        match node:
            case Const(value):
                known[node] = sympy.sympify(value)
            case Var(name):
                known[node] = sympy.Symbol(name)
            case Apply(op, _, dtype):
                form = (_LOGIC if dtype.kind == "b" else {}).get(op) or _FORMS.get(op) or sympy.Function(op)
                known[node] = form(*operands)
            case Select():
                known[node] = sympy.Piecewise((operands[1], operands[0]), (operands[2], True))
            case Element(buffer):
                known[node] = sympy.IndexedBase(buffer.name)[tuple(operands) or 0]
            case Checked() | Cast() if node.operands[0].dtype.is_integer:
                known[node] = operands[0]
            case _:
                raise ArgumentError("convert", f"`{node}` to SymPy", "it is not an index expression")
    return known[root]


def to_latex(root: Expr) -> str | None:
    try:
        return None if root.size > _LONGEST_SHOWN else f"$\\displaystyle {sympy.latex(to_sympy(root))}$"
    except Error:
        return None  # the notebook then shows the plain text


def from_sympy(formula: Any) -> Expr:
    """A dimension written with SymPy symbols, such as `n` or `2*n + 1`."""
    if formula.is_Integer:
        return const(int(formula))
    if formula.is_Symbol:
        return size_variable(formula.name)
    if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
        return reduce(operator.mul, [from_sympy(formula.base)] * int(formula.exp))
    if formula.func is sympy.floor:
        numerator, denominator = sympy.fraction(sympy.together(formula.args[0]))
        return from_sympy(numerator) // from_sympy(denominator)
    op = {sympy.Add: "add", sympy.Mul: "mul", sympy.Min: "min", sympy.Max: "max", sympy.Mod: "mod"}.get(
        formula.func
    )
    if op is None:
        fix = "use symbols and whole numbers with +, -, *, // and %"
        raise ArgumentError("use", f"{formula} as a size", "it may not be a whole number", fix)
    return reduce(lambda a, b: apply(op, a, b), map(from_sympy, formula.args))
