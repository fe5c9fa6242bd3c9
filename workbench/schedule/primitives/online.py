"""The `online` primitive: a sum that needs a whole row's maximum or mean first is computed in one pass.

    sum(w * exp(x - max(x)))    keeps the largest x so far, and rescales the sum when that grows
    sum((x - mean(x)) ** 2)     keeps a count, a sum, and the squared deviations from the mean so far

Each becomes a reduction over a tuple, whose partial states merge in any order, so threads and blocks can
share it like any other. A new pattern is a row of `_RULES`.
"""

from dataclasses import replace
from functools import partial

from workbench import ir
from workbench.arith import simplify
from workbench.errors import ScheduleError
from workbench.ir import Const, Element, Expr, Reduce, Select
from workbench.schedule.primitives.online_softmax import sum_of_exponentials, with_row_totals
from workbench.schedule.primitives.online_variance import squared_deviations
from workbench.schedule.reductions import extents_of, reductions_in
from workbench.schedule.state import State

_RULES = {
    "sum(w * exp(x - max(x)))": sum_of_exponentials,
    "sum((x - mean(x)) ** 2)": squared_deviations,
}


def online(state: State, tensor: str, shifted: bool = True) -> State:
    nest = state.nest("take one pass for", tensor)
    if not (rewritten := one_pass_sums(state, nest.name, shifted)):
        reason = f"it has no sum of the form {' or '.join(_RULES)}"
        fix = "inline the tensors between the two reductions first, or leave this step out"
        raise ScheduleError("take one pass for", repr(tensor), reason, fix)
    rewritten |= _epilogue_reads(state, nest.tensor.body, list(rewritten.values()))
    body = ir.transform(
        nest.tensor.body,
        lambda node: rewritten.get(node, node),
        lambda node: not isinstance(node, Reduce | Element),
    )
    before = state.reads(nest)
    return _without_unread(state.with_nest(nest.with_body(body)), before)


def one_pass_sums(state: State, tensor: str, shifted: bool = True) -> dict[Expr, Expr]:
    """Map each of a tensor's sums that a rule fits to its one-pass form."""
    sums = [node for node in reductions_in(state.nests[tensor].tensor.body) if node.reducer.name == "sum"]
    found = {node: _in_one_pass(state, node, shifted) for node in sums if node.dtype.is_float}
    return {node: value for node, value in found.items() if value is not None}


def _in_one_pass(state: State, total: Reduce, shifted: bool) -> Expr | None:
    """The sum as the first rule that fits rewrites it. A condition on the whole row stays around it."""
    term, define = simplify(state.expanded([total.value])[0]), partial(_defined, state, total.axes)
    test: Expr = ir.TRUE
    match term:
        case Select(condition, then, Const(0)) if condition.variables.isdisjoint(total.axes):
            term, test = then, condition

    def masked(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        return replace(node, term=tuple(map(partial(Select, test), node.term, node.reducer.identity)))

    for rule in _RULES.values() if not reductions_in(define(test)) else ():
        found = rule(replace(total, term=(term,)), define, shifted)
        if found is not None and test is not ir.TRUE:
            found = ir.transform(found, masked, lambda node: not isinstance(node, Reduce))
            return Select(test, found, ir.const(0, total.dtype))
        if found is not None:
            return found
    return None


def _defined(state: State, axes: tuple[ir.Var, ...], value: Expr) -> Expr:
    """The value, with a definition in place of each read of a reduction over a row of these axes' extents."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Element) and node.variables.isdisjoint(axes):
            nest = state.nests.get(node.buffer.name)
            if nest and extents_of(nest.reduction_axes) == extents_of(axes):
                [body] = state.expanded([nest.tensor.body])
                return simplify(ir.substitute(ir.unrounded(body), dict(zip(nest.tensor.axes, node.indices))))
        return node

    return ir.transform(value, rule)


def _epilogue_reads(state: State, body: Expr, sums: list[Expr]) -> dict[Expr, Expr]:
    """One-pass forms for the reads in `(exp(S - M) @ V) / L`, where the division follows the product."""
    products = [
        total
        for value in sums
        for total in reductions_in(value)
        if isinstance(total.reducer, ir.ExpSumReducer)
        and not total.term[1].variables <= total.term[0].variables
    ]
    # Under a condition, a read may be of a row that does not exist.
    reads = ir.postorder(body, lambda node: not isinstance(node, Reduce | Element | Select))
    found: dict[Expr, Expr] = {}
    for read in (read for read in reads if isinstance(read, Element) and products):
        value = simplify(state.expanded([read])[0])
        new = with_row_totals(value, products[0], partial(_defined, state, products[0].axes))
        found |= {read: new} if new is not value and not reductions_in(value) else {}
    return found


def _without_unread(state: State, names: set[str]) -> State:
    """Drop those of the named tensors that nothing needs any more, such as the mean of a variance."""
    while True:
        nests = (*state.nests.values(), *state.inlined_outputs)
        needed = {name for nest in nests for name in state.reads(nest)}
        needed |= {output.name for output in state.graph.outputs}
        if not (gone := {name: state.nests[name] for name in state.nests if name in names - needed}):
            return state
        levels = [*state.attached.values(), *(staging.level for staging in state.stagings)]
        if any(level.tensor in gone for level in levels):
            reason = (
                f"{', '.join(map(repr, gone))} would no longer be computed, but has something placed in it"
            )
            raise ScheduleError("take", "the online step", reason, "leave out that compute_at or stage")
        state = replace(
            state,
            nests={name: nest for name, nest in state.nests.items() if name not in gone},
            inlined={**state.inlined, **gone},
            attached={name: level for name, level in state.attached.items() if name not in gone},
        )
