"""Walking and rewriting the IR. Nothing here recurses on an expression's depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from workbench.ir.expressions import Buffer, Element, Expr, Scope, Var
from workbench.ir.function import Function
from workbench.ir.statements import (
    Allocate,
    AllReduce,
    Body,
    Cooperative,
    Copy,
    For,
    If,
    LoadMatrix,
    MatrixMultiply,
    Stmt,
    Store,
)

Tree = TypeVar("Tree", Function, Body, Expr)
_BODIES: dict[type, tuple[str, ...]] = {For: ("body",), If: ("then", "otherwise"), Cooperative: ("body",)}
_BINDERS = ("var", "over")  # fields that declare variables, where others use them


def postorder(root: Expr, enter: Callable[[Expr], Any] | None = None) -> list[Expr]:
    """Each distinct node once, operands first. A node that `enter` rejects is listed, but not its operands."""
    done: dict[Expr, None] = {}
    pending = [(root, False)]
    while pending:
        node, expanded = pending.pop()
        if node in done:
            continue
        if expanded or not node.operands or (enter is not None and not enter(node)):
            done[node] = None
        else:
            pending.append((node, True))
            pending += [(operand, False) for operand in reversed(node.operands)]
    return list(done)


def transform(root: Expr, rule: Callable[[Expr], Expr], enter: Callable[[Expr], Any] | None = None) -> Expr:
    """Rebuild an expression, operands first, passing each distinct node through `rule`."""
    new: dict[Expr, Expr] = {}
    for node in postorder(root, enter):
        rebuilt = node
        if node.operands and (enter is None or enter(node)):
            operands = tuple([new[operand] for operand in node.operands])
            if operands != node.operands:
                rebuilt = node.with_operands(operands)
        new[node] = rule(rebuilt)
    return new[root]


def bodies(statement: Stmt) -> list[Body]:
    return [getattr(statement, name) for name in _BODIES.get(type(statement), ())]


def walk(body: Body) -> Iterator[Stmt]:
    """Every statement, each before those inside it."""
    pending = list(reversed(body))
    while pending:
        statement = pending.pop()
        yield statement
        for inner in reversed(bodies(statement)):
            pending += reversed(inner)


def expressions(statement: Stmt) -> list[Expr]:
    """The expressions that stand in the statement itself, store targets included."""
    found: list[Expr] = []
    for name in statement.__match_args__:
        value = getattr(statement, name)
        if name not in _BINDERS:
            found += [
                part for part in (value if type(value) is tuple else (value,)) if isinstance(part, Expr)
            ]
    return found


def map_parts(
    statement: Stmt,
    on_expr: Callable[[Expr], Expr] | None = None,
    on_body: Callable[[Body], Body] | None = None,
) -> Stmt:
    """The statement with its own expressions and bodies replaced, one level deep."""
    body_names = _BODIES.get(type(statement), ())
    if on_expr is None and not body_names:
        return statement
    values = []
    for name in statement.__match_args__:
        value = getattr(statement, name)
        if name in body_names:
            value = on_body(value) if on_body else value
        elif on_expr and name not in _BINDERS:
            if isinstance(value, Expr):
                value = on_expr(value)
            elif type(value) is tuple and value and isinstance(value[0], Expr):
                value = tuple([on_expr(part) for part in value])
        values.append(value)
    return type(statement)(*values)


def map_statements(body: Body, rule: Callable[[Stmt], Stmt | Body]) -> Body:
    """Rebuild a body, inner statements first. `rule` gives a statement, or a tuple of any number."""

    def visit(inner: Body) -> Body:
        rebuilt: list[Stmt] = []
        for statement in inner:
            result = rule(map_parts(statement, None, visit))
            rebuilt += result if isinstance(result, tuple) else (result,)
        return tuple(rebuilt)

    return visit(body)


def map_expressions(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Pass each whole expression in a body through `change`."""

    def visit(inner: Body) -> Body:
        return tuple([map_parts(statement, change, visit) for statement in inner])

    return visit(body)


def map_elements(body: Body, change: Callable[[Element], Expr], only: Iterable[Buffer] | None = None) -> Body:
    """Pass each load and store target through `change`, or those of the buffers in `only`."""
    wanted = None if only is None else frozenset(only)

    def holds_one(node: Expr) -> bool:
        return bool(node.buffers) and (wanted is None or not wanted.isdisjoint(node.buffers))

    def rule(node: Expr) -> Expr:
        return (
            change(node) if isinstance(node, Element) and (wanted is None or node.buffer in wanted) else node
        )

    return map_expressions(body, lambda root: transform(root, rule, holds_one) if holds_one(root) else root)


def rewrite(tree: Tree, rule: Callable[[Any], Any]) -> Tree:
    """Rebuild a function, body or expression, children first, so that a pass mentions only what it changes.

    `rule` sees every expression and statement. For a statement it may give a tuple of any number.
    """
    if isinstance(tree, Function):
        return tree.with_body(rewrite(tree.body, rule))
    if isinstance(tree, Expr):
        return transform(tree, rule)
    return map_statements(tree, lambda statement: rule(map_parts(statement, lambda e: transform(e, rule))))


def substitute(tree: Tree, values: Mapping[Var, Expr]) -> Tree:
    """Replace variables, all at once, so that swapping two of them works."""
    changed: dict[Expr, Expr] = {var: value for var, value in values.items() if var is not value}
    if not changed:
        return tree
    replaced = frozenset(changed)

    def affected(node: Expr) -> bool:
        return not replaced.isdisjoint(node.variables)

    def change(root: Expr) -> Expr:
        return transform(root, lambda node: changed.get(node, node), affected) if affected(root) else root

    if isinstance(tree, Function):
        return tree.with_body(map_expressions(tree.body, change))
    return change(tree) if isinstance(tree, Expr) else map_expressions(tree, change)


def loads(root: Expr) -> list[Element]:
    """The distinct elements that an expression reads."""
    if not root.buffers:
        return []
    return [node for node in postorder(root, lambda node: node.buffers) if isinstance(node, Element)]


def written(statement: Stmt) -> tuple[Element, ...]:
    """The elements that the statement itself writes; for a wide access, the first."""
    match statement:
        case Store(target) | Copy(target) | LoadMatrix(target) | MatrixMultiply(target):
            return (target,)
        case AllReduce(state=state):
            return state
    return ()


def read(statement: Stmt) -> list[Element]:
    """The elements that the statement itself reads; for a wide access, the first."""
    roots = expressions(statement)
    if isinstance(statement, Store | Copy | LoadMatrix):
        roots = [*statement.target.indices, *roots[1:]]
    return [element for root in roots for element in loads(root)]


def written_buffers(body: Body) -> set[Buffer]:
    return {element.buffer for statement in walk(body) for element in written(statement)}


def allocations(body: Body, scope: Scope) -> list[Buffer]:
    """The distinct buffers of one scope that a body declares."""
    declared = (statement.buffer for statement in walk(body) if isinstance(statement, Allocate))
    return list(dict.fromkeys(buffer for buffer in declared if buffer.scope is scope))
