"""The value of an expression that reads no memory, in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.ir.dag import postorder
from workbench.ir.dtypes import DType
from workbench.ir.expressions import Apply, Cast, Const, Expr, Select, Var
from workbench.ir.operators import OPERATORS


def convert(values: Any, dtype: DType) -> Any:
    """Convert values as Cast does. A float outside an integer type's range saturates, and NaN gives 0."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        if not dtype.is_integer or values.dtype.kind in "biu":
            return values.astype(dtype.numpy)
        wide = values.astype(np.float64)
        inside = (wide > dtype.lowest) & (wide < dtype.highest)
        result = np.where(inside, wide, 0).astype(dtype.numpy)
        result[wide <= dtype.lowest] = dtype.lowest
        result[wide >= dtype.highest] = dtype.highest
        return result


def evaluate(root: Expr, values: Mapping[str, Any]) -> Any:
    """Evaluate an expression. `values` holds a number or an array for each variable, by name."""
    known: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node in postorder(root):
            operands = [known[operand] for operand in node.operands]
            match node:
                case Const(value, dtype):
                    known[node] = dtype.numpy.type(value)
                case Var(name) if name in values:
                    known[node] = np.asarray(values[name], node.dtype.numpy)
                case Apply(op):
                    known[node] = OPERATORS[op].numpy(*operands)
                case Cast():
                    known[node] = convert(operands[0], node.dtype)
                case Select():
                    known[node] = np.where(*operands)
                case _:
                    raise ArgumentError("evaluate", f"`{root}`", f"`{node}` has no value", "give it one")
    return known[root]


def evaluate_size(root: Expr, sizes: Mapping[str, int]) -> int:
    """A dimension or a launch size, given the symbolic sizes."""
    return root.value if isinstance(root, Const) else int(evaluate(root, sizes))
