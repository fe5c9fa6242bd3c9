"""Normalizing reductions, so that each tensor has one set of reduction axes, looped outside all branches."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench import ir
from workbench.arith import simplify
from workbench.frontend import Computed
from workbench.frontend.range_checks.reads import reads_inside
from workbench.ir.names import claim_name, fresh_name
from workbench.schedule.indexing import ravel

_OWN_LOOPS = (ir.Iterate, ir.Ranked)  # one thread runs these, with any reductions in them


def reductions_in(root: ir.Expr) -> list[ir.Reduce]:
    """The outermost reductions."""
    if not root.nesting:
        return []
    nodes = ir.postorder(root, lambda node: node.nesting and not isinstance(node, (ir.Reduce, *_OWN_LOOPS)))
    return [node for node in nodes if isinstance(node, ir.Reduce)]


def holders_of_reductions(root: ir.Expr, with_own_loops: bool = False) -> set[ir.Expr]:
    """The reductions, and the nodes that have one inside. An `Iterate` counts as one, or else as none."""
    holders: set[ir.Expr] = set()
    for node in ir.postorder(root, lambda node: node.nesting):
        if isinstance(node, _OWN_LOOPS):
            holders.update([node] * with_own_loops)
        elif isinstance(node, ir.Reduce) or not holders.isdisjoint(node.operands):
            holders.add(node)
    return holders


def _narrowed(path: ir.Expr, condition: ir.Expr) -> ir.Expr:
    """The condition for reaching a branch: `path`, and the conjuncts of `condition` without a reduction.

    `&` evaluates both sides, so conditions that read memory or check an index go under a Select.
    """
    inner = ir.all_of(part for part in ir.conjuncts(condition) if not reductions_in(part))
    reads = inner.buffers or any(isinstance(node, ir.Checked) for node in ir.postorder(inner))
    return ir.Select(path, inner, ir.FALSE) if reads and path is not ir.TRUE else ir.all_of([path, inner])


def separate_reductions(
    tensor: Computed, names: set[str], inlining: tuple[ir.Var, ...] | None = None
) -> list[Computed]:
    """Split a tensor into several that each have one set of reduction axes. The tensor itself comes last.

    The first reduction gives the tensor its reduction axes, and later ones with equal axes share them. A
    reduction becomes a tensor of its own if its axes differ, if it is inside another reduction, or if it
    does not depend on all of the tensor's axes and so would be repeated.
    So does one in a scan or a scatter. One for each term of a ragged reduction stays where it is.
    For `inline`, repeats are wanted, and `inlining` gives the reduction axes that the consumer has already.
    """
    if not reductions_in(tensor.body):
        return [tensor]
    helpers: list[Computed] = []
    own_axes = inlining or ()
    holders = holders_of_reductions(tensor.body)
    done: dict[tuple[ir.Expr, ir.Expr, bool], ir.Expr] = {}
    hoisted: dict[ir.Expr, ir.Element] = {}
    first_names: list[str] = []
    ragged = {k for node in ir.nodes_of_kind(tensor.body, ir.RaggedReduce) for k in node.axes}  # type: ignore[attr-defined]

    def visit(root: ir.Expr, path: ir.Expr, scope: tuple[ir.Var, ...], nested: bool) -> ir.Expr:
        """Place the reductions in `root`, which is evaluated where `path` holds, over the axes in `scope`."""

        def rule(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Reduce):
                return place(node, path, scope, nested)
            if not isinstance(node, ir.Select) or node not in holders:
                return node
            gathers = any(isinstance(inner, ir.Checked) for inner in ir.postorder(node))
            test = visit(node.condition, path, scope, nested or gathers)  # a gather waits for its condition
            known = test if gathers else node.condition  # other reads are safe whatever a reduction gives
            paths = [_narrowed(path, side) for side in (known, ~known)]
            return ir.Select(test, *(visit(b, p, scope, nested) for b, p in zip(node.operands[1:], paths)))

        if (root, path, nested) not in done:
            done[root, path, nested] = ir.transform(
                root, rule, lambda node: node in holders and not isinstance(node, ir.Reduce | ir.Select)
            )
        return done[root, path, nested]

    def place(reduction: ir.Reduce, path: ir.Expr, scope: tuple[ir.Var, ...], nested: bool) -> ir.Expr:
        """The reduction over the tensor's own reduction axes, or else a read of a new tensor."""
        nonlocal own_axes
        if nested and not ragged.isdisjoint(reduction.variables):
            return reduction
        if nested and not ragged.isdisjoint(path.variables):  # the path would give it the ragged axis
            rows = tuple(axis for axis in scope if axis in reduction.variables)
            if ir.nodes_of_kind(reduction, ir.Checked) or not reads_inside(reduction, rows):
                return reduction
            path = ir.TRUE
        term = tuple(visit(part, path, scope + reduction.axes, True) for part in reduction.term)
        # The loops run outside the branch, so they must not read where it is not taken.
        if path is not ir.TRUE and any(
            part.buffers or isinstance(reduction, ir.RaggedReduce) for part in term
        ):
            identity = reduction.reducer.identity[-len(term) :]
            term = tuple(ir.Select(path, part, start) for part, start in zip(term, identity))
        reduction = ir.replace(reduction, term=term)
        repeats = any(axis not in reduction.variables and axis.stop is not ir.ONE for axis in tensor.axes)
        if not nested and (inlining is not None or not repeats):
            if not own_axes:
                own_axes = renamed_axes(reduction.axes, tensor.buffer.name, tensor.axes)
                first_names.extend(axis.name for axis in reduction.axes)
            same_names = inlining is not None or first_names == [axis.name for axis in reduction.axes]
            if same_names and [axis.stop for axis in own_axes] == [axis.stop for axis in reduction.axes]:
                term = tuple(ir.substitute(part, dict(zip(reduction.axes, own_axes))) for part in term)
                return ir.replace(reduction, term=term, axes=own_axes)
        if reduction not in hoisted:
            free = tuple(axis for axis in scope if axis in reduction.variables)
            name = claim_name(f"{tensor.buffer.name}_{reduction.reducer.name}", names)
            axes = renamed_axes(free, name, ())
            buffer = ir.Buffer(name, reduction.dtype, extents_of(axes))
            value = _only_if_read(reduction, [axis for axis in scope if axis not in free], free)
            helper = Computed(buffer, axes, ir.substitute(value, dict(zip(free, axes))))
            helpers.extend(separate_reductions(helper, names))
            hoisted[reduction] = buffer[free]
        return hoisted[reduction]

    body = visit(tensor.body, ir.TRUE, tensor.axes, not ir.is_pointwise(tensor.body))
    return [*helpers, ir.replace(tensor, body=body)]


def _only_if_read(reduction: ir.Reduce, left: list[ir.Var], free: tuple[ir.Var, ...]) -> ir.Expr:
    """A reduction that leaves some loops, guarded if its reads stay inside only because those loops run."""
    runs = ir.all_of(simplify(size > 0) for size in extents_of(tuple(left)))
    if runs is ir.TRUE or (runs is not ir.FALSE and reads_inside(reduction, free)):
        return reduction
    return ir.Select(runs, reduction, ir.const(0, reduction.dtype))


def term_over(reduction: ir.Reduce, axes: tuple[ir.Var, ...]) -> ir.Expr:
    """A reduction's term, at the indices of another reduction's loops."""
    return simplify(ir.substitute(reduction.value, dict(zip(reduction.axes, axes))))


def extents_of(axes: tuple[ir.Var, ...]) -> tuple[ir.Expr, ...]:
    return tuple(axis.stop for axis in axes if axis.stop is not None)


def non_unit(axes: Sequence[ir.Var]) -> tuple[ir.Var, ...]:
    """The axes that have more than one element, or may have. `keepdims` adds the others."""
    return tuple(axis for axis in axes if axis.stop is not ir.ONE)


def renamed_axes(axes: tuple[ir.Var, ...], tensor: str, beside: tuple[ir.Var, ...]) -> tuple[ir.Var, ...]:
    """The axes as `tensor`'s own, with names that differ from each other and from those beside them."""
    renamed = list(beside)
    for axis in axes:
        name = fresh_name(axis.name, [other.name for other in renamed])
        renamed.append(ir.replace(axis, name=name, owner=f"{tensor}[]"))
    return tuple(renamed[len(beside) :])


def tensor_of(buffer: ir.Buffer, axes: tuple[ir.Var, ...], body: ir.Expr) -> Computed:
    """A new tensor for a formula that is written over other tensors' axes. It gets its own copies of them."""
    own = renamed_axes(axes, buffer.name, ())
    return Computed(buffer, own, ir.substitute(body, dict(zip(axes, own))))


@dataclass(frozen=True, slots=True, eq=False)
class Fold:
    """A reduction without its axes. Each iteration combines `values`; `result` stands for the final value."""

    reducer: ir.Reducer
    values: tuple[ir.Expr, ...]
    result: ir.Var
    other_results: tuple[tuple[ir.Var, ir.Reducer], ...] = ()  # of reducers that differ only in their result

    def finished(self, state: tuple[ir.Expr, ...]) -> dict[ir.Var, ir.Expr]:
        return {
            var: reducer.finish(state) for var, reducer in ((self.result, self.reducer), *self.other_results)
        }


def fold_of(reduction: ir.Reduce, name: str) -> Fold:
    reducer = reduction.reducer
    position = ravel(reduction.axes, extents_of(reduction.axes))
    values = (position, *reduction.term) if reducer.locates else reduction.term
    return Fold(reducer, values, ir.Var(name, reducer.result.dtype, role=ir.Role.TEMPORARY))


def folds_of(body: ir.Expr) -> tuple[tuple[Fold, ...], ir.Expr]:
    """A body's reductions (after `separate_reductions`), and its value in terms of their results."""
    folds: dict[object, Fold] = {}
    results: dict[ir.Expr, ir.Expr] = {}
    for number, node in enumerate(reductions_in(body)):
        fold = fold_of(node, f"{node.reducer.name}{number}")
        key = node.reducer.identity, node.reducer.combined, fold.values
        if first := folds.get(key):
            folds[key] = ir.replace(first, other_results=(*first.other_results, (fold.result, fold.reducer)))
        folds.setdefault(key, fold)
        results[node] = fold.result.astype(node.dtype)
    if results:
        body = ir.transform(body, lambda node: results.get(node, node), lambda node: node not in results)
    return tuple(folds.values()), body
