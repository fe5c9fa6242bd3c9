"""An inlined reduction that cannot share its consumer's loops runs serially where it is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from workbench.ir import (
    Allocate,
    Body,
    Buffer,
    Element,
    Expr,
    If,
    Reduce,
    Scope,
    Select,
    Stmt,
    Store,
    assign,
    loop,
    map_parts,
    substitute,
    transform,
)
from workbench.schedule.reductions import fold_of, holders_of_reductions


def with_reduction_loops(body: Body, new_name: Callable[[str], str]) -> Body:
    """The body with a loop before each statement for every reduction in it."""
    rebuilt: list[Stmt] = []
    results: dict[Expr, Expr] = {}

    def variable(name: str, like: Expr) -> Element:
        cell = Buffer(new_name(name), like.dtype, (), Scope.LOCAL)[()]
        rebuilt.append(Allocate(cell.buffer))
        return cell

    def computed(node: Reduce | Select) -> Expr:
        if isinstance(node, Select):  # only the branch that is taken may read memory
            cell = variable("chosen", node)
            choice = If(node.condition, (Store(cell, node.then),), (Store(cell, node.otherwise),))
            rebuilt.extend(with_reduction_loops((choice,), new_name))
            return cell
        fold = fold_of(node, node.reducer.name)
        state = tuple(variable(f"inner_{node.reducer.name}", value) for value in fold.values)
        own = {axis: replace(axis, owner=state[0].buffer.name) for axis in node.axes}
        terms = tuple(substitute(value, own) for value in fold.values)
        update = with_reduction_loops(assign(state, fold.reducer.combine(state, terms)), new_name)
        for axis in reversed(own.values()):
            update = (loop(axis, *update),)
        rebuilt.extend((*map(Store, state, fold.reducer.identity), *update))
        return fold.reducer.finish(state).astype(node.dtype)

    def without_reductions(root: Expr) -> Expr:
        holders = holders_of_reductions(root)

        def needs_statements(node: Expr) -> bool:
            in_branch = isinstance(node, Select) and not holders.isdisjoint(node.operands[1:])
            return in_branch or isinstance(node, Reduce)

        def rule(node: Expr) -> Expr:
            if isinstance(node, Reduce | Select) and needs_statements(node) and node not in results:
                results[node] = computed(node)
            return results.get(node, node)

        return transform(root, rule, lambda node: node in holders and not needs_statements(node))

    for statement in body:
        plain = map_parts(statement, without_reductions, lambda inner: with_reduction_loops(inner, new_name))
        rebuilt.append(plain)
    return tuple(rebuilt)
