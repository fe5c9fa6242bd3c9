"""Making sure that a program reads only inside its tensors."""

from __future__ import annotations

import linecache
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from workbench.arith import facts_of, negated, prove, simplify
from workbench.errors import ProgramError
from workbench.ir import (
    TRUE,
    ZERO,
    Checked,
    Element,
    Expr,
    Reduce,
    Role,
    Select,
    Var,
    all_of,
    evaluate,
    evaluate_size,
    postorder,
    transform,
)

Place = tuple[str, int]  # a file and a line
_MOST_POINTS = 1 << 18
_LARGE_SIZE = (
    1 << 20
)  # a read that is outside when its only symbolic size is this large is taken for a mistake


def describe(place: Place | None) -> str:
    if place is None:
        return ""
    filename, line = place
    return f"{Path(filename).name}, line {line}: {linecache.getline(filename, line).strip()}".removesuffix(
        ": "
    )


def confine_reads(body: Expr, axes: tuple[Var, ...], places: Mapping[Element, Place]) -> Expr:
    """Prove each read inside its tensor, or show where it is not; failing both, check it in the kernel."""
    if any(axis.stop is ZERO for axis in axes):
        return body
    doubtful: set[Expr] = set()
    for node in postorder(body, lambda node: node.buffers):
        unproved = isinstance(node, Element) and not all(map(prove, _inside(node)))
        if unproved or not doubtful.isdisjoint(node.operands):
            doubtful.add(node)
    done: dict[tuple[Expr, Expr], Expr] = {}

    def visit(root: Expr, path: Expr) -> Expr:
        def enter(node: Expr) -> bool:
            return node in doubtful and not isinstance(node, Select | Reduce | Element)

        def rule(node: Expr) -> Expr:
            match node:
                case _ if node not in doubtful:
                    return node
                case Select(condition, then, otherwise):
                    branches = (
                        visit(then, all_of([path, condition])),
                        visit(otherwise, all_of([path, ~condition])),
                    )
                    return Select(visit(condition, path), *branches)
                case Reduce(value=value) if all(axis.stop is not ZERO for axis in node.axes):
                    return node.with_operands((visit(value, path),))
                case Element(buffer, indices):
                    confined = [
                        index
                        if _holds(inside, path, node, places)
                        else Checked(index, size, buffer.name, False)
                        for index, size, inside in zip(
                            [visit(i, path) for i in indices], buffer.shape, _inside(node)
                        )
                    ]
                    return Element(buffer, tuple(confined))
            return node

        if (root, path) not in done:
            done[root, path] = transform(root, rule, enter)
        return done[root, path]

    return visit(body, TRUE) if doubtful else body


def _inside(element: Element) -> list[Expr]:
    pairs = zip(element.indices, element.buffer.shape)
    return [TRUE if isinstance(i, Checked) else simplify((i >= 0) & (i < size)) for i, size in pairs]


def _holds(inside: Expr, path: Expr, element: Element, places: Mapping[Element, Place]) -> bool:
    """Whether `inside` holds wherever `path` does. Raises if it plainly does not."""
    if prove(inside, facts_of(simplify(path))):
        return True
    violated = all_of([path, negated(inside)])
    variables = sorted(violated.variables | element.variables, key=str)
    loops = [var for var in variables if var.role is Role.LOOP]
    in_ranges = (size for var in loops if var.stop is not None for size in var.stop.variables)
    symbols = {*variables, *in_ranges}.difference(loops)
    readable = not violated.buffers and not any(index.buffers for index in element.indices)
    opaque = any(isinstance(node, Reduce | Checked) for node in postorder(violated))
    if not readable or opaque or len(symbols) > 1 or any(var.role is Role.SCALAR for var in symbols):
        return False
    if len({var.name for var in [*loops, *symbols]}) < len(loops) + len(symbols):
        return False

    sizes = {var.name: _LARGE_SIZE for var in symbols}
    extents = [evaluate_size(var.stop, sizes) for var in loops if var.stop is not None]
    complete = math.prod(extents) <= _MOST_POINTS
    ends = max(int(_MOST_POINTS ** (1 / max(len(loops), 1))) // 2, 1)
    tried = [np.arange(n) if complete or n <= 2 * ends else np.r_[:ends, n - ends : n] for n in extents]
    if math.prod(map(len, tried)) > _MOST_POINTS:
        return False
    grid = np.meshgrid(*tried, indexing="ij")
    outside = evaluate(violated, {**sizes, **{var.name: values for var, values in zip(loops, grid)}})
    outside = np.broadcast_to(outside, tuple(map(len, tried)))
    if not outside.any():
        return complete and not symbols

    point = {**sizes, **{var.name: int(values.flat[outside.argmax()]) for var, values in zip(loops, grid)}}
    at = ", ".join(f"{name} = {value}" for name, value in point.items())
    cell = [evaluate_size(index, point) for index in element.indices]
    raise ProgramError(
        "read",
        str(element),
        f"{f'at {at} ' if at else ''}that is element {cell}, outside the shape {element.buffer.shape}",
        "make the result smaller, guard the read with wb.where, or wrap the index with %",
        describe(places.get(element)),
    )
