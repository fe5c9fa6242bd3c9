"""A program's FLOPs and bytes as SymPy formulas of its sizes."""

from dataclasses import replace
from typing import Any

import sympy

from workbench import ir
from workbench.frontend.graph import Graph


def _flops(root: ir.Expr) -> Any:
    total, loops = sympy.Integer(0), set[ir.Expr]()
    for node in ir.postorder(root, lambda node: not isinstance(node, ir.Reduce | ir.Iterate | ir.Update)):
        if isinstance(node, ir.Reduce):
            terms = sympy.prod([_extent(axis) for axis in node.axes])
            each = sum(map(_flops, node.term)) + sum(part.dtype.is_float for part in node.term)
            total += each * (sympy.Symbol("terms") if isinstance(node, ir.RaggedReduce) else terms)
        elif isinstance(node, ir.Iterate) and node not in loops:
            loops |= {replace(node, part=n, dtype=var.dtype) for n, var in enumerate(node.state)}
            is_fixed = node.until is ir.FALSE and isinstance(node.limit, ir.Const)
            total += sum(map(_flops, node.step)) * (
                node.limit.to_sympy() if is_fixed else sympy.Symbol("iterations")
            )
        elif isinstance(node, ir.Scan):
            total += sum(map(_flops, node.reducer.combined))
        elif isinstance(node, ir.Apply) and node.dtype.is_float:
            total += ir.OPERATORS[node.op].flops
    return total


def _extent(axis: ir.Var) -> Any:
    return sympy.sympify(axis.stop) - sympy.sympify(axis.start)


def _elements(buffer: ir.Buffer) -> Any:
    return sympy.prod([extent.to_sympy() for extent in buffer.shape])


def formulas_of(graph: Graph) -> dict[str, Any]:
    """The FLOPs, bytes and intensity if each tensor is computed once and each input and output moves once.

    `terms` and `iterations` stand for the mean length of a loop that follows data.
    """
    flops = sympy.Add(*(_elements(tensor.buffer) * _flops(tensor.body) for tensor in graph.tensors))
    for node in (node for tensor in graph.tensors for node in ir.postorder(tensor.body)):
        if isinstance(node, ir.Scatter):
            flops += sympy.prod(map(_extent, node.axes)) * (
                _flops(node.update.value) + int(node.dtype.is_float)
            )
    moved = sympy.Add(*(_elements(array) * array.dtype.itemsize for array in (*graph.inputs, *graph.outputs)))
    intensity = sympy.factor(flops / moved) if moved else sympy.S.Zero
    return {"flops": flops, "bytes": moved, "intensity": intensity}
