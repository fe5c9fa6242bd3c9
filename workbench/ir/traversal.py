"""Walking and rewriting the IR. Nothing here recurses on an expression's depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from workbench.errors import ProgramError
from workbench.ir.caching import cached
from workbench.ir.expressions import Buffer, Element, Expr, Operand, Scope, Var, const
from workbench.ir.function import Function
from workbench.ir.statements import (
    Allocate,
    AllReduce,
    Body,
    Copy,
    LoadMatrix,
    MatrixMultiply,
    Stmt,
    Store,
    as_body,
)

Tree = TypeVar("Tree", Function, Body, Expr)


def postorder(root: Expr, enter: Callable[[Expr], Any] | None = None) -> list[Expr]:
    """Each distinct node once, operands first. One that `enter` rejects is listed without its operands."""
    done: dict[Expr, None] = {}
    path = [(root, iter(root.operands if enter is None or enter(root) else ()))]
    while path:
        for node in path[-1][1]:
            if node not in done:
                if node.operands and (enter is None or enter(node)):
                    path.append((node, iter(node.operands)))
                    break
                done[node] = None
        else:
            done[path.pop()[0]] = None
    return list(done)


def transform(root: Expr, rule: Callable[[Expr], Expr], enter: Callable[[Expr], Any] | None = None) -> Expr:
    """Rebuild an expression, operands first, passing each distinct node through `rule`."""
    if not root.operands or (enter is not None and not enter(root)):
        return rule(root)
    new: dict[Expr, Expr] = {}
    path = [(root, iter(root.operands))]
    while path:
        for node in path[-1][1]:
            if node not in new:
                if node.operands and (enter is None or enter(node)):
                    path.append((node, iter(node.operands)))
                    break
                new[node] = rule(node)
        else:
            node = path.pop()[0]
            operands = tuple(map(new.__getitem__, node.operands))
            new[node] = rule(node if operands == node.operands else node.with_operands(operands))
    return new[root]


def bodies(statement: Stmt) -> list[Body]:
    names = statement.body_fields
    return [getattr(statement, name) for name in names] if names else []


def walk(body: Body) -> Iterator[Stmt]:
    """Every statement, each before those inside it."""
    pending = list(reversed(body))
    while pending:
        statement = pending.pop()
        yield statement
        for name in statement.body_fields[::-1]:
            pending += getattr(statement, name)[::-1]


def expressions(statement: Stmt) -> list[Expr]:
    """The expressions that stand in the statement itself, store targets included."""
    found: list[Expr] = []
    for name in statement.expression_fields:
        value = getattr(statement, name)
        if value is not None:
            found += value if type(value) is tuple else (value,)
    return found


def map_parts(
    statement: Stmt,
    on_expr: Callable[[Expr], Expr] | None = None,
    on_body: Callable[[Body], Body] | None = None,
) -> Stmt:
    """The statement with its own expressions and bodies replaced, one level deep; itself if none changes."""
    changes: dict[str, Any] = {}
    if on_expr:
        for name in statement.expression_fields:
            if (old := getattr(statement, name)) is not None:
                new = tuple(map(on_expr, old)) if type(old) is tuple else on_expr(old)
                if new != old:
                    changes[name] = new
    if on_body:
        for name in statement.body_fields:
            if (inner := on_body(old := getattr(statement, name))) != old:
                changes[name] = inner
    if not changes:
        return statement
    return type(statement)(
        *[changes.get(name, getattr(statement, name)) for name in statement.__match_args__]
    )


def map_statements(body: Body, rule: Callable[[Stmt], Stmt | Body]) -> Body:
    """Rebuild a body, inner statements first. `rule` gives a statement, or a tuple of any number."""

    def visit(inner: Body) -> Body:
        rebuilt: list[Stmt] = []
        for statement in inner:
            result = rule(map_parts(statement, None, visit) if statement.body_fields else statement)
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
        definitions = tuple(replace(each, body=rewrite(each.body, rule)) for each in tree.definitions)  # type: ignore[type-var]
        return replace(tree, body=rewrite(tree.body, rule), definitions=definitions)

    def checked(node: Expr | Stmt) -> Any:
        result = rule(node)
        if not isinstance(result, Expr if isinstance(node, Expr) else Stmt | tuple | list):
            fix = "return the node itself where the rule does not apply, and ir.const(...) for a number"
            raise ProgramError("rewrite", f"`{str(node).splitlines()[0]}`", f"the rule gave {result!r}", fix)
        return result if isinstance(result, Expr) else as_body(result)

    if isinstance(tree, Expr):
        return transform(tree, checked)
    return map_statements(
        as_body(tree), lambda each: checked(map_parts(each, lambda e: transform(e, checked)))
    )


def substitute(tree: Tree, values: Mapping[Var, Operand]) -> Tree:
    """Replace variables, all at once, so that swapping two of them works."""
    changed: dict[Expr, Expr] = {
        var: value if isinstance(value, Expr) else const(value, var.dtype)
        for var, value in values.items()
        if var is not value
    }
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
    return list(_loads(root)) if root.buffers else []


@cached
def _loads(root: Expr) -> tuple[Element, ...]:
    return tuple([node for node in postorder(root, lambda node: node.buffers) if isinstance(node, Element)])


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
