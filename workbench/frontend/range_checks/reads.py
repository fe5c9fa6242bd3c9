"""Bounds checks on a program's reads: by proof if possible, and otherwise in the kernel."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from workbench import ir
from workbench.arith import facts_of, facts_of_running, negated, prove, simplify, slack
from workbench.errors import ProgramError
from workbench.frontend.source_lines import SourceLine, describe
from workbench.ir import BOOL, TRUE, ZERO, Checked, Element, Expr, Reduce, Select, Var

Point = dict[Var, int]

MAX_POINTS = 1 << 18  # iterations that a search for a counterexample may try
_MOST_PATHS = 16  # path conditions tracked for one shared `where`; they can double at each level
_TRIED_SIZES = (720_720, 4, 3, 2)  # a read that is outside at each of these symbolic sizes is a mistake
_UNKNOWN = Var("unknown", BOOL, role=ir.Role.SCALAR)  # stands for conditions that only the kernel can decide


def check_reads(body: Expr, axes: tuple[Var, ...], lines: Mapping[Element, SourceLine]) -> Expr:
    """The body with a run-time check on each index that is not proved to be in range.

    The conditions of the enclosing `where`s (the path) count as facts. A read that is surely outside raises.
    """
    if any(axis.stop is ZERO for axis in axes):
        return body
    doubtful: set[Expr] = set()
    for node in ir.postorder(body, lambda node: node.buffers):
        unproved = isinstance(node, Element) and not all(map(prove, _inside(node)))
        if unproved or not doubtful.isdisjoint(node.operands):
            doubtful.add(node)
    done: dict[tuple[Expr, Expr], Expr] = {}
    visits: Counter[Expr] = Counter()

    def enter(node: Expr) -> bool:
        return node in doubtful and not isinstance(node, Select | Reduce | Element)

    def visit(root: Expr, path: Expr) -> Expr:
        if (root, path) not in done:
            done[root, path] = ir.transform(root, lambda n: check(n, path) if n in doubtful else n, enter)
        return done[root, path]

    def check(node: Expr, path: Expr) -> Expr:
        match node:
            case Select(condition, then, otherwise):
                visits[node] += 1
                path = path if visits[node] <= _MOST_PATHS else _UNKNOWN
                taken, other = _within(path, condition), _within(path, negated(condition))
                return Select(visit(condition, path), visit(then, taken), visit(otherwise, other))
            case Reduce(term=term) if all(axis.stop is not ZERO for axis in node.axes):
                return node.with_operands(tuple(visit(part, path) for part in term))
            case Element(buffer, indices):
                cell = [visit(index, path) for index in indices]
                for axis, inside in enumerate(_inside(node)):
                    if not _is_proved(inside, path, axes) and not _holds(inside, path, node, lines):
                        cell[axis] = Checked(cell[axis], buffer.shape[axis], buffer.name, False)
                return Element(buffer, tuple(cell))
        return node

    return visit(body, TRUE) if doubtful else body


def reads_inside(body: Expr, axes: tuple[Var, ...]) -> bool:
    """Whether each read is proved to be in range, or is checked already."""
    try:
        return check_reads(body, axes, {}) is body
    except ProgramError:
        return False


def _within(path: Expr, condition: Expr) -> Expr:
    """The path condition with one more condition added. Parts that depend on data count as unknown."""
    parts = [
        _UNKNOWN if needs_data(part) and not _is_ragged_bound(part) else part
        for part in ir.conjuncts(condition)
    ]
    return ir.all_of([*ir.conjuncts(path), *parts])


def _is_ragged_bound(condition: Expr) -> bool:
    """Whether it compares an index with checked data, whose range is known."""
    return (form := slack(condition)) is not None and any(isinstance(atom, Checked) for atom in form.terms)


def needs_data(expr: Expr) -> bool:
    """Whether the value depends on more than loop indices and sizes."""
    if expr.buffers or any(var.role is ir.Role.SCALAR or var.dtype is not ir.INDEX for var in expr.variables):
        return True
    return any(isinstance(node, Reduce | Checked | ir.Iterate | ir.Ranked) for node in ir.postorder(expr))


def _inside(element: Element) -> list[Expr]:
    """For each dimension, the condition that the index is within it."""
    return [
        TRUE
        if isinstance(index, Checked) or (isinstance(index, Var) and index.stop is size)
        else simplify((index >= 0) & (index < size))
        for index, size in zip(element.indices, element.buffer.shape)
    ]


def _is_proved(inside: Expr, path: Expr, axes: tuple[Var, ...]) -> bool:
    facts = () if inside is TRUE else facts_of(simplify(path)) + facts_of_running({*axes, *inside.variables})
    return prove(inside, facts)


def _holds(inside: Expr, path: Expr, element: Element, lines: Mapping[Element, SourceLine]) -> bool:
    """Whether `inside` holds in every iteration on `path`, by enumeration. A counterexample raises."""
    violated = ir.all_of([path, negated(inside)])
    if needs_data(violated):
        return False
    loops = loops_of(violated)
    symbols = violated.variables.union(*(stop.variables for stop in loops.values())).difference(loops)
    if len(symbols) > 1 or any(loop.start is not ZERO for loop in loops):
        return False
    examples = []
    for size in _TRIED_SIZES if symbols else (0,):
        sizes = dict.fromkeys(symbols, size)
        extents = {var: ir.evaluate_size(ir.substitute(stop, sizes), {}) for var, stop in loops.items()}
        if min(extents.values(), default=1) > 0:
            if (point := find_point(ir.substitute(violated, sizes), extents)) is None:
                return not symbols and math.prod(extents.values()) <= MAX_POINTS
            examples.append({**sizes, **point})
    if examples:
        raise _out_of_bounds_error(element, examples[-1], lines)
    return False


def loops_of(expr: Expr) -> dict[Var, Expr]:
    """The loop variables with their lengths, in an order that is the same in every process."""
    ordered = sorted(expr.variables, key=lambda var: (var.name, var.owner))
    return {var: var.stop for var in ordered if var.stop is not None}


def find_point(condition: Expr, extents: Mapping[Var, int]) -> Point | None:
    """An iteration where the condition holds. If there are too many, only the loops' ends are tried."""
    lengths = extents.values()
    is_small = math.prod(lengths) <= MAX_POINTS
    ends = max(int(MAX_POINTS ** (1 / max(len(extents), 1))) // 2, 1)
    tried = [np.arange(n) if is_small or n <= 2 * ends else np.r_[:ends, n - ends : n] for n in lengths]
    shape = tuple(map(len, tried))
    if math.prod(shape) > MAX_POINTS:
        return None
    numbered = {var: replace(var, name=str(n)) for n, var in enumerate(extents)}  # names may repeat
    grid = {var.name: values for var, values in zip(numbered.values(), np.ix_(*tried))}
    hits = np.argwhere(np.broadcast_to(ir.evaluate(ir.substitute(condition, numbered), grid), shape))
    return {var: int(values[at]) for var, values, at in zip(extents, tried, hits[0])} if len(hits) else None


def _out_of_bounds_error(element: Element, point: Point, lines: Mapping[Element, SourceLine]) -> ProgramError:
    at = ", ".join(f"{var} = {value}" for var, value in point.items())
    cell = [simplify(ir.substitute(index, point)) for index in element.indices]
    # A reduction reads with its own copies of the axes, so the read is looked up by its text.
    same = [line for read, line in lines.items() if str(read) == str(element)]
    reason = f"{f'at {at} ' if at else ''}that is element {cell}, outside the shape {element.buffer.shape}"
    fix = "make the result smaller, guard the read with wb.where, or wrap the index with %"
    line = lines.get(element) or (same[-1] if same else None)
    return ProgramError("read", str(element), reason, fix, describe(line))
