"""Flipping, rolling, repeating, triangles and differences."""

from functools import partial
from typing import Any

import numpy as np

from workbench.arith import simplify
from workbench.errors import ProgramError
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.dispatch import implements, shaped_by_data, unsupported
from workbench.frontend.arrays.indexing import take
from workbench.frontend.arrays.joining import concatenate
from workbench.frontend.arrays.operands import as_numpy, as_tensor, choose, is_traced
from workbench.frontend.arrays.shapes import as_offset, axes_of, axis_of, listed, replaced
from workbench.frontend.arrays.views import broadcast_to, diagonal, ravel, reshaped, swapaxes, with_rank
from workbench.frontend.tensors import Tensor, as_extent
from workbench.frontend.traced_values import Value, typed
from workbench.ir import ONE, ZERO, Expr


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Tensor:
    m = as_tensor(m)
    axes = axes_of(axis, m.ndim)
    return m[(*(slice(None, None, -1 if n in axes else None) for n in range(m.ndim)), ...)]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def _rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = axes_of(axes, m.ndim)
    flipped = flip(m, [(), second, (first, second), first][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    a = as_tensor(a)
    if axis is None:
        return Tensor(reshaped(roll(ravel(a), shift, 0), a.extents).contents)
    amounts, axes = listed(shift), [axis_of(n, a.ndim) for n in listed(axis)]
    if (axes and not amounts) or (len(amounts) != len(axes) and 1 not in (len(amounts), len(axes))):
        raise ProgramError(
            "roll", f"by {shift} along {axis}", "their numbers differ", "give each axis a shift"
        )
    shifts: dict[int, Expr] = {}
    for n in range(max(len(amounts), len(axes))):
        place = axes[n % len(axes)]
        shifts[place] = shifts.get(place, ZERO) + as_offset(amounts[n % len(amounts)], "a shift", True)

    def element(cell: Cell) -> Value:
        moved = {n: (cell[n] - shifts[n]) % a.extents[n] for n in shifts if a.extents[n] is not ZERO}
        return a.element_at([simplify(moved.get(n, index)) for n, index in enumerate(cell)])

    return derive(a.extents, element, "rolled")


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    a = ravel(a) if axis is None else as_tensor(a)
    axis = axis_of(axis or 0, a.ndim)
    if len(counts := listed(repeats)) != 1:
        if is_traced(repeats):
            raise unsupported(
                "np.repeat with a tensor of counts", "the shape of its result depends on the data"
            )
        counts = shapes.as_extents(counts)  # type: ignore[assignment]
        shapes.same_extent(
            as_extent(len(counts)), a.extents[axis], "repeat", [as_extent(len(counts))], a.extents
        )
        return take(a, np.repeat(np.arange(len(counts)), as_numpy(repeats)), axis)
    count = as_extent(counts[0])

    def element(cell: Cell) -> Value:
        return a.element_at(replaced(cell, axis, shapes.unflattened(cell[axis], (a.extents[axis], count))[0]))

    return derive(replaced(a.extents, axis, simplify(a.extents[axis] * count)), element, "repeated")


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Tensor:
    if is_traced(obj):
        raise shaped_by_data("np.delete at traced positions")
    a = ravel(arr) if axis is None else as_tensor(arr)
    axis = axis_of(axis or 0, a.ndim)
    try:
        kept = np.delete(np.arange(a.shape[axis]), obj)
    except (IndexError, ValueError) as error:
        raise ProgramError("delete", str(obj), str(error), "check the argument's shape") from None
    runs = [run for run in np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1) if run.size]
    parts = [slice(run[0], run[-1] + 1) for run in runs] or [slice(0)]
    return concatenate([a[(*[slice(None)] * axis, part)] for part in parts], axis)


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Tensor:
    counts = shapes.as_extents(reps)
    a = with_rank(A, len(counts))
    pairs = list(zip([*[ONE] * (a.ndim - len(counts)), *counts], a.extents))

    def element(cell: Cell) -> Value:
        return a.element_at([shapes.unflattened(index, pair)[1] for index, pair in zip(cell, pairs)])

    return derive([shapes.product(pair) for pair in pairs], element, "tiled")


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False, copy: bool = True) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise unsupported(f"np.meshgrid with indexing={indexing!r}", "it must be 'xy' or 'ij'")
    places = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids: list[Any] = [
        ravel(x)[tuple(slice(None) if n == at else None for n in range(len(xi)))] for x, at in zip(xi, places)
    ]
    return tuple(
        [grid.copy() if copy else grid for grid in (grids if sparse else np.broadcast_arrays(*grids))]
    )


def _zero(a: Tensor) -> Value:
    return Value(typed(np.zeros((), a.dtype)))


def _triangle(hint: str, /, m: Any, k: Any = 0) -> Tensor:
    m, offset = as_tensor(m), as_offset(k, "an offset", True)
    axis_of(-1, m.ndim)
    m = m if m.ndim > 1 else broadcast_to(m, m.extents * 2)

    def element(cell: Cell) -> Value:
        column, edge = cell[-1], simplify(cell[-2] + offset)
        return choose(column <= edge if hint == "tril" else column >= edge, m.element_at(cell), _zero(m))

    return derive(m.extents, element, hint)


implements(np.tril)(partial(_triangle, "tril"))
implements(np.triu)(partial(_triangle, "triu"))


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Tensor:
    v, offset = as_tensor(v), as_offset(k, "an offset")
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise unsupported(f"np.diag of the shape {v.shape}", "it takes a vector or a matrix")

    def element(cell: Cell) -> Value:
        index = simplify(cell[0] - shapes.at_least(-offset, 0))
        return choose(cell[1].equals(simplify(cell[0] + offset)), v.element_at([index]), _zero(v))

    return derive([simplify(v.extents[0] + shapes.at_least(offset, -offset))] * 2, element, "diag")


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Tensor:
    a = as_tensor(a)
    if n == 0:
        return a
    axis = axis_of(axis, a.ndim)
    if n < 0:
        raise unsupported(f"np.diff with n={n}", "NumPy refuses it too")
    parts = [as_tensor(x) for x in (prepend, a, append) if x is not None]
    if len(parts) > 1:
        a = concatenate(
            [x if x.ndim else broadcast_to(x, replaced(a.extents, axis, ONE)) for x in parts], axis
        )
    for _ in range(n):
        later, earlier = (a[(*[slice(None)] * axis, part)] for part in (slice(1, None), slice(-1)))
        a = later != earlier if a.dtype == bool else later - earlier
    return a
