"""Joining, splitting and padding."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from workbench.arith import prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.elementwise import require_same_kind
from workbench.frontend.arrays.operands import (
    as_operand,
    as_tensor,
    as_type,
    choose,
    element_of,
    piecewise,
    type_of,
)
from workbench.frontend.arrays.shapes import at_least, at_most, axis_of, listed, replaced, require, shown
from workbench.frontend.arrays.views import expand_dims, ravel, with_rank, with_three_axes
from workbench.frontend.range_checks.requirements import Complaint
from workbench.frontend.tensors import Tensor, as_extent
from workbench.frontend.traced_values import Value, typed
from workbench.ir import ZERO, Expr, all_of, as_dtype


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    operands = [as_operand(x) for x in arrays]
    tensors = [ravel(x) if axis is None else as_tensor(x) for x in operands]
    given = [x.extents for x in tensors]
    if len(set(map(len, given))) != 1:
        culprit, fix = f"the shapes {shown(*dict.fromkeys(given))}", "add an axis with None"
        raise ProgramError("join", culprit, "they need equally many axes", fix)
    axis = axis_of(axis or 0, tensors[0].ndim)
    wanted, extents = type_of(*operands) if dtype is None else as_dtype(dtype), list(given[0])
    for operand in operands if dtype is not None else ():
        require_same_kind(type_of(operand), wanted, "np.concatenate")
    for tensor in tensors:
        for n, extent in enumerate(tensor.extents):
            if n != axis:
                extents[n] = shapes.same_extent(extents[n], extent, "join", given[0], tensor.extents)
    parts = [x for x in tensors if x.extents[axis] is not ZERO] or tensors[:1]
    *starts, extents[axis] = accumulate(
        [ZERO, *(x.extents[axis] for x in parts)], lambda a, b: simplify(a + b)
    )

    def element(cell: Cell) -> Value:
        def piece(n: int) -> Value:
            return as_type(
                parts[n].element_at(replaced(cell, axis, simplify(cell[axis] - starts[n]))), wanted
            )

        return piecewise(cell[axis], starts, piece)

    return derive(extents, element, "joined")


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    return concatenate([expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Tensor:
    tensors = [with_rank(x, 1) for x in tup]
    return concatenate(tensors, int(tensors[0].ndim > 1), dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Tensor:
    return concatenate([with_rank(x, 2) for x in tup], dtype=dtype)


@implements(np.dstack)
def _dstack(tup: Any) -> Tensor:
    return concatenate([with_three_axes(x) for x in tup], 2)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Tensor:
    return concatenate([x if x.ndim > 1 else with_rank(x, 2).T for x in map(as_tensor, tup)], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Tensor:
    return concatenate([as_tensor(arr), as_tensor(values)], axis)  # a Python number is not weak here


@implements(np.block)
def _block(arrays: Any) -> Tensor:
    def depth_and_rank(part: Any) -> tuple[int, int]:
        if not isinstance(part, list):
            return 0, as_tensor(part).ndim
        inner = [depth_and_rank(x) for x in part]
        if len({depth for depth, _ in inner}) != 1:
            raise unsupported("np.block of these lists", "they must be nested equally deep, and not be empty")
        return inner[0][0] + 1, max(rank for _, rank in inner)

    def joined(part: Any, depth: int) -> Tensor:
        return concatenate([joined(x, depth - 1) for x in part], -depth) if depth else with_rank(part, rank)

    rank = max(found := depth_and_rank(arrays))
    return joined(arrays, found[0]).copy()


def _split(is_even: bool, /, ary: Tensor, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    axis = axis_of(axis, ary.ndim)
    if shapes.is_several(indices_or_sections):
        ends = [0, *indices_or_sections, None]
    else:
        count, extent = int(indices_or_sections), ary.extents[axis]
        culprit, fix = (
            f"an axis of length {extent} into {count} parts",
            "use np.array_split, or list the cuts",
        )
        if count <= 0:
            raise ProgramError("split", culprit, "it needs at least one", "pass a positive number")
        if is_even:
            require(extent % count, Complaint("split", culprit, "they would not be equal", fix), most=0)
        longer = ZERO if is_even else extent % count
        ends = [Value(typed(simplify(extent // count * n + at_most(longer, n)))) for n in range(count + 1)]
    return [ary[(*[slice(None)] * axis, slice(start, stop))] for start, stop in pairwise(ends)]


split = implements(np.split)(partial(_split, True))
implements(np.array_split)(partial(_split, False))
implements(np.vsplit)(
    lambda ary, indices_or_sections: split(ary, indices_or_sections, axis_of(1, ary.ndim) - 1)
)
implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))


@implements(getattr(np, "unstack", None))
def _unstack(x: Any, /, *, axis: Any = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


def _mirrored(gap: int, index: Expr, extent: Expr) -> Expr:
    """Reflect an index into an axis. With a gap of 1 the edge element is repeated."""
    period = simplify(2 * (extent - 1 + gap))
    if prove((index >= 1 - gap - extent) & (index <= period - gap)):  # one reflection is enough
        folded = at_least(index, -gap - index)
    else:
        folded = index % at_least(period, 1)
    return at_most(folded, period - gap - folded)


# For each mode, the position that a padded axis reads at an index that may be outside it.
_MODES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "edge": lambda index, extent: at_most(at_least(index, 0), extent - 1),
    "wrap": lambda index, extent: simplify(index % extent),
    "reflect": partial(_mirrored, 0),
    "symmetric": partial(_mirrored, 1),
}


def _pairs(given: Any, rank: int, name: str) -> list[Sequence[Any]]:
    """An argument of np.pad as (before, after) for each axis."""
    if isinstance(given, dict):
        by_axis = {axis_of(axis, rank): pair for axis, pair in given.items()}
        return [_pairs(by_axis.get(axis, 0), 1, name)[0] for axis in range(rank)]
    items = listed(given)
    rows = [listed(item) for item in items] if all(map(shapes.is_several, items)) else [items]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        fix = "give one number, (before, after), or such a pair for each axis"
        raise ProgramError("pad", f"with {name}={given}", f"the array has {rank} axes", fix)
    return [(row[0], row[-1]) for row in (rows if len(rows) == rank else rows * rank)]


@implements(np.pad)
def pad(array: Tensor, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Tensor:
    a = as_tensor(array)
    if mode not in ("constant", *_MODES):
        raise unsupported(f"np.pad with mode={mode!r}", f"the modes are constant, {', '.join(_MODES)}")
    widths = [tuple(map(as_extent, pair)) for pair in _pairs(pad_width, a.ndim, "pad_width")]
    padded = [axis for axis, pair in enumerate(widths) if pair != (ZERO, ZERO)]
    fills = _pairs(constant_values, a.ndim, "constant_values")
    operands = {id(fill): as_operand(fill) for pair in fills for fill in pair}
    for axis in padded if mode != "constant" else ():
        culprit = f"axis {axis} of {shown(a.extents)} with mode={mode!r}"
        require(a.extents[axis] - 1, Complaint("pad", culprit, "it is empty", "pass a non-empty array"))

    def element(cell: Cell) -> Value:
        source = [simplify(index - before) for index, (before, _) in zip(cell, widths)]
        if mode != "constant":
            return a.element_at(
                [_MODES[mode](x, a.extents[n]) if n in padded else x for n, x in enumerate(source)]
            )
        # A later axis fills the corners. Sides in a row that have one value share a condition.
        sides: list[tuple[Value, list[Expr]]] = []
        for axis in padded:
            for fill, inside in zip(fills[axis], (source[axis] >= 0, source[axis] < a.extents[axis])):
                value = as_type(element_of(operands[id(fill)], ()), type_of(a))
                if not sides or sides[-1][0].typed.expr is not value.typed.expr:
                    sides.append((value, []))
                sides[-1][1].append(simplify(inside))
        result = a.element_at(source)
        for value, conditions in sides:
            result = choose(all_of(conditions), result, value)
        return result

    return derive(
        [simplify(n + before + after) for n, (before, after) in zip(a.extents, widths)], element, "padded"
    )
