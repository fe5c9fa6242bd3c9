"""The leaves of a skeleton: named statements that its loops call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from workbench.arith import simplify
from workbench.ir import (
    Body,
    Buffer,
    Call,
    Checked,
    Context,
    Definition,
    Element,
    Expr,
    Invoke,
    Stmt,
    Store,
    Use,
    Var,
    bodies,
    map_parts,
    map_statements,
    postorder,
    substitute,
    transform,
    uses,
    variable,
    walk,
)
from workbench.ir.names import claim_name, fresh_name

_GATHER = "gather "


class Leaves:
    def __init__(self, names: set[str]) -> None:
        self.names = names
        self.definitions: dict[str, Definition] = {}
        self._buffers: dict[Stmt, frozenset[Buffer]] = {}

    def new_name(self, wanted: str) -> str:
        return claim_name(wanted, self.names)

    def call(self, name: str, arguments: Mapping[Var, Expr], body: Body) -> Invoke:
        """Define a leaf over the variables in `arguments`, and call it with their values."""
        name = fresh_name(name, self.definitions)
        self.definitions[name] = Definition(name, tuple(arguments), body)
        return Invoke(Call(name, tuple(arguments.values())))

    def _body(self, leaf: Invoke) -> Body:
        body = self.definitions[leaf.call.name].body
        assert isinstance(body, tuple)
        return body

    def _touched(self, statement: Stmt) -> frozenset[Buffer]:
        """The tensors that it touched when it was made. Redirecting only takes some away."""
        if statement not in self._buffers:
            if isinstance(statement, Invoke):
                found = {use.element.buffer for use in uses(self._body(statement))}
            else:
                found = {b for body in bodies(statement) for inner in body for b in self._touched(inner)}
            self._buffers[statement] = frozenset(found)
        return self._buffers[statement]

    def uses(self, buffer: Buffer, body: Body, context: Context, writes: bool = False) -> list[Use]:
        """The leaves' reads, or writes, of a tensor, with indices in terms of the loops."""
        found = []
        for statement in body:
            if buffer not in self._touched(statement):
                continue
            for inner in bodies(statement):
                found += self.uses(buffer, inner, Context((*context.path, statement)), writes)
            if isinstance(statement, Invoke):
                arguments = dict(zip(self.definitions[statement.call.name].params, statement.call.args))
                for use in uses(self._body(statement), context):
                    if use.element.buffer is buffer and use.writes == writes:
                        indices = tuple(_reach(substitute(index, arguments)) for index in use.element.indices)
                        found.append(use._replace(element=Element(buffer, indices)))
        return found

    def rewrite(self, buffer: Buffer, body: Body, rule: Callable[[Expr], Expr]) -> None:
        """Pass each value that reads a tensor, in the leaves of a body, through `rule`."""

        def changed(root: Expr) -> Expr:
            return transform(root, rule, lambda node: buffer in node.buffers)

        def change(statement: Stmt) -> Stmt:
            if isinstance(statement, Store) and statement.target.buffer is buffer:
                return Store(statement.target, changed(statement.value))
            return map_parts(statement, changed)

        self._change(buffer, body, change)

    def redirect(self, buffer: Buffer, body: Body, to: Callable[[Element], Element]) -> None:
        """Make the leaves in a body read a tile in the tensor's place."""
        self.rewrite(buffer, body, lambda n: to(n) if isinstance(n, Element) and n.buffer is buffer else n)

    def redirect_stores(self, buffer: Buffer, body: Body, to: Callable[[Element], Element]) -> None:
        def change(statement: Stmt) -> Stmt:
            if isinstance(statement, Store) and statement.target.buffer is buffer:
                return Store(to(statement.target), statement.value)
            return statement

        self._change(buffer, body, change)

    def _change(self, buffer: Buffer, body: Body, change: Callable[[Stmt], Stmt]) -> None:
        for leaf in walk(tuple(statement for statement in body if buffer in self._touched(statement))):
            if isinstance(leaf, Invoke) and buffer in self._touched(leaf):
                name = leaf.call.name
                changed = map_statements(self._body(leaf), change)
                self.definitions[name] = replace(self.definitions[name], body=changed)


def _reach(index: Expr) -> Expr:
    """A checked index may be anything in its range. No window may depend on it, as evaluating it can fail."""

    def anywhere(node: Expr) -> Expr:
        return (
            variable(f"index into {node.tensor}", 0, node.extent, f"{_GATHER}{id(node)}")
            if isinstance(node, Checked)
            else node
        )

    return simplify(transform(index, anywhere, lambda node: node.nesting and not isinstance(node, Checked)))


def is_gathered(element: Element) -> bool:
    """Whether data or a check decides which cell it is, be it a leaf's element or one that `uses` gave."""
    nodes = (node for index in element.indices for node in postorder(index))
    return any(
        isinstance(node, Checked | Element) or (isinstance(node, Var) and node.owner.startswith(_GATHER))
        for node in nodes
    )
