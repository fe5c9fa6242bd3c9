"""The freedom that the `online` step has in a sum of exponentials, which the error bounds must leave it.

- It may round a matmul's weights to 16 bits before their division, and not after.
- It may skip masked terms, so a NaN or an infinity there need not reach the result.
- It sums before it divides, so values near the largest float may overflow.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench import ir
from workbench.frontend.graph import Graph
from workbench.runtime.verify.reference import error_bounds
from workbench.runtime.verify.reference.error_bounds import (
    Estimate,
    finfo,
    merge_present,
    roundoff,
    unbounded_where,
)


class Softmaxes:
    """Finds the nodes of a program that have that freedom."""

    def __init__(self, graph: Graph) -> None:
        # For each sum of exponentials times other factors: those factors.
        self.sums: dict[ir.Expr, list[ir.Expr]] = {}
        # The elementwise nodes whose bounds `loosened` widens.
        self.loose: set[ir.Expr] = set()
        self._bodies = {tensor.buffer: tensor.body for tensor in graph.tensors}
        self._powers: set[ir.Expr] = set()  # the nodes that have an exponential as a factor
        for tensor in graph.tensors:
            for node in ir.postorder(tensor.body):
                self._classify(node)

    def _classify(self, node: ir.Expr) -> None:
        match node:
            case ir.Apply("exp" | "exp2"):
                self._powers.add(node)
            case ir.Element(buffer) if self._bodies.get(buffer) in self._powers:
                self._powers.add(node)
            case ir.Apply("mul" | "div") | ir.Cast() | ir.Roundable() | ir.Select() if (
                not self._powers.isdisjoint(node.operands)
            ):
                self._powers.add(node)
            case ir.Reduce(reducer, (term,)) if reducer.name == "sum" and term in self._powers:
                is_product = isinstance(term, ir.Apply) and term.op == "mul"
                if others := [x for x in term.operands if is_product and x not in self._powers and x.buffers]:
                    self.sums[node] = others
                self._loosen(term, is_weight=bool(others))

    def _loosen(self, term: ir.Expr, is_weight: bool) -> None:
        """Mark the nodes that a term comes from. `is_weight` says that its exponentials weigh something."""
        pending, seen = [term], set[ir.Expr]()
        while pending:
            node = pending.pop()
            if node in seen or isinstance(node, ir.Reduce):
                continue
            seen.add(node)
            match node:
                case ir.Apply("add" | "sub") if node.dtype.is_float:  # it may join a mask to the scores
                    self.loose.add(node)
                case ir.Apply("exp" | "exp2") if is_weight:
                    self.loose.add(node)
                case ir.Cast(_, ir.FLOAT16 | ir.BFLOAT16) if is_weight and node in self._powers:
                    self.loose.add(node)
            body = self._bodies.get(node.buffer) if isinstance(node, ir.Element) else None
            pending += node.operands if body is None else [body]


def loosened(node: ir.Expr, operands: list[Estimate], result: Estimate) -> Estimate:
    """The estimate of one of the `loose` nodes."""
    first = operands[0]
    if isinstance(node, ir.Cast):  # the kernel's rounding and the reference's may go opposite ways
        return replace(result, error=error_bounds.rounded(first.value, first.error, node.dtype, units=2))
    if isinstance(node, ir.Apply) and node.op in (
        "exp",
        "exp2",
    ):  # it may be 2 to the power of a rounded product
        slip = np.nan_to_num(np.abs(first.value * result.value), posinf=0) * 2 * roundoff(node.dtype)
        return replace(result, error=result.radius + slip)
    if not (is_nan := np.isnan(result.value)).any():
        return result
    # A mask of -inf that meets a NaN or an infinity gives NaN, unless its term is skipped.
    masks = operands if isinstance(node, ir.Apply) and node.op == "add" else [first]
    is_masked = is_nan & merge_present(np.logical_or, [np.isneginf(x.value) for x in masks])
    return replace(result, error=unbounded_where(is_masked, result.radius))


def is_wild(factor: Any, length: int, dtype: ir.DType) -> Any:
    """Where a factor of the exponentials is NaN, or so large that a sum of this many may overflow."""
    return ~(np.abs(factor) < float(finfo(dtype).max) / max(length, 1))
