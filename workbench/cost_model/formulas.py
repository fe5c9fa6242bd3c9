"""A program's FLOPs and bytes as SymPy formulas of its sizes."""

from typing import Any

import sympy

from workbench import ir
from workbench.frontend.graph import Graph


def _flops(root: ir.Expr) -> Any:
    total = sympy.Integer(0)
    for node in ir.postorder(root, lambda node: not isinstance(node, ir.Reduce)):
        if isinstance(node, ir.Reduce):
            terms = sympy.prod([_extent(axis) for axis in node.axes])
            total += terms * (_flops(node.value) + int(node.value.dtype.is_float))
        elif isinstance(node, ir.Apply) and node.dtype.is_float:
            total += ir.OPERATORS[node.op].flops
    return total


def _extent(axis: ir.Var) -> Any:
    return sympy.sympify(axis.stop) - sympy.sympify(axis.start)


def _elements(buffer: ir.Buffer) -> Any:
    return sympy.prod([extent.to_sympy() for extent in buffer.shape])


def formulas_of(graph: Graph) -> dict[str, Any]:
    """The FLOPs, bytes and intensity if each tensor is computed once and each input and output moves once."""
    flops = sympy.Add(*(_elements(tensor.buffer) * _flops(tensor.body) for tensor in graph.tensors))
    moved = sympy.Add(*(_elements(array) * array.dtype.itemsize for array in (*graph.inputs, *graph.outputs)))
    intensity = sympy.factor(flops / moved) if moved else sympy.S.Zero
    return {"flops": flops, "bytes": moved, "intensity": intensity}
