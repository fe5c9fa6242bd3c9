"""Simplifying without losing the loops of length 1.

`simplify` knows that such a loop's index is 0. But a schedule finds an operand's rows and columns by the
loops in its indices, so one that fits `A[i, k]` for 64 rows would be refused on `A[0, k]` for one.
"""

from workbench import ir
from workbench.arith import simplify
from workbench.ir import ONE, Element, Expr, Var, transform


def simplify_reads(body: Expr) -> Expr:
    """Like `simplify`, but a loop of length 1 stays where it is the index of a dimension of length 1."""
    loops: dict[Expr, Expr] = {}  # by their stand-ins, which have two values

    def stand_in(index: Expr, extent: Expr) -> Expr:
        if not (isinstance(index, Var) and index.stop is extent is ONE):
            return index
        wider = ir.variable(index.name, 0, 2, f"unit {index.owner}")
        loops[wider] = index
        return wider

    def hide(node: Expr) -> Expr:
        if isinstance(node, Element) and ONE in node.buffer.shape:
            return Element(node.buffer, tuple(map(stand_in, node.indices, node.buffer.shape)))
        return node

    if not any(ONE in buffer.shape for buffer in body.buffers):
        return simplify(body)
    return transform(simplify(transform(body, hide)), lambda node: loops.get(node, node))
