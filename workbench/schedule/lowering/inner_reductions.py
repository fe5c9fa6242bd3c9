"""Lowering inlined reductions that cannot share their consumer's loops: each gets serial loops of its own."""

from collections.abc import Callable
from dataclasses import replace

from workbench import ir
from workbench.schedule.reductions import fold_of, holders_of_reductions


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
