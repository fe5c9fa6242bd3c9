"""narrow_indices: 32-bit index arithmetic where every value provably fits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from workbench.arith import Range, range_of
from workbench.ir import (
    INDEX,
    INT32,
    Element,
    Expr,
    Function,
    Let,
    Role,
    Shuffle,
    Var,
    expressions,
    postorder,
    walk,
)


def narrow_indices(function: Function) -> Function:
    """Choose 32-bit indices unless some value on the way to an index may not fit. Data is never narrowed.

    A GPU has no 64-bit integer unit: each such operation takes several instructions and two registers.
    """
    if function.index_bits is not None:
        return function.with_body(function.body, f"Indices are {function.index_bits}-bit, as was asked for.")
    sizes = [param.name for param in function.params if isinstance(param, Var) and param.role is Role.SIZE]
    found = _overflow(function, lambda name: (1, 1))
    if found:
        note = f"Indices stay 64-bit, because `{found[0]}` can reach {found[1]:,}."
    elif sizes:
        note = f"Indices are 32-bit for any call whose {', '.join(sizes)} allows it, and else 64-bit."
    else:
        note = "Every index and every step towards one fits in 32 bits."
    return replace(function, index_bits=64 if found else 32).with_body(function.body, note)


def for_sizes(function: Function, sizes: Mapping[str, int]) -> Function:
    """The variant of a lowered function that these symbolic sizes need."""
    if sizes and function.index_bits == 32 and _overflow(function, lambda name: (sizes[name], sizes[name])):
        return replace(function, index_bits=64)
    return function


def index_overflow(function: Function) -> tuple[Expr, float] | None:
    """For 32-bit indices and constant sizes, the first index that may not fit, and how far it goes."""
    return _overflow(function, lambda name: (1, 1)) if function.index_bits == 32 else None


def may_overflow_up_to(function: Function, largest: int) -> bool:
    """Whether 32-bit indices may be too few for any symbolic sizes from 0 to `largest`."""
    return _overflow(function, lambda name: (0, largest)) is not None


def _overflow(function: Function, range_of_size: Callable[[str], Range]) -> tuple[Expr, float] | None:
    """The first index value that may not fit in 32 bits, and how far it goes."""
    known: dict[Expr, Range] = {}

    def of(node: Expr) -> Range:
        if node not in known:
            if isinstance(node, Var) and node.role is Role.SIZE:
                known[node] = range_of_size(node.name)
            elif isinstance(node, Element | Shuffle) and node.dtype is INDEX:
                known[node] = INT32.lowest, INT32.highest  # it was checked where it was stored
            else:
                known[node] = range_of(node, of)
        return known[node]

    checked: set[Expr] = set()

    def check(root: Expr) -> tuple[Expr, float] | None:
        for node in postorder(root, lambda node: node not in checked):
            checked.add(node)
            if isinstance(node, Element) and len(node.indices) > 1 and (found := check(node.offset)):
                return found
            if node.dtype is INDEX:
                low, high = of(node)
                if low < INT32.lowest or high > INT32.highest:
                    return node, high if high > INT32.highest else low
        return None

    for param in function.params:
        if isinstance(param, Var) and (found := check(param)):
            return found
    for statement in walk(function.body):
        for root in expressions(statement):
            if found := check(root):
                return found
        if isinstance(statement, Let) and statement.var.dtype is INDEX:
            known[statement.var] = of(statement.value)
    return None
