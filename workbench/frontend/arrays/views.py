"""Views: the same elements in another arrangement. They share memory with their parent, as in NumPy."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench.arith import simplify
from workbench.errors import ProgramError
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.operands import as_tensor
from workbench.frontend.arrays.shapes import Extents, axes_of, axis_of, listed, product, require, shown
from workbench.frontend.range_checks.requirements import Complaint
from workbench.frontend.tensors import Alias, Tensor
from workbench.ir import ONE, ZERO, Const, Expr, const

_CHECK_SHAPES = "check the shapes of the arguments"


def view_of(
    parent: Tensor,
    extents: Extents,
    source: Callable[[Cell], Cell],
    hint: str,
    put: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """The view with, at each cell, the parent's element at `source(cell)`. `put` makes it writable."""

    def take(tensor: Tensor) -> Tensor:
        return derive(extents, lambda cell: tensor.element_at(source(cell)), hint, view=True)

    view = take(parent)
    view.alias, view.writes = Alias(parent, parent.contents, take, put), parent.writes
    return view


def may_be_a_copy(*tensors: Tensor) -> Tensor:
    """Stands for both directions of an alias that NumPy may or may not have, and refuses to follow it."""
    reason = "one of the two was assigned to, and whether NumPy shares their memory depends on its layout"
    fix = "call .copy() on the result of the reshape, or reshape after the assignment"
    raise ProgramError("use", "both a tensor and its reshaped version", reason, fix)


def maybe_view_of(parent: Tensor, result: Tensor) -> Tensor:
    """Mark a result as one that NumPy gives as a view for some layouts, and as a copy for others."""
    result.alias, result.writes = Alias(parent, parent.contents, may_be_a_copy, may_be_a_copy), parent.writes
    return result


def as_array(a: Tensor) -> Tensor:
    """The tensor as one that `+=` changes even if it has no axes, as it does any view."""
    if a.ndim:
        return a
    view = Tensor(a.contents)
    view.alias, view.writes = Alias(a, a.contents, lambda parent: parent, lambda _, new: new), a.writes
    return view


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tensor:
    a = as_tensor(a)
    order = list(range(a.ndim))[::-1] if axes is None else axes_of(axes, a.ndim)
    if len(order) != a.ndim:
        raise ProgramError(
            "transpose", f"by the axes {axes}", f"the array has {a.ndim}", "give each axis once"
        )
    if a.may_be_scalar:
        return a
    back = [order.index(axis) for axis in range(a.ndim)]
    extents = [a.extents[axis] for axis in order]
    return view_of(a, extents, lambda cell: [cell[n] for n in back], "T", lambda _, new: transpose(new, back))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def _matrix_transpose(x: Any) -> Tensor:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    moved, places = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    if len(moved) != len(places):
        reason, fix = "their numbers differ", "give one destination for each axis"
        raise ProgramError("move", f"the axes {source} to {destination}", reason, fix)
    placed, others = dict(zip(places, moved)), (axis for axis in range(a.ndim) if axis not in moved)
    return transpose(a, [placed[place] if place in placed else next(others) for place in range(a.ndim)])


@implements(np.rollaxis)
def _rollaxis(a: Any, axis: Any, start: int = 0) -> Tensor:
    axis, place = axis_of(axis, a.ndim), start if start == a.ndim else axis_of(start, a.ndim)
    return moveaxis(a, axis, place - (axis < place))


def reshaped(a: Tensor, extents: Extents) -> Tensor:
    """The same elements in row-major order under another shape, which is known to have as many."""
    old, new = ([axis for axis, n in enumerate(shape) if n is not ONE] for shape in (a.extents, extents))
    before, after = [a.extents[axis] for axis in old], [extents[axis] for axis in new]
    cuts = _common_cuts(before, after)

    def source(cell: Cell) -> Cell:
        indices: list[Expr] = []
        for (start, first), (stop, last) in pairwise(cuts):
            position = shapes.flattened([cell[axis] for axis in new[first:last]], after[first:last])
            indices += [position] if stop - start == 1 else shapes.unflattened(position, before[start:stop])
        found = dict(zip(old, indices))
        return [found.get(axis, ZERO) for axis in range(a.ndim)]

    if a.may_be_scalar and not extents:
        return a
    if before == after and not a.may_be_scalar:
        return view_of(a, extents, source, "reshaped", lambda _, values: reshaped(values, a.extents))
    return maybe_view_of(a, derive(extents, lambda cell: a.element_at(source(cell)), "reshaped", view=True))


def _common_cuts(before: Extents, after: Extents) -> list[tuple[int, int]]:
    """The places in two shapes with equally many elements before them. No index has to cross one."""
    if list(before) == list(after):
        return [(n, n) for n in range(len(before) + 1)]
    old, new = (list(accumulate(shape[:-1], lambda a, b: simplify(a * b))) for shape in (before, after))
    inner = [(n + 1, new.index(size) + 1) for n, size in enumerate(old) if size in new]
    return [(0, 0), *(() if ZERO in (*before, *after) else inner), (len(before), len(after))]


@implements(np.reshape)
def reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None) -> Tensor:
    a, given = as_tensor(a), listed(newshape if shape is None else shape)
    if order not in ("C", "F"):
        raise unsupported(f"a reshape with order={order!r}", "a tensor has no layout in memory")
    sizes = [shapes.as_offset(size, "a size") for size in given]
    unknown = [axis for axis, n in enumerate(sizes) if isinstance(n, Const) and n.value < 0]
    known = product(shapes.as_extents([n for axis, n in enumerate(given) if axis not in unknown]))
    total, culprit = product(a.extents), f"{shown(a.extents)} to {shown(sizes)}"
    if unknown:
        complaint = Complaint("reshape", culprit, "the missing size is ambiguous", "give the size for the -1")
        require(known - 1 if len(unknown) == 1 else const(-1), complaint)
        sizes[unknown[0]] = simplify(total // known)
    require(
        total - product(sizes), Complaint("reshape", culprit, "their sizes differ", _CHECK_SHAPES), most=0
    )
    result = reshaped(a, sizes) if order == "C" else transpose(reshaped(transpose(a), sizes[::-1]))
    return Tensor(result.contents) if copy else result


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Tensor:
    a = as_tensor(a)
    return maybe_view_of(a, reshape(a, -1, order, copy=True))  # NumPy copies even a vector that has gaps


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tensor:
    a = as_tensor(a)
    rank, extents = a.ndim + len(listed(axis)), iter(a.extents)
    added = axes_of(listed(axis), rank)
    return reshaped(a, [ONE if place in added else next(extents) for place in range(rank)])


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Tensor:
    a = as_tensor(a)
    dropped = axes_of([n for n in range(a.ndim) if a.extents[n] is ONE] if axis is None else axis, a.ndim)
    for place, extent in enumerate(a.extents):
        culprit = f"axis {place} of {shown(a.extents)}"
        if place in dropped:
            require(extent - 1, Complaint("squeeze", culprit, "its length is not 1", _CHECK_SHAPES), most=0)
        elif axis is None and extent.variables:
            reason = "whether a symbolic size is 1 is not known"
            raise ProgramError("squeeze", culprit, reason, "say which axes to drop, with axis=")
    if a.may_be_scalar:
        return a
    kept = [place for place in range(a.ndim) if place not in dropped]

    def source(cell: Cell) -> Cell:
        return [cell[kept.index(place)] if place in kept else ZERO for place in range(a.ndim)]

    return view_of(
        a, [a.extents[n] for n in kept], source, "squeezed", lambda _, new: expand_dims(new, dropped)
    )


def with_rank(a: Any, rank: int) -> Tensor:
    """The operand with axes of length 1 in front, until it has this many."""
    a = as_tensor(a)
    return a if a.ndim >= rank else reshaped(a, [*[ONE] * (rank - a.ndim), *a.extents])


def with_three_axes(a: Any) -> Tensor:
    a = with_rank(a, 2)
    return a if a.ndim > 2 else expand_dims(a, 2)


def _at_least(widen: Callable[[Any], Tensor]) -> Callable[..., Any]:
    return lambda *arrays: widen(arrays[0]) if len(arrays) == 1 else tuple(map(widen, arrays))


implements(np.atleast_1d)(_at_least(lambda a: with_rank(a, 1)))
implements(np.atleast_2d)(_at_least(lambda a: with_rank(a, 2)))
implements(np.atleast_3d)(_at_least(with_three_axes))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tensor:
    array, extents = as_tensor(array), shapes.as_extents(shape)
    shapes.require_broadcast(array.extents, extents)
    return view_of(array, extents, lambda cell: shapes.stretched(cell, array.extents), "broadcast")


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    tensors = [as_tensor(x) for x in args]
    extents = shapes.broadcast(*(x.extents for x in tensors))
    return tuple([x if x.extents == extents else broadcast_to(x, extents) for x in tensors])


@implements(sliding_window_view)
def _sliding_windows(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    x, windows = as_tensor(x), shapes.as_extents(window_shape)
    axes: Sequence[int] = range(x.ndim) if axis is None else [axis_of(n, x.ndim) for n in listed(axis)]
    culprit, extents = f"a window of {shown(windows)} over {shown(x.extents)}", list(x.extents)
    if len(axes) != len(windows):
        raise ProgramError("slide", culprit, f"it needs a size for each of {len(axes)} axes", "pass axis=")
    for place, window in zip(axes, windows):
        require(extents[place] - window, Complaint("slide", culprit, "it does not fit", _CHECK_SHAPES))
        extents[place] = simplify(extents[place] - window + 1)

    def source(cell: Cell) -> Cell:
        indices = list(cell[: x.ndim])
        for place, offset in zip(axes, cell[x.ndim :]):
            indices[place] += offset
        return indices

    return view_of(x, [*extents, *windows], source, "windows")


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    a = moveaxis(as_tensor(a), (axis1, axis2), (-2, -1))
    shift = shapes.as_offset(offset, "an offset")
    row, column = shapes.at_least(-shift, 0), shapes.at_least(shift, 0)
    length = shapes.at_least(shapes.at_most(a.extents[-2] - row, a.extents[-1] - column), 0)
    extents = [*a.extents[:-2], length]
    return view_of(a, extents, lambda cell: [*cell[:-1], cell[-1] + row, cell[-1] + column], "diagonal")
