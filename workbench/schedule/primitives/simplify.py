"""Rewriting a tensor's sums so that each term is the product of as few operands as can be.

    sum(where(j >= i, A[i, k] * B[k, j], 0))   ->   where(j >= i, sum(A[i, k] * B[k, j]), 0)
    sum(A[i, k] * B[k, j] * S[j])              ->   sum(A[i, k] * B[k, j]) * S[j]
    sum(A[i, k] * B[k, j] * D[k])              ->   sum((A[i, k] * D[k]) * B[k, j])

A product that lacks one of the term's result axes is an operand, such as `A[i, k] * 1e-20`. It is left whole,
as its scale may be what keeps the terms from overflowing.
"""

from dataclasses import replace
from functools import reduce

from workbench import ir
from workbench.arith import prove
from workbench.frontend.range_checks.reads import reads_inside
from workbench.schedule.state import State

_MOST_FACTORS = 16


def simplify_sums(state: State, tensor: str | None) -> State:
    nest = state.nest("simplify", tensor)
    if (body := state.formula(nest)) is None:
        return state
    simpler = with_simple_sums(body, nest.axes)
    return state if simpler is body else state.with_nest(nest.with_body(simpler))


def with_simple_sums(body: ir.Expr, axes: tuple[ir.Var, ...]) -> ir.Expr:
    """The formula of a tensor with these axes, rewritten."""

    def rule(node: ir.Expr) -> ir.Expr:
        match node:
            case ir.Reduce(reducer) if reducer.name == "sum":
                return _without_invariant_conditions(node, axes)
            case ir.Select(test, ir.Select(inner, then, _), otherwise) if inner is test:
                return ir.Select(test, then, otherwise)
        return node

    return ir.transform(body, rule, lambda node: node.nesting and not isinstance(node, ir.Reduce))


def _without_invariant_conditions(total: ir.Reduce, axes: tuple[ir.Var, ...]) -> ir.Expr:
    """Move a mask of whole sums outside, unless it is what keeps the terms' reads inside their tensors."""
    match total.value:
        case ir.Select(test, term, ir.Const(0) as zero) if test.variables.isdisjoint(total.axes):
            is_gathered = any(isinstance(node, ir.Checked) for node in ir.postorder(total.value))
            if not is_gathered and reads_inside(term, axes):
                return ir.Select(
                    test, _without_invariant_conditions(replace(total, term=(term,)), axes), zero
                )
    return _factored(total)


def _factored(total: ir.Reduce) -> ir.Expr:
    """Move factors that no term changes outside, and join each other factor to one with all its axes."""

    def result_axes(node: ir.Expr) -> frozenset[ir.Var]:
        return frozenset(var for var in node.variables.difference(total.axes) if var.role is ir.Role.LOOP)

    def is_invariant(node: ir.Expr) -> bool:
        return node.variables.isdisjoint(total.axes)

    everything, pending = result_axes(total.value), [total.value]
    factors: list[ir.Expr] = []
    outside: list[tuple[str, ir.Expr]] = []
    while pending:
        node = pending.pop()
        is_open = (
            result_axes(node) == everything and len(factors) + len(outside) + len(pending) < _MOST_FACTORS
        )
        match node:
            case _ if is_invariant(node):
                outside.append(("mul", node))
            case ir.Apply("mul", (a, b)) if is_open:
                pending += b, a
            case ir.Apply("div", (a, b)) if is_open and is_invariant(b):
                outside.append(("div", b))
                pending.append(a)
            case _:
                factors.append(node)
    operands: list[ir.Expr] = []
    for factor in sorted(factors, key=lambda node: -len(result_axes(node))):
        hosts = [
            place for place, operand in enumerate(operands) if result_axes(factor) <= result_axes(operand)
        ]
        if hosts:
            operands[hosts[0]] = operands[hosts[0]] * factor
        else:
            operands.append(factor)
    if not operands or (not outside and len(operands) in (1, len(factors))):
        return total
    result: ir.Expr = replace(total, term=(reduce(ir.Expr.__mul__, operands),))
    result = reduce(lambda value, step: ir.apply(step[0], value, step[1]), outside, result)
    # An empty sum is 0 whatever its factors are.
    tests = [axis.stop > 0 for axis in total.axes if axis.stop is not None and not prove(axis.stop > 0)]
    return ir.Select(ir.all_of(tests), result, ir.const(0, result.dtype)) if tests and outside else result
