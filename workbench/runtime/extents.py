"""The shapes of a traced program's buffers and the lengths of its loops, at given symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from workbench import ir
from workbench.frontend import Spec
from workbench.frontend.graph import Graph
from workbench.sim.launch import shape_of


def nodes_of(graph: Graph) -> Iterator[ir.Expr]:
    return (node for tensor in graph.tensors for node in ir.postorder(tensor.body))


def length_of(axis: ir.Var, sizes: Mapping[str, int]) -> int:
    assert axis.start is not None and axis.stop is not None
    return max(ir.evaluate_size(axis.stop - axis.start, sizes), 0)


def spec_of(buffer: ir.Buffer) -> Spec:
    """A spec that traces to this buffer, with SymPy expressions for its symbolic dimensions."""
    shape = buffer.static_shape or tuple(
        [size.to_sympy() if size.variables else ir.evaluate_size(size, {}) for size in buffer.shape]
    )
    return Spec(shape, buffer.dtype)


def work_of(graph: Graph, sizes: Mapping[str, int]) -> int:
    """The iterations of all the program's innermost loops."""

    def iterations(root: ir.Expr) -> int:
        outermost = ir.postorder(root, lambda node: not isinstance(node, ir.Reduce))
        reductions = [node for node in outermost if isinstance(node, ir.Reduce)]
        terms = (
            math.prod(length_of(axis, sizes) for axis in r.axes) * iterations(r.value) for r in reductions
        )
        return max(sum(terms), 1)

    return sum(
        math.prod(shape_of(tensor.buffer, sizes)) * iterations(tensor.body) for tensor in graph.tensors
    )
