"""Fixing where multiply-adds are fused (FMA contraction), so that a value rounds alike at every use.

A C++ compiler may fuse a product into an addition, which skips the product's rounding, and it decides
that anew at each place. A softmax of `x * scale` would take the maximum of the rounded products, and
subtract it from unrounded ones. So where a value is used or computed twice, the choice is made here:

    max(x * s), x * s - m           ->   max(rounded_mul(x, s)), rounded_mul(x, s) - m
    max(x * s + b), x * s + b - m   ->   max(fma(x, s, b)), fma(x, s, b) - m

Everything else is left to the compiler, and so are the terms of a sum, whose order is open anyway.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from workbench import ir
from workbench.arith import linear
from workbench.frontend import Computed, Graph

_OUTPUT = -1  # the value number of "stored in a result", as a user of a value
# With a constant of this magnitude, an operator may change only the sign.
_NEUTRAL = {"mul": 1, "div": 1, "pow": 1, "add": 0, "sub": 0, "min": math.inf, "max": math.inf}


def with_fixed_rounding(graph: Graph) -> Sequence[Computed]:
    """The graph's tensors, with `rounded_mul` and `fma` where the compiler's choice could differ."""
    nodes = {tensor: ir.postorder(tensor.body) for tensor in graph.tensors}
    everything = [node for listed in nodes.values() for node in listed]
    if not any(map(_is_product, everything)) or not any(map(_is_sum, everything)):
        return graph.tensors
    values = _ValueNumbering(graph, nodes)
    rounded, fused = values.decide()
    if not rounded and not fused:
        return graph.tensors
    return [replace(t, body=_rewritten(nodes[t], values.numbers[t], rounded, fused)) for t in nodes]


def _is_product(node: ir.Expr) -> bool:
    """Whether the node is a float product that may round. Multiplying by a power of two is exact."""
    return (
        isinstance(node, ir.Apply)
        and node.op == "mul"
        and node.dtype.is_float
        and not any(isinstance(arg, ir.Const) and abs(math.frexp(arg.value)[0]) == 0.5 for arg in node.args)
    )


def _is_sum(node: ir.Expr) -> TypeGuard[ir.Apply]:
    is_sum = isinstance(node, ir.Apply) and node.op in ("add", "sub") and node.dtype.is_float
    return is_sum and not _passes_through(node)


def _passes_through(node: ir.Expr) -> bool:
    """Whether a compiler can fuse a product into a sum across this node, or can drop the node first."""
    match node:
        case ir.Select() | ir.Apply("neg" | "abs"):  # the abs of a square is dropped
            return True
        case ir.Cast(value):
            return {node.dtype, value.dtype} <= {ir.FLOAT32, ir.FLOAT64}
        case ir.Apply(op, args) if op in _NEUTRAL:
            return any(isinstance(arg, ir.Const) and abs(arg.value) == _NEUTRAL[op] for arg in args)
    return False


def _is_term_of(node: ir.Expr, operand: ir.Expr) -> bool:
    """Whether `operand` is a product that `node` sums over an axis."""
    return isinstance(node, ir.Reduce) and node.reducer.name == "sum" and _is_product(operand)


class _ValueNumbering:
    """Gives one number to all the program's expressions that may be one value, and counts each one's uses.

    It looks through computed tensors, since any may be inlined, and it takes X[i] and X[j] to be one value.
    """

    def __init__(self, graph: Graph, nodes: dict[Computed, list[ir.Expr]]) -> None:
        self.numbers: dict[Computed, dict[ir.Expr, int]] = {}
        self.example: dict[int, ir.Expr] = {}  # one expression for each number
        self.users: dict[int, set[tuple[int, int]]] = defaultdict(set)  # the user's number, and which operand
        self.copies: Counter[int] = Counter()  # how often the code may compute it
        self.named: set[int] = set()  # those that are a whole tensor's value
        self._known: dict[Any, int] = {}
        self._of_tensor: dict[ir.Buffer, int] = {}
        self._shifted = _dimensions_read_at_shifts(graph)
        reads = Counter(graph.outputs)
        for tensor in reversed(graph.tensors):
            for element in ir.loads(tensor.body):
                reads[element.buffer] += min(reads[tensor.buffer], 2)
        for tensor in graph.tensors:
            self._number(tensor, nodes[tensor], reads[tensor.buffer])
        for output in graph.outputs:
            self.users[self._of_tensor[output]].add((_OUTPUT, 0))

    def _number(self, tensor: Computed, nodes: list[ir.Expr], copies: int) -> None:
        """Number a tensor's nodes, operands first. The code may compute the tensor `copies` times."""
        numbers = self.numbers[tensor] = {}
        for node in nodes:
            if isinstance(node, ir.Element) and node.buffer in self._of_tensor:
                numbers[node] = self._of_tensor[node.buffer]
                continue
            operands = [numbers[operand] for operand in node.operands]
            if isinstance(node, ir.Apply) and node.op in ("add", "mul"):
                operands.sort()
            number = numbers[node] = self._known.setdefault(self._key(node, operands), len(self._known))
            self.example.setdefault(number, node)
            self.copies[number] += copies
            if not any(_is_term_of(node, operand) for operand in node.operands):
                for place, operand in enumerate(operands):
                    self.users[operand].add((number, place))
        self._of_tensor[tensor.buffer] = numbers[tensor.body]
        self.named.add(numbers[tensor.body])

    def _key(self, node: ir.Expr, operands: list[int]) -> Any:
        """What two nodes must agree in to get one number."""
        match node:
            case ir.Element(buffer, indices):
                shifted = (index for place, index in enumerate(indices) if (buffer, place) in self._shifted)
                return buffer, *shifted
            case _ if node.dtype is ir.INDEX and not isinstance(node, ir.Const):
                return ir.INDEX
            case ir.Const() | ir.Var():
                return node
        return type(node), getattr(node, "op", None) or getattr(node, "reducer", None), node.dtype, *operands

    def decide(self) -> tuple[set[int], dict[int, int]]:
        """The value numbers of the products to round separately, and of the product in each sum to fuse."""
        rounded, fused = set[int](), dict[int, int]()
        for number, node in self.example.items():
            users = self._final_users(number) if _is_product(node) else []
            sums = [user for user in users if user != _OUTPUT and _is_sum(self.example[user])]
            if not sums or (len(users) == 1 and self.copies[sums[0]] == 1):
                continue
            is_operand = number not in self.named and any(user == sums[0] for user, _ in self.users[number])
            if len(users) == 1 and is_operand:
                fused.setdefault(sums[0], number)  # a second product is the addend, and cannot fuse as well
            else:
                rounded.add(number)
        return rounded, fused

    def _final_users(self, number: int) -> list[int]:
        """The users of a value, looking through those that a compiler can fuse across."""
        users, pending, seen = [], [number], {number}
        while pending:
            for user, _ in self.users[pending.pop()]:
                if user == _OUTPUT or not _passes_through(self.example[user]):
                    users.append(user)
                elif user not in seen:
                    seen.add(user)
                    pending.append(user)
        return users


def _dimensions_read_at_shifts(graph: Graph) -> set[tuple[ir.Buffer, int]]:
    """The dimensions whose reads differ only by constant offsets, as in a stencil, and so are distinct."""
    forms: dict[tuple[ir.Buffer, int], set[Any]] = defaultdict(set)
    for tensor in graph.tensors:
        for element in ir.loads(tensor.body):
            for place, index in enumerate(element.indices):
                is_reduced = any(v.role is ir.Role.LOOP and v not in tensor.axes for v in index.variables)
                form = None if is_reduced or index.buffers else frozenset(linear(index).terms.items())
                forms[element.buffer, place].add(form)
    return {dimension for dimension, seen in forms.items() if len(seen) == 1 and None not in seen}


def _rewritten(
    nodes: list[ir.Expr], numbers: dict[ir.Expr, int], rounded: set[int], fused: dict[int, int]
) -> ir.Expr:
    """The last of the nodes, with the products and sums that `decide` chose in their fixed forms."""
    new: dict[ir.Expr, ir.Expr] = {}
    plain: dict[ir.Expr, ir.Expr] = {}  # with new operands, but its own operator unchanged
    for node in nodes:
        operands = tuple([(plain if _is_term_of(node, part) else new)[part] for part in node.operands])
        new[node] = plain[node] = node if operands == node.operands else node.with_operands(operands)
        if numbers[node] in rounded and _is_product(node):
            new[node] = ir.apply("rounded_mul", *operands)
        elif numbers[node] in fused and _is_sum(node):
            place = int(numbers[node.args[0]] != fused[numbers[node]])
            (a, b), addend = operands[place].operands, operands[1 - place]
            if node.op == "sub":
                a, addend = (-a, addend) if place else (a, -addend)
            new[node] = ir.apply("fma", a, b, addend)
    return new[nodes[-1]]
