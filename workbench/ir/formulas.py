"""Index expressions as SymPy formulas. Importing this loads SymPy."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import sympy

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


def operator_formula(op: str, operands: Sequence[Any], is_boolean: bool) -> Any:
    """Apply an operator of the IR to formulas. One that SymPy lacks becomes a function of that name."""
    form = (_LOGIC if is_boolean else {}).get(op) or _FORMS.get(op) or sympy.Function(op)
    return form(*operands)
