"""The pass that chooses 32-bit index arithmetic where every value provably fits."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from workbench import ir
from workbench.arith import Range, range_of

_LOWEST, _HIGHEST = ir.INT32.lowest, ir.INT32.highest


def narrow_indices(function: ir.Function) -> ir.Function:
    """Choose 32-bit indices unless some value on the way to an index may not fit. Data is never narrowed.

    A GPU has no 64-bit integer unit: each such operation takes several instructions and two registers.
    """
    if function.index_bits is not None:
        return function.with_body(function.body, f"Indices are {function.index_bits}-bit, as was asked for.")
    sizes = [
        param.name for param in function.params if isinstance(param, ir.Var) and param.role is ir.Role.SIZE
    ]
    overflow = _overflow(function, lambda name: (1, 1))
    if overflow:
        note = f"Indices stay 64-bit, because `{overflow[0]}` can reach {overflow[1]:,}."
    elif sizes:
        note = f"Indices are 32-bit for any call whose {', '.join(sizes)} allows it, and else 64-bit."
    else:
        note = "Every index and every step towards one fits in 32 bits."
    return function.with_body(function.body, note, index_bits=64 if overflow else 32)


def for_sizes(function: ir.Function, sizes: Mapping[str, int]) -> ir.Function:
    """The function itself, or its 64-bit variant if 32-bit indices may overflow at these sizes."""
    if sizes and function.index_bits == 32 and _overflow(function, lambda name: (sizes[name], sizes[name])):
        return replace(function, index_bits=64)
    return function


def index_overflow(function: ir.Function) -> tuple[ir.Expr, float] | None:
    """For a 32-bit function with constant sizes, the first index that may overflow, and its extreme."""
    return _overflow(function, lambda name: (1, 1)) if function.index_bits == 32 else None


def may_overflow_up_to(function: ir.Function, largest: int) -> bool:
    """Whether 32-bit indices may overflow for some symbolic sizes from 0 to `largest`."""
    return _overflow(function, lambda name: (0, largest)) is not None


def _overflow(function: ir.Function, range_of_size: Callable[[str], Range]) -> tuple[ir.Expr, float] | None:
    """The first index expression that may not fit in 32 bits, and its most extreme value."""
    known: dict[ir.Expr, Range] = {}

    def of(node: ir.Expr) -> Range:
        if node not in known:
            if isinstance(node, ir.Var) and node.role is ir.Role.SIZE:
                known[node] = range_of_size(node.name)
            elif isinstance(node, (ir.Element, ir.Shuffle)) and node.dtype is ir.INDEX:
                known[node] = _LOWEST, _HIGHEST  # it was checked where it was stored
            else:
                known[node] = range_of(node, of)
        return known[node]

    def check(roots: list[ir.Expr]) -> tuple[ir.Expr, float] | None:
        for node in ir.postorder_of_all(roots):
            if isinstance(node, ir.Element) and len(node.indices) > 1 and (overflow := check([node.offset])):
                return overflow
            if node.dtype is ir.INDEX:
                low, high = of(node)
                if low < _LOWEST or high > _HIGHEST:
                    return node, high if high > _HIGHEST else low
        return None

    roots: list[ir.Expr] = [param for param in function.params if isinstance(param, ir.Var)]
    for statement in ir.walk(function.body):
        roots += ir.expressions(statement)
        if isinstance(statement, ir.Let) and statement.var.dtype is ir.INDEX:
            if overflow := check(roots):  # all so far, as later statements need this one's range
                return overflow
            known[statement.var], roots = of(statement.value), []
    return check(roots)
