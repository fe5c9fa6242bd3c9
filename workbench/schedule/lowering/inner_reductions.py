"""Lowering the loops inside one element: `wb.iterate`, and reductions that cannot share their reader's.

A short reduction is written out as a formula, so that its loads can be wide. Others get serial loops.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from math import inf, prod

from workbench import ir
from workbench.arith import bounds
from workbench.schedule.primitives.tournament import by_repeated_maxima
from workbench.schedule.reductions import extents_of, fold_of, holders_of_reductions

MOST_WRITTEN_TERMS = 32
_MOST_WRITTEN_NODES = 2000


def with_reduction_loops(body: ir.Body, new_name: Callable[[str], str]) -> ir.Body:
    """The body with a loop before each statement for every reduction in it."""
    if not any(root.nesting for root in ir.all_expressions(body)):
        return body
    rebuilt: list[ir.Stmt] = []
    results: dict[ir.Expr, ir.Expr] = {}

    def new_local(name: str, like: ir.Expr) -> ir.Element:
        cell = ir.Buffer(new_name(name), like.dtype, (), ir.Scope.LOCAL)[()]
        rebuilt.append(ir.Allocate(cell.buffer))
        return cell

    states: dict[ir.Expr, tuple[ir.Element, ...]] = {}

    def iterated(node: ir.Iterate) -> tuple[ir.Element, ...]:
        """Add a loop's statements, and give the cells of its last state."""
        state = tuple(new_local(var.name, var) for var in node.state)
        step, (until,) = (
            [ir.substitute(x, dict(zip(node.state, state))) for x in xs] for xs in (node.step, [node.until])
        )
        start: ir.Body = tuple(map(ir.Store, state, node.start))
        inside = ir.assign(state, step, state[0].buffer.name)
        most = bounds(node.limit)[1]
        count = ir.variable("count", 0, None if most == inf else max(most, 0), state[0].buffer.name)
        if holders_of_reductions(until, with_own_loops=True):  # its loops cannot stand in the loop's header
            done = new_local("done", until)
            # The state at the limit is not tested, as it may index past the end of an array.
            start += (ir.when(node.limit > 0, ir.Store(done, until)),)
            inside += (ir.when(count + 1 < node.limit, ir.Store(done, until)),)
            until = done
        loop = ir.For(count, ir.ZERO, node.limit, inside, until=None if until is ir.FALSE else until)
        rebuilt.extend(with_reduction_loops((*start, loop), new_name))
        return state

    def computed(node: ir.Expr) -> ir.Expr:
        """Add the statements that compute a loop, or a choice that holds one, and give its value."""
        if isinstance(node, ir.Ranked):
            return without_reductions(by_repeated_maxima(node))
        if isinstance(node, ir.Iterate):
            if node.loop not in states:
                states[node.loop] = iterated(node)
            return states[node.loop][node.part]
        if isinstance(node, ir.Select):  # only the branch that is taken may read memory
            cell = new_local("chosen", node)
            choice = ir.If(node.condition, (ir.Store(cell, node.then),), (ir.Store(cell, node.otherwise),))
            rebuilt.extend(with_reduction_loops((choice,), new_name))
            return cell
        assert isinstance(node, ir.Reduce)
        fold = fold_of(node, node.reducer.name)
        state = tuple(new_local(f"inner_{node.reducer.name}", value) for value in fold.values)
        own = {axis: replace(axis, owner=state[0].buffer.name) for axis in node.axes}
        terms = tuple(ir.substitute(value, own) for value in fold.values)
        update = with_reduction_loops(ir.assign(state, fold.reducer.combine(state, terms)), new_name)
        lengths = node.lengths if isinstance(node, ir.RaggedReduce) else {}
        for axis in reversed(node.axes):
            loop = ir.loop(own[axis], update)
            update = (replace(loop, stop=without_reductions(lengths[axis])) if axis in lengths else loop,)
        rebuilt.extend((*map(ir.Store, state, fold.reducer.identity), *update))
        return fold.reducer.finish(state).astype(node.dtype)

    def without_reductions(root: ir.Expr) -> ir.Expr:
        root = ir.transform(root, _written_out, lambda node: node.nesting)
        holders = holders_of_reductions(root, with_own_loops=True)

        def needs_statements(node: ir.Expr) -> bool:
            in_branch = isinstance(node, ir.Select) and not holders.isdisjoint(node.operands[1:])
            return in_branch or isinstance(node, ir.Reduce | ir.Iterate | ir.Ranked)

        def rule(node: ir.Expr) -> ir.Expr:
            if needs_statements(node) and node not in results:
                results[node] = computed(node)
            return results.get(node, node)

        return ir.transform(root, rule, lambda node: node in holders and not needs_statements(node))

    for statement in body:
        plain = ir.map_parts(
            statement, without_reductions, lambda inner: with_reduction_loops(inner, new_name)
        )
        rebuilt.append(plain)
        for known in (results, states):  # a loop that reads what was just written must run again
            for node in [node for node in known if any(c.buffer in node.buffers for c in ir.written(plain))]:
                del known[node]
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
