"""Looks through a program's elementwise tensors for the masks that spare a softmax some of its terms."""

from collections.abc import Sequence

from workbench import ir
from workbench.frontend.graph import Computed
from workbench.schedule.lowering.loop_bounds import exponent_conditions

_MOST_NODES = 200  # of a definition that is looked through


class Definitions:
    """The formulas of the small elementwise tensors, in terms of inputs and of the other tensors."""

    def __init__(self, tensors: Sequence[Computed]) -> None:
        self._known: dict[ir.Buffer, tuple[tuple[ir.Var, ...], ir.Expr]] = {}
        has_masks = any(_is_minus_infinity(node) for tensor in tensors for node in ir.postorder(tensor.body))
        for tensor in tensors if has_masks else ():
            has_loops = ir.nodes_of_kind(tensor.body, (ir.Reduce, ir.Iterate, ir.Ranked))
            if ir.is_pointwise(tensor.body) and not has_loops:
                body = self.expanded(tensor.body)
                self._known |= (
                    {tensor.buffer: (tensor.axes, body)} if len(ir.postorder(body)) <= _MOST_NODES else {}
                )
            elif ir.is_pointwise(tensor.body) and any(map(_is_minus_infinity, ir.postorder(tensor.body))):
                self._known[tensor.buffer] = tensor.axes, tensor.body  # scores with a mask as their epilogue

    def expanded(self, value: ir.Expr) -> ir.Expr:
        def rule(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Element) and node.buffer in self._known:
                axes, body = self._known[node.buffer]
                return ir.substitute(body, dict(zip(axes, node.indices)))
            return node

        return ir.transform(value, rule) if self._known else value

    def mask(self, value: ir.Expr, axes: Sequence[ir.Var]) -> ir.Expr:
        """A condition on these axes that fails only where the value is -inf, or has a factor exp(-inf)."""
        if not self._known:
            return ir.TRUE
        value = self.expanded(value)
        factors = ir.postorder(value, _is_product)
        exponents = [x.args[0] for x in factors if isinstance(x, ir.Apply) and x.op in ("exp", "exp2")] or [
            value
        ]
        return ir.all_of(test for x in exponents if x.dtype.is_float for test in exponent_conditions(x, axes))


def _is_minus_infinity(node: ir.Expr) -> bool:
    return isinstance(node, ir.Const) and node.value == float("-inf")


def _is_product(node: ir.Expr) -> bool:
    return isinstance(node, ir.Cast | ir.Roundable) or (
        isinstance(node, ir.Apply) and node.op in ("mul", "div")
    )
