"""Bringing a tensor to the form that loops can compute: one set of reduction axes, outside all branches."""

from __future__ import annotations

from dataclasses import dataclass, replace

from workbench.frontend import Computed
from workbench.ir import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Checked,
    Element,
    Expr,
    Reduce,
    Reducer,
    Role,
    Select,
    Var,
    all_of,
    conjuncts,
    postorder,
    substitute,
    transform,
)
from workbench.ir.names import claim_name, fresh_name


def reductions_in(root: Expr) -> list[Reduce]:
    """The outermost reductions."""
    nodes = postorder(root, lambda node: node.nesting and not isinstance(node, Reduce))
    return [node for node in nodes if isinstance(node, Reduce)]


def holders_of_reductions(root: Expr) -> set[Expr]:
    """The reductions, and the nodes that have one inside."""
    holders: set[Expr] = set()
    for node in postorder(root, lambda node: node.nesting):
        if isinstance(node, Reduce) or not holders.isdisjoint(node.operands):
            holders.add(node)
    return holders


def _further(path: Expr, conditions: list[Expr]) -> Expr:
    """The path into a branch. `&` evaluates both sides, and a condition may read only on its own path."""
    inner = all_of(conditions)
    reads = inner.buffers or any(isinstance(node, Checked) for node in postorder(inner))
    return Select(path, inner, FALSE) if reads and path is not TRUE else all_of([path, inner])


def separate(tensor: Computed, names: set[str], inlining: tuple[Var, ...] | None = None) -> list[Computed]:
    """Make a tensor of each reduction that cannot run in this tensor's loops, or would repeat there.

    The tensor itself comes last. While `inlining`, repeats are wanted, and the given axes are to be kept.
    """
    if not reductions_in(tensor.body):
        return [tensor]
    helpers: list[Computed] = []
    own_axes = inlining or ()
    holders = holders_of_reductions(tensor.body)
    done: dict[tuple[Expr, Expr, bool], Expr] = {}
    hoisted: dict[Expr, Element] = {}
    first_names: list[str] = []

    def visit(root: Expr, path: Expr, scope: tuple[Var, ...], nested: bool) -> Expr:
        def rule(node: Expr) -> Expr:
            if isinstance(node, Reduce):
                return place(node, path, scope, nested)
            if not isinstance(node, Select) or node not in holders:
                return node
            gathers = any(isinstance(inner, Checked) for inner in postorder(node))
            test = visit(node.condition, path, scope, nested or gathers)  # a gather waits for its condition
            known = [[part for part in conjuncts(side) if not reductions_in(part)] for side in (test, ~test)]
            branches = zip((node.then, node.otherwise), known)
            return Select(test, *(visit(b, _further(path, parts), scope, nested) for b, parts in branches))

        if (root, path, nested) not in done:
            done[root, path, nested] = transform(
                root, rule, lambda node: node in holders and not isinstance(node, Reduce | Select)
            )
        return done[root, path, nested]

    def place(reduction: Reduce, path: Expr, scope: tuple[Var, ...], nested: bool) -> Expr:
        nonlocal own_axes
        term = tuple(visit(part, path, scope + reduction.axes, True) for part in reduction.term)
        # The loops run outside the branch, so they must not read where it is not taken.
        if path is not TRUE and any(part.buffers for part in term):
            identity = reduction.reducer.identity[-len(term) :]
            term = tuple(Select(path, part, start) for part, start in zip(term, identity))
        reduction = replace(reduction, term=term)
        repeats = any(axis not in reduction.variables and axis.stop is not ONE for axis in tensor.axes)
        if not nested and (inlining is not None or not repeats):
            if not own_axes:
                own_axes = _renamed(reduction.axes, tensor.buffer.name, tensor.axes)
                first_names.extend(axis.name for axis in reduction.axes)
            same_names = inlining is not None or first_names == [axis.name for axis in reduction.axes]
            if same_names and [axis.stop for axis in own_axes] == [axis.stop for axis in reduction.axes]:
                term = tuple(substitute(part, dict(zip(reduction.axes, own_axes))) for part in term)
                return replace(reduction, term=term, axes=own_axes)
        if reduction not in hoisted:
            free = tuple(axis for axis in scope if axis in reduction.variables)
            name = claim_name(f"{tensor.buffer.name}_{reduction.reducer.name}", names)
            axes = _renamed(free, name, ())
            buffer = Buffer(name, reduction.dtype, extents_of(axes))
            helpers.extend(
                separate(Computed(buffer, axes, substitute(reduction, dict(zip(free, axes)))), names)
            )
            hoisted[reduction] = buffer[free]
        return hoisted[reduction]

    body = visit(tensor.body, TRUE, tensor.axes, False)
    return [*helpers, replace(tensor, body=body)]


def extents_of(axes: tuple[Var, ...]) -> tuple[Expr, ...]:
    return tuple(axis.stop for axis in axes if axis.stop is not None)


def _renamed(axes: tuple[Var, ...], tensor: str, beside: tuple[Var, ...]) -> tuple[Var, ...]:
    """The axes as `tensor`'s own, with names that differ from each other and from those beside them."""
    renamed = list(beside)
    for axis in axes:
        renamed.append(
            replace(axis, name=fresh_name(axis.name, [a.name for a in renamed]), owner=f"{tensor}[]")
        )
    return tuple(renamed[len(beside) :])


@dataclass(frozen=True, slots=True, eq=False)
class Fold:
    """A reduction as loops see it: `values` is each term's whole state, and `result` names the outcome."""

    reducer: Reducer
    values: tuple[Expr, ...]
    result: Var


def fold_of(reduction: Reduce, name: str) -> Fold:
    reducer = reduction.reducer
    position: Expr = ZERO
    for axis, extent in zip(reduction.axes, extents_of(reduction.axes)):
        position = position * extent + axis
    values = (position, *reduction.term) if reducer.locates else reduction.term
    return Fold(reducer, values, Var(name, reducer.result.dtype, role=Role.TEMPORARY))


def folds_of(body: Expr) -> tuple[tuple[Fold, ...], Expr]:
    """A separated tensor's reductions, and its value in terms of their results."""
    folds: dict[Expr, Fold] = {
        each: fold_of(each, f"{each.reducer.name}{place}") for place, each in enumerate(reductions_in(body))
    }
    if folds:
        body = transform(
            body, lambda n: folds[n].result.astype(n.dtype) if n in folds else n, lambda n: n not in folds
        )
    return tuple(folds.values()), body
