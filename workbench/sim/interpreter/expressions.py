"""Expressions compiled to flat lists of NumPy calls, so that nothing recurses on their depth."""

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from workbench import ir
from workbench.ir import INDEX, Apply, Cast, Checked, Const, Element, Expr, Select, Shuffle, Var
from workbench.sim.lanes import Mask, Value, both, either
from workbench.sim.launch import not_lowered
from workbench.sim.ranges import Ranges, ranges_of

# On NumPy scalars, Python's operators are ten times as quick as the ufuncs that they stand for.
_QUICK = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "lt", "le", "gt", "ge")}


class _CompiledNode(NamedTuple):
    node: Expr
    compute: Callable[..., Value] | None  # None where the interpreter must do it: a load or a shuffle
    finished: tuple[Expr, ...]  # operands that nothing later needs


class CompiledExpression:
    """The `operations` that compute an expression, and the `watched` nodes that the interpreter must check.

    Both branches of a `where` are computed, so `needs` says which threads really make each access.
    """

    def __init__(
        self, root: Expr, ranges: Ranges | None = None, only: Collection[Expr] | None = None
    ) -> None:
        """With `ranges`, indices that may not fit 32 bits are watched. `only` limits the nodes computed."""
        self.root = root
        self.nodes = ir.postorder(root)
        wanted = self.nodes if only is None else [node for node in self.nodes if node in only]
        self.constants: dict[Expr, Value] = {
            n: n.dtype.numpy.type(n.value) for n in wanted if isinstance(n, Const)
        }
        self.variables = [node for node in wanted if isinstance(node, Var)]
        risky = set() if ranges is None else _may_overflow(root, ranges)
        self.watched = [n for n in self.nodes if isinstance(n, Element | Checked | Shuffle) or n in risky]
        self._watching = set(self.watched)  # those, and the nodes above them
        kept = {root, *(node for node in self.watched if node.dtype is INDEX)}  # needed after the operations
        kept.update(operand for node in self.watched for operand in node.operands)
        self.guarded = False
        for node in self.nodes:
            if not self._watching.isdisjoint(node.operands):
                self._watching.add(node)
                if isinstance(node, Select) and not self._watching.isdisjoint(node.operands[1:]):
                    self.guarded = True
                    kept.add(node.condition)
        self.operations: list[_CompiledNode] = []
        for node in reversed(wanted):
            if not isinstance(node, Const | Var):
                self.operations.append(_CompiledNode(node, _compute(node), tuple(set(node.operands) - kept)))
                kept.update(node.operands)
        self.operations.reverse()

    def needs(self, known: dict[Expr, Value], mask: Mask) -> dict[Expr, Mask]:
        """For each watched node, the threads whose result depends on it."""
        if not self.guarded:
            return dict.fromkeys(self.watched, mask)
        needed = {self.root: mask}
        for node in reversed(self.nodes):
            for position, operand in enumerate(node.operands):
                if operand in self._watching:
                    wanted = needed[node]
                    if position and isinstance(node, Select) and node.condition in known:
                        taken = known[node.condition]
                        wanted = both(wanted, taken if position == 1 else ~taken)
                    needed[operand] = either(needed.get(operand, False), wanted)
        return {node: needed[node] for node in self.watched}


def flattened(root: Expr) -> Expr:
    """The expression with one index, the offset, in every element."""

    def flatten(node: Expr) -> Expr:
        return Element(node.buffer, (node.offset,)) if isinstance(node, Element) else node

    if all(len(buffer.shape) == 1 for buffer in root.buffers):
        return root
    return ir.transform(root, flatten, lambda node: node.buffers)


def _may_overflow(root: Expr, ranges: Ranges) -> set[Expr]:
    indices = ((node, ends) for node, ends in ranges_of(root, ranges).items() if node.dtype is INDEX)
    return {node for node, (low, high) in indices if low < ir.INT32.lowest or high > ir.INT32.highest}


def in_range(node: Checked, value: Value, extent: Value) -> Value:
    return (value < extent) & (value >= (-extent if node.wraps else 0))


def _compute(node: Expr) -> Callable[..., Any] | None:
    """The NumPy function for one node."""
    match node:
        case Apply("mod", (_, Const(divisor)), dtype) if dtype.is_integer and divisor > 0:
            # NumPy divides by a scalar far quicker than it takes remainders.
            return lambda a, b: a - a // b * b
        case Apply(op):
            return _QUICK.get(op) or ir.OPERATORS[op].numpy
        case Cast(_, dtype):
            return lambda value: ir.convert(value, dtype)
        case Select():
            return np.where
        case Checked():
            return lambda value, extent: np.where(
                in_range(node, value, extent), value.astype(np.int64) + extent * (value < 0), 0
            )
        case Element() | Shuffle():
            return None
    raise not_lowered(node)
