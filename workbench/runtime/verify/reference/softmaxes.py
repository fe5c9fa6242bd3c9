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
from workbench.runtime.verify.reference.error_bounds import Estimate, finfo, roundoff, unbounded_where


class Softmaxes:
    """Finds the nodes of a program that have that freedom."""

    def __init__(self, graph: Graph) -> None:
        self.sums: dict[
            ir.Expr, list[ir.Expr]
        ] = {}  # of exponentials times other factors, with those factors
        self.loose: set[ir.Expr] = (
            set()
        )  # the elementwise nodes that the terms of sums of exponentials come from
        self._bodies = {tensor.buffer: tensor.body for tensor in graph.tensors}
        self._powers: set[ir.Expr] = set()  # the nodes that have an exponential as a factor
        for tensor in graph.tensors:
            for node in ir.postorder(tensor.body):
                self._classify(node)

    def _classify(self, node: ir.Expr) -> None:
        match node:
            case ir.Apply("exp"):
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
        pending, seen = [term], set[ir.Expr]()
        while pending:
            node = pending.pop()
            if node in seen or isinstance(node, ir.Reduce):
                continue
            seen.add(node)
            is_rounding = isinstance(node, ir.Cast) and node.dtype.itemsize == 2 and node.dtype.is_float
            is_power = node in self._powers and (is_rounding or getattr(node, "op", "") == "exp")
            if (is_weight and is_power) or (getattr(node, "op", "") == "add" and node.dtype.is_float):
                self.loose.add(node)
            body = self._bodies.get(node.buffer) if isinstance(node, ir.Element) else None
            pending += node.operands if body is None else [body]


def loosened(node: ir.Expr, operands: list[Estimate], result: Estimate) -> Estimate:
    """The estimate of one of the `loose` nodes."""
    first = operands[0]
    if isinstance(node, ir.Cast):
        return replace(result, error=error_bounds.rounded(first.value, first.error, node.dtype, units=2))
    if isinstance(node, ir.Apply) and node.op == "exp":  # it may be 2 to the power of a rounded product
        slip = np.nan_to_num(np.abs(first.value * result.value), posinf=0) * 2 * roundoff(node.dtype)
        return replace(result, error=result.radius + slip)
    if not (is_nan := np.isnan(result.value)).any():
        return result
    is_masked = is_nan & (np.isneginf(first.value) | np.isneginf(operands[1].value))
    return replace(result, error=unbounded_where(is_masked, result.radius))


def is_wild(factor: Any, length: int, dtype: ir.DType) -> Any:
    """Where a factor of the exponentials is NaN, or so large that a sum of this many may overflow."""
    return ~(np.abs(factor) < float(finfo(dtype).max) / max(length, 1))
