"""Lowering inlined reductions that cannot share their consumer's loops.

A short one is written out as a formula, so that its loads can be wide. Others get serial loops of their own.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from math import prod

from workbench import ir
from workbench.schedule.reductions import extents_of, fold_of, holders_of_reductions

MOST_WRITTEN_TERMS = 32
_MOST_WRITTEN_NODES = 2000


def with_reduction_loops(body: ir.Body, new_name: Callable[[str], str]) -> ir.Body:
    """The body with a loop before each statement for every reduction in it."""
    rebuilt: list[ir.Stmt] = []
    results: dict[ir.Expr, ir.Expr] = {}

    def new_local(name: str, like: ir.Expr) -> ir.Element:
        cell = ir.Buffer(new_name(name), like.dtype, (), ir.Scope.LOCAL)[()]
        rebuilt.append(ir.Allocate(cell.buffer))
        return cell

    def computed(node: ir.Reduce | ir.Select) -> ir.Expr:
        """Add the statements that compute a reduction, or a choice that holds one, and give its value."""
        if isinstance(node, ir.Select):  # only the branch that is taken may read memory
            cell = new_local("chosen", node)
            choice = ir.If(node.condition, (ir.Store(cell, node.then),), (ir.Store(cell, node.otherwise),))
            rebuilt.extend(with_reduction_loops((choice,), new_name))
            return cell
        fold = fold_of(node, node.reducer.name)
        state = tuple(new_local(f"inner_{node.reducer.name}", value) for value in fold.values)
        own = {axis: replace(axis, owner=state[0].buffer.name) for axis in node.axes}
        terms = tuple(ir.substitute(value, own) for value in fold.values)
        update = with_reduction_loops(ir.assign(state, fold.reducer.combine(state, terms)), new_name)
        rebuilt.extend((*map(ir.Store, state, fold.reducer.identity), *ir.loops([*own.values()], update)))
        return fold.reducer.finish(state).astype(node.dtype)

    def without_reductions(root: ir.Expr) -> ir.Expr:
        root = ir.transform(root, _written_out, lambda node: node.nesting)
        holders = holders_of_reductions(root)

        def needs_statements(node: ir.Expr) -> bool:
            in_branch = isinstance(node, ir.Select) and not holders.isdisjoint(node.operands[1:])
            return in_branch or isinstance(node, ir.Reduce)

        def rule(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Reduce | ir.Select) and needs_statements(node) and node not in results:
                results[node] = computed(node)
            return results.get(node, node)

        return ir.transform(root, rule, lambda node: node in holders and not needs_statements(node))

    for statement in body:
        plain = ir.map_parts(
            statement, without_reductions, lambda inner: with_reduction_loops(inner, new_name)
        )
        rebuilt.append(plain)
    return tuple(rebuilt)


def _written_out(node: ir.Expr) -> ir.Expr:
    """A short reduction as a formula that combines its terms in order. Anything else as it is."""
    if not isinstance(node, ir.Reduce) or len(node.reducer.identity) > 1:
        return node
    lengths = [size.value if isinstance(size, ir.Const) else -1 for size in extents_of(node.axes)]
    if min(lengths) < 1 or prod(lengths) > MOST_WRITTEN_TERMS or holders_of_reductions(node.value):
        return node
    if prod(lengths) * len(ir.postorder(node.value)) > _MOST_WRITTEN_NODES:
        return node
    state = node.reducer.identity
    for point in product(*map(range, lengths)):
        state = node.reducer.combine(state, (ir.substitute(node.value, dict(zip(node.axes, point))),))
    return node.reducer.finish(state).astype(node.dtype)
