"""`wb.top_k`."""

import operator
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import ProgramError
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.operands import as_tensor, is_traced
from workbench.frontend.promotion.typed_expr import Typed
from workbench.frontend.range_checks.requirements import Complaint
from workbench.frontend.traced_values import Value

MAX_K = 4096  # the work of ranking grows with its square


def top_k(X: Any, k: int) -> tuple[Any, Any]:
    """The `k` largest along the last axis and their positions, largest first.

    The first of equal ones comes first, and NaN is larger than any number.
    """
    a = as_tensor(X) if is_traced(X) else np.asarray(X)
    if not a.ndim or not hasattr(k, "__index__") or not 0 <= (k := operator.index(k)) <= MAX_K:
        fix = f"pass an array, and a whole number from 0 to {MAX_K:,}"
        raise ProgramError("take", f"the top {k} of shape {a.shape}", "there is no such choice", fix)
    complaint = Complaint(
        "take", f"the top {k}", f"the last axis has {a.shape[-1]} elements", "ask for fewer"
    )
    if isinstance(a, np.ndarray):
        if k > a.shape[-1]:
            raise ProgramError(*complaint)
        places = positions_by_rank(a)[..., :k]
        return np.take_along_axis(a, places, -1), places
    *rows, length = a.extents
    shapes.require(length - k, complaint)

    def position(cell: Cell) -> Value:
        if length is ir.ONE or not k:
            return Value(Typed(ir.const(0, ir.INT64), ir.INT64))
        axis = ir.variable("k", 0, length, f"ranking {a.ndim}")
        value = a.element_at([*cell[:-1], axis]).typed
        return Value(Typed(ir.Ranked(value.expr, axis, cell[-1]), ir.INT64, requirements=value.requirements))

    def value(cell: Cell) -> Value:
        found = positions.element_at(cell).typed.expr
        # Clamping changes nothing, but it shows that the read needs no check.
        inside = ir.apply("max", ir.apply("min", found, (length - 1).astype(ir.INT64)), 0)
        return a.element_at([*cell[:-1], inside.astype(ir.INDEX)])

    positions = derive([*rows, ir.const(k)], position, "positions")
    return derive(positions.extents, value, "largest"), positions


def positions_by_rank(values: np.ndarray) -> np.ndarray:
    """The positions along the last axis, in the order of `top_k`."""
    keys = values.astype(np.float32) if values.dtype.name == "bfloat16" else values
    return values.shape[-1] - 1 - np.argsort(keys[..., ::-1], -1, kind="stable")[..., ::-1].astype(np.int64)
