"""Leaves: the named loop bodies, with indices as parameters, that a launch's loops call before the passes."""

from collections.abc import Callable, Mapping

from workbench import ir
from workbench.arith import simplify
from workbench.ir.names import claim_name, fresh_name
from workbench.schedule.lowering.inner_reductions import with_reduction_loops
from workbench.schedule.state import State

_GATHER = "gather "  # starts the owner of a variable that stands for a checked index

Rule = Callable[[ir.Expr], ir.Expr]
Redirection = Callable[[ir.Element], ir.Element]


class LeafTable:
    """The definitions of one launch's leaves. Staging edits them in place, without rebuilding the loops."""

    def __init__(self, names: set[str], may_reduce: bool) -> None:
        self._names = names
        self._may_reduce = may_reduce  # whether a leaf can hold the reduction of an inlined tensor
        self._params: dict[str, tuple[ir.Var, ...]] = {}
        self._bodies: dict[str, ir.Body] = {}
        self._buffers: dict[ir.Stmt, frozenset[ir.Buffer]] = {}

    def new_name(self, wanted: str) -> str:
        """A name for a buffer, unique in the whole program."""
        return claim_name(wanted, self._names)

    def call(self, name: str, arguments: Mapping[ir.Var, ir.Expr], body: ir.Body) -> ir.Invoke:
        """Define a leaf over the variables in `arguments`, and call it with their values."""
        name = fresh_name(name, self._bodies)
        self._params[name] = tuple(arguments)
        self._bodies[name] = with_reduction_loops(body, self.new_name) if self._may_reduce else body
        return ir.Invoke(ir.Call(name, tuple(arguments.values())))

    def definitions(self, state: State) -> tuple[ir.Definition, ...]:
        """The finished leaves. Reads of aliases and inlined tensors that no tile serves go to memory."""

        def from_memory(statement: ir.Stmt) -> ir.Stmt:
            new = ir.map_parts(statement, state.from_memory)
            match new:  # as a branch, a padded read is a plain copy, which can be wide and asynchronous
                case ir.Store(cell, ir.Select(test, ir.Element() as read, other)) if new is not statement:
                    return ir.when(test, ir.Store(cell, read), otherwise=ir.Store(cell, other))
            return new

        bodies = list(self._bodies.values())
        if state.aliases or state.recomputed:
            bodies = [with_reduction_loops(ir.map_statements(b, from_memory), self.new_name) for b in bodies]
        return tuple(map(ir.Definition, self._bodies, self._params.values(), bodies))

    def touched(self, statement: ir.Stmt) -> frozenset[ir.Buffer]:
        """The buffers that a statement's leaves use. It is cached, so some may have been redirected since."""
        if statement not in self._buffers:
            if isinstance(statement, ir.Invoke):
                roots = ir.all_expressions(self._bodies[statement.call.name])
                buffers = {buffer for root in roots for buffer in root.buffers}
            else:
                buffers = {b for body in ir.bodies(statement) for inner in body for b in self.touched(inner)}
            self._buffers[statement] = frozenset(buffers)
        return self._buffers[statement]

    def uses(
        self, buffer: ir.Buffer, body: ir.Body, context: ir.Context, writes: bool, rule: Rule | None = None
    ) -> list[ir.Use]:
        """The reads, or the writes, of a tensor by the leaves in a body, indexed in terms of the loops.

        With a `rule`, they are the elements that a `rewrite` by it would leave.
        """
        uses = []
        for statement in body:
            if buffer not in self.touched(statement):
                continue
            for inner in ir.bodies(statement):
                uses += self.uses(buffer, inner, ir.Context((*context.path, statement)), writes, rule)
            if isinstance(statement, ir.Invoke):
                in_loops = ir.substitution(dict(zip(self._params[statement.call.name], statement.call.args)))
                for use in ir.uses(self._bodies[statement.call.name], context):
                    if use.element.buffer is buffer and use.writes == writes:
                        element = rule(use.element) if rule else use.element
                        indices = (_unchecked(in_loops(i)) for i in element.operands)
                        uses.append(ir.Use(ir.Element(buffer, tuple(indices)), *use[1:]))
        return uses

    def values(self, buffer: ir.Buffer, body: ir.Body) -> list[ir.Expr]:
        """The expressions that use a tensor, in the leaves of a body."""
        roots = (
            root
            for name in self._leaves_using(buffer, body)
            for root in ir.all_expressions(self._bodies[name])
        )
        return [root for root in roots if buffer in root.buffers]

    def rewrite(self, buffer: ir.Buffer, body: ir.Body, rule: Rule) -> None:
        """Pass each value that reads a tensor, in the leaves of a body, through `rule`."""

        def changed(root: ir.Expr) -> ir.Expr:
            return ir.transform(root, rule, lambda node: buffer in node.buffers)

        def change(statement: ir.Stmt) -> ir.Stmt:
            if isinstance(statement, ir.Store) and statement.target.buffer is buffer:
                return ir.Store(statement.target, changed(statement.value))
            return ir.map_parts(statement, changed)

        self._edit(buffer, body, change)

    def redirect_loads(self, buffer: ir.Buffer, body: ir.Body, to: Redirection) -> None:
        """Make the leaves in a body read a tile in the tensor's place."""
        self.rewrite(buffer, body, lambda n: to(n) if isinstance(n, ir.Element) and n.buffer is buffer else n)

    def redirect_stores(self, buffer: ir.Buffer, body: ir.Body, to: Redirection) -> None:
        """Make the leaves in a body write a tile in the tensor's place."""

        def change(statement: ir.Stmt) -> ir.Stmt:
            if isinstance(statement, ir.Store) and statement.target.buffer is buffer:
                return ir.Store(to(statement.target), statement.value)
            if isinstance(statement, ir.Atomic) and statement.target.buffer is buffer:
                return ir.Atomic(statement.op, to(statement.target), statement.value)
            return statement

        self._edit(buffer, body, change)

    def _edit(self, buffer: ir.Buffer, body: ir.Body, change: Callable[[ir.Stmt], ir.Stmt]) -> None:
        for name in self._leaves_using(buffer, body):
            self._bodies[name] = ir.map_statements(self._bodies[name], change)

    def _leaves_using(self, buffer: ir.Buffer, body: ir.Body) -> list[str]:
        inside = ir.walk(tuple(statement for statement in body if buffer in self.touched(statement)))
        return [s.call.name for s in inside if isinstance(s, ir.Invoke) and buffer in self.touched(s)]


def _unchecked(index: ir.Expr) -> ir.Expr:
    """The index with each `ir.Checked` replaced by a variable that spans the whole dimension."""
    if not index.nesting:
        return simplify(index)

    def anywhere(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.Checked):
            return ir.variable(f"index into {node.tensor}", 0, node.extent, f"{_GATHER}{id(node)}")
        return node

    return simplify(ir.transform(index, anywhere, lambda n: n.nesting and not isinstance(n, ir.Checked)))


def is_gathered(element: ir.Element) -> bool:
    """Whether an index of this element reads memory, is an `ir.Checked`, or was one before `_unchecked`."""
    nodes = [node for index in element.indices for node in ir.postorder(index)]
    stands_for_check = any(isinstance(node, ir.Var) and node.owner.startswith(_GATHER) for node in nodes)
    return stands_for_check or any(isinstance(node, ir.Checked | ir.Element) for node in nodes)
