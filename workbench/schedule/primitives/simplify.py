"""Rewriting a tensor's reductions so that each term is the product of as few operands as can be.

    sum(where(j >= i, A[i, k] * B[k, j], 0))   ->   where(j >= i, sum(A[i, k] * B[k, j]), 0)
    sum(A[i, k] * B[k, j] * S[j])              ->   sum(A[i, k] * B[k, j]) * S[j]
    sum(A[i, k] * B[k, j] * mask[k])           ->   sum((A[i, k] * mask[k]) * B[k, j])

No product is formed that could overflow where the written ones do not. So an operand such as
`A[i, k] * 1e-20` keeps its scale, and a factor joins an operand only if their types leave room for that.
Integers are summed in int32 where that gives the same result.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from workbench import ir
from workbench.arith import bounds, prove
from workbench.frontend.range_checks.reads import reads_inside
from workbench.schedule.state import State

_MOST_FACTORS = 16
_BUILT_IN = ("sum", "prod", "max", "min")  # of these, terms that are all the identity give the identity

Scales = list[tuple[str, ir.Expr]]  # factors that no term changes, each with "mul" or "div"


def simplify_sums(state: State, tensor: str | None) -> State:
    nest = state.nest("simplify", tensor)
    if (body := state.formula(nest)) is None:
        return state

    def definition(buffer: ir.Buffer) -> ir.Expr | None:
        is_stored = buffer.name in state.nests and not state.is_part_of_scatter(buffer.name)
        return state.expanded([state.nests[buffer.name].tensor.body])[0] if is_stored else None

    simpler = with_simple_sums(with_narrow_factors(body, definition), nest.axes)
    return state if simpler is body else state.with_nest(nest.with_body(simpler))


def with_narrow_factors(body: ir.Expr, definition: Callable[[ir.Buffer], ir.Expr | None]) -> ir.Expr:
    """Round a product's reads again, if their tensors hold only TF32 or 8-bit values.

    That changes no value, and shows that tensor cores can take them.
    """

    def marked(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.Apply) and ir.is_tf32(node) and ir.is_tf32(node.args[0]):
            return node.args[0]
        value = definition(node.buffer) if isinstance(node, ir.Element) else None
        if value is None or not (ir.is_tf32(value) or node.dtype is ir.INT32):
            return node
        narrow = ir.narrowest_type(value)
        return ir.apply("tf32", node) if ir.is_tf32(value) else node.astype(narrow).astype(node.dtype)

    def in_products(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Reduce) or node.reducer.name != "sum":
            return node
        product = node.value.value if isinstance(node.value, ir.Cast) else node.value
        if not isinstance(product, ir.Apply) or product.op != "mul":
            return node
        return replace(
            node, term=(ir.transform(node.value, marked, lambda x: not isinstance(x, ir.Element)),)
        )

    return ir.transform(body, in_products, lambda node: node.nesting and not isinstance(node, ir.Reduce))


def with_simple_sums(body: ir.Expr, axes: tuple[ir.Var, ...]) -> ir.Expr:
    """The formula of a tensor with these axes, rewritten."""

    def rule(node: ir.Expr) -> ir.Expr:
        match node:
            case ir.Reduce(reducer) if reducer.name in _BUILT_IN:
                if (short := _sum_of_byte_products(node, None)) is not None:
                    return short.astype(node.dtype)
                return _without_invariant_conditions(node, axes)
            case ir.Cast(ir.Reduce() as total) if (
                short := _sum_of_byte_products(total, node.dtype)
            ) is not None:
                return short.astype(node.dtype)
            case ir.Cast(ir.Reduce(reducer, (ir.Cast(term),)) as total) if reducer.name == "sum":
                if node.dtype is term.dtype is ir.INT32 and total.dtype is ir.INT64:  # both wrap alike
                    return _summed_in_int32(total, term)
            case ir.Cast(ir.Cast(ir.Reduce() as total, wide)) if total.dtype is ir.INT32:
                if wide is ir.INT64 or (wide is ir.UINT64 and node.dtype.is_integer):
                    return total.astype(node.dtype)
            case ir.Select(test, ir.Select(inner, then, _), otherwise) if inner is test:
                return ir.Select(test, then, otherwise)
        return node

    return ir.transform(body, rule, lambda node: node.nesting and not isinstance(node, ir.Reduce))


def _summed_in_int32(total: ir.Reduce, term: ir.Expr) -> ir.Reduce:
    return replace(total, reducer=ir.builtin_reducer("sum", ir.INT32, ir.ZERO), term=(term,), dtype=ir.INT32)


def _sum_of_byte_products(total: ir.Reduce, kept: ir.DType | None) -> ir.Reduce | None:
    """A 64-bit sum of products of 8-bit integers as a sum in int32, which tensor cores can make.

    That is right if the sum cannot leave int32, or if only the bits of a `kept` type that narrow are used.
    """
    if total.reducer.name != "sum" or total.dtype not in (ir.INT64, ir.UINT64) or len(total.term) != 1:
        return None
    product = total.value.value if isinstance(total.value, ir.Cast) else total.value
    if not isinstance(product, ir.Apply) or product.op != "mul" or not product.dtype.is_integer:
        return None
    a, b = map(_as_byte, product.args)
    if a is None or b is None:
        return None
    corners = [x * y for x in (a.dtype.lowest, a.dtype.highest) for y in (b.dtype.lowest, b.dtype.highest)]
    largest = max(map(abs, corners))
    is_exact = product.dtype.lowest <= min(corners) and max(corners) <= product.dtype.highest
    if kept is None:
        count = math.prod(bounds(axis)[1] - bounds(axis)[0] + 1 for axis in total.axes)
        is_right = is_exact and count * largest <= ir.INT32.highest
    else:
        is_right = kept.is_integer and kept.itemsize <= (4 if is_exact else min(product.dtype.itemsize, 4))
    return _summed_in_int32(total, a.astype(ir.INT32) * b.astype(ir.INT32)) if is_right else None


def _as_byte(factor: ir.Expr) -> ir.Expr | None:
    """The int8 or uint8 value that a factor is, or widens, if there is one."""
    if isinstance(factor, ir.Cast) and factor.dtype.itemsize > 1 == factor.value.dtype.itemsize:
        factor = factor.value
    narrowest = ir.narrowest_type(factor)
    return factor.astype(narrowest) if narrowest in (ir.INT8, ir.UINT8) else None


def _without_invariant_conditions(total: ir.Reduce, axes: tuple[ir.Var, ...]) -> ir.Expr:
    """Move a mask of whole results outside, unless it is what keeps the terms' reads inside their tensors."""
    match total.value:
        case ir.Select(test, term, start) if test.variables.isdisjoint(total.axes):
            is_gathered = any(isinstance(node, ir.Checked) for node in ir.postorder(total.value))
            if start is total.reducer.identity[0] and not is_gathered and reads_inside(term, axes):
                inner = _without_invariant_conditions(replace(total, term=(term,)), axes)
                return ir.Select(test, inner, start.astype(total.dtype))
    return _factored(total) if total.reducer.name == "sum" else total


def _factored(total: ir.Reduce) -> ir.Expr:
    """Move factors that no term changes outside, and join each other factor to one with all its axes."""
    term, outside = _unscaled(total.value, total)
    halves, scales = _float16_factors(term, total)
    if len(halves) == 2 and scales:
        term, outside = halves[0] * halves[1], [*scales, *outside]
    else:
        term = _joined(term, total)
    if term is total.value or term.variables.isdisjoint(total.axes):
        return total
    result: ir.Expr = replace(total, term=(term,))
    result = reduce(lambda value, step: ir.apply(step[0], value, step[1]), outside, result)
    # An empty sum is 0 whatever its factors are.
    tests = [axis.stop > 0 for axis in total.axes if axis.stop is not None and not prove(axis.stop > 0)]
    return ir.Select(ir.all_of(tests), result, ir.const(0, result.dtype)) if tests and outside else result


def _result_axes(node: ir.Expr, total: ir.Reduce) -> frozenset[ir.Var]:
    return frozenset(var for var in node.variables.difference(total.axes) if var.role is ir.Role.LOOP)


def _unscaled(term: ir.Expr, total: ir.Reduce) -> tuple[ir.Expr, Scales]:
    """The term without the scales that are applied to all of it, and those in their order."""
    scales: Scales = []
    while isinstance(term, ir.Apply) and term.op in ("mul", "div") and len(scales) < _MOST_FACTORS:
        rest, scale = term.args
        if term.op == "mul" and rest.variables.isdisjoint(total.axes):
            rest, scale = scale, rest
        if not scale.variables.isdisjoint(total.axes):
            break
        scales.insert(0, (term.op, scale))
        term = rest
    return term, scales


def _factors(term: ir.Expr, total: ir.Reduce) -> list[ir.Expr]:
    """A term's factors. An operand, which lacks one of the term's result axes, is one factor."""
    everything, pending, factors = _result_axes(term, total), [term], list[ir.Expr]()
    while pending:
        node = pending.pop()
        is_open = _result_axes(node, total) == everything and len(factors) + len(pending) < _MOST_FACTORS
        if is_open and isinstance(node, ir.Apply) and node.op == "mul":
            pending += reversed(node.args)
        else:
            factors.append(node)
    return factors


def _float16_factors(term: ir.Expr, total: ir.Reduce) -> tuple[list[ir.Expr], Scales]:
    """The float16 values that a term multiplies, and their scales. float32 holds any such product."""
    halves, scales = list[ir.Expr](), Scales()
    for factor in _factors(term, total):
        value, own = _unscaled(factor.value, total) if isinstance(factor, ir.Roundable) else (factor, [])
        if not ir.is_exactly(value, ir.FLOAT16):
            return [], []
        is_scale = value.variables.isdisjoint(total.axes)
        halves += [value] * (not is_scale)
        scales += [("mul", value)] * is_scale + own
    return halves, scales


def _joined(term: ir.Expr, total: ir.Reduce) -> ir.Expr:
    """A product of three or more factors as one of two operands, or the term as it is."""
    factors, operands = _factors(term, total), list[ir.Expr]()
    for factor in sorted(factors, key=lambda node: -len(_result_axes(node, total))):
        for place, operand in enumerate(operands):
            if _result_axes(factor, total) <= _result_axes(operand, total) and _may_join(operand, factor):
                operands[place] = operand * factor
                break
        else:
            operands.append(factor)
    return operands[0] * operands[1] if len(operands) == 2 < len(factors) else term


def _may_join(operand: ir.Expr, factor: ir.Expr) -> bool:
    """Whether their product can neither overflow nor vanish: one is a mask, or both have narrow types."""

    def source(value: ir.Expr) -> ir.DType:
        return source(value.value) if isinstance(value, ir.Cast) else value.dtype

    types = {source(operand), source(factor)}
    is_narrow = all(dtype is ir.FLOAT16 or not dtype.is_float for dtype in types)
    return not operand.dtype.is_float or ir.BOOL in types or is_narrow
